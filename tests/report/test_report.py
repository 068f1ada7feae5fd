import base64
import io
import json
import re
import shutil
from pathlib import Path

import pytest
from composing import settings_of
from folders import BENCH, FILES, METRICS, OUTPUTS, evaluation, output, training, write_comparison, write_run
from PIL import Image
from tiny import byte_tokenizer, save_target
from tiny_vision import write_pdf

from specdec.commands.report import ReportSettings, report_run
from specdec.data.samples import file_digest
from specdec.overrides.resolvers import job_name
from specdec.report.runs import read_run
from specdec.report.sections import build_sections
from specdec.tracking import tracking


def page(folder="run"):
    return Path(folder, "report.html").read_text()


def data(folder="run"):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page(folder))[1])


def test_the_figures_are_those_of_the_files(tmp_path):
    sections = {section.title: section for section in build_sections([read_run("run", write_run(tmp_path))])}
    kept, given, lengths = ([y for _, y in plot.series[0].points] for plot in sections["Acceptance"].plots)
    assert (kept, given) == ([0.6, 0.2, 0.2], pytest.approx([0.6, 1 / 3, 1]))
    assert lengths == pytest.approx([2 / 5, 2 / 5, 0, 1 / 5])  # as the steps of the two outputs that are no loops
    curves = {plot.title: plot.series[0].points for plot in sections["Training"].plots}
    assert curves == {"Acceptance length": [(20, 1.5)], "Loss": [(10, 8), (20, 2)]}
    assert sections["Speed"].tables[0].rows == [["run", 1, 2, 40, 70, 1.75, 1.5, "Timed on only 2 prompts."]]
    assert sections["Speed ladder"].tables[1].rows == [["plain", 100, 3.5], ["drafted", 400, 3.5]]
    assert "random weights and forced acceptance" in sections["Speed ladder"].note
    assert sections["Benchmarks"].tables[0].rows == [["replay", 1234567, None], ["snapshots", None, [1, 2]]]
    (grid,), plots = sections["Quantization"].grids, sections["Quantization"].plots
    formats = {kind: [cell and cell.category for cell in cells] for kind, cells in grid.rows.items()}
    assert formats == {"in_proj": ["fp8", None], "down_proj": ["nvfp4", "bf16"]}
    assert [plot.series[0].points for plot in plots] == [[(45, 0.02)], [(0, 0.5), (1, 0.25)]]
    assert not any(section.missing for section in sections.values())


@pytest.mark.parametrize(
    ("constant", "swept"),
    [
        ("seed=0", ["train.steps=20", "train.steps=100"]),
        ("data.path=a/b.jsonl", ["train.steps=20", "train.steps=100"]),
        (f"data.path={'x' * 76}", ["train.steps=20", "train.steps=100"]),  # the names end within the swept value
        (f"data.path={'x' * 200}", ["train.steps=20", "train.steps=100"]),
        ("data.path=a/b.jsonl", ["train.unrecorded=a", "train.unrecorded=b"]),
    ],
)
def test_a_sweeps_runs_are_named_and_ordered_by_the_swept_key(report, constant, swept):
    for key, steps in zip(swept, (20, 100)):
        files = {"eval.json": evaluation(trained_with=training(steps=steps)["made_with"])}
        write_run(Path("sweep", job_name(f"{constant},{key}")), files)
    report("sweep")
    assert [run["name"] for run in data("sweep")["runs"]] == swept


@pytest.mark.parametrize(
    ("arguments", "out", "names"),
    [
        (["runs/sweep"], "runs/sweep", ["lr=1,seed=0", "lr=2,seed=0"]),
        (["runs/sweep/lr=2,seed=0", "runs/é ${x}"], "runs", ["lr=2,seed=0", "é ${x}"]),
        (["runs/sweep/lr=1,seed=0"], "runs/sweep/lr=1,seed=0", ["lr=1,seed=0"]),
        (["runs=[runs/sweep,runs/sweep]", "out=elsewhere"], "elsewhere", ["lr=1,seed=0", "lr=2,seed=0"]),
        (["out=runs/sweep"], "runs/sweep", ["lr=1,seed=0", "lr=2,seed=0"]),
        (["runs/sweep", "old"], "runs", ["runs/sweep/lr=1,seed=0", "runs/sweep/lr=2,seed=0", "old/lr=1,seed=0"]),
        ([], "runs", ["lr=1,seed=0", "lr=2,seed=0", "é ${x}"]),
    ],
)
def test_runs_are_found_and_named(report, arguments, out, names):
    for folder in ("runs/sweep/lr=1,seed=0", "runs/sweep/lr=2,seed=0", "runs/é ${x}", "old/lr=1,seed=0"):
        write_run(folder)
    assert report(*arguments)[0] == 0
    assert [run["name"] for run in data(out)["runs"]] == names


@pytest.mark.parametrize("only", ["eval.json", "metrics.jsonl", "bench.json", "quantization.json", "responses.jsonl"])
def test_a_folder_with_one_file_says_what_is_missing(report, only):
    write_run("run", {only: FILES.get(only, "")})
    assert report("run")[0] == 0
    named = re.findall(r" (\S+): specdec \w+ writes that", page())
    assert set(named) == {"eval.json", "metrics.jsonl", "bench.json", "quantization.json"} - {only}


def test_a_run_that_is_still_training_opens(report):
    write_run("run", {"metrics.jsonl": METRICS + '{"step": 30, "lo'})
    assert report("run")[0] == 0 and data()["plots"]["training-plot2"]["series"][0]["points"] == [[10, 8], [20, 2]]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("eval.json", '{"format_ver', "cannot be read as JSON"),
        ("eval.json", "[]", "does not hold a JSON object"),
        ("eval.json", evaluation(speeds=[{}]), "speeds.0.batch_size: Field required"),
        ("eval.json", evaluation(acceptance_length=float("nan")), "acceptance_length"),
        ("eval.json", evaluation([OUTPUTS[0] | {"step_lengths": [4, 9]}]), "outputs.0: its steps do not add up"),
        ("eval.json", evaluation([OUTPUTS[0] | {"pieces": ["A"]}]), "outputs.0: its steps do not add up"),
        ("metrics.jsonl", METRICS + "oops\n", "metrics.jsonl:4 is damaged"),
        ("metrics.jsonl", METRICS + "[1]\n", "metrics.jsonl:4 is damaged"),
        ("metrics.jsonl", '{"format_version": 9}\n', "format version 9"),
        ("bench.json", BENCH | {"suites": {"ladder": [{"rung": "x"}]}}, "suites.ladder.0.batch"),
        ("bench.json", BENCH | {"suites": {"other": 3}}, "suites.other"),
        ("quantization.json", {"format_version": 1}, "is damaged"),
        ("compare.json", {"format_version": 1}, "is damaged"),
        ("compare.json", {"format_version": 9}, "format version 9"),
        *[(name, {"format_version": 9}, "format version 9") for name in FILES if name.endswith(".json")],
    ],
)
def test_a_damaged_or_newer_file_gets_one_line(report, name, content, expected):
    write_run("run", FILES | {name: content})
    status, stderr = report("run")
    assert (status, stderr.count("\n")) == (2, 1) and name in stderr and expected in stderr
    assert not Path("run/report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["absent"], "no folder absent"),
        (["run/eval.json"], "is a file"),
        (["empty"], "holds no run"),
        (["run", "runs=run"], "one of the two"),
        (["run", "max_pages=-1"], "max_pages is -1"),
        (["run", "max_page=1"], "did you mean 'max_pages'"),
        (["run", "data.path=absent"], "does not exist"),
        (["run", "out=mine"], "not written by specdec"),
    ],
)
def test_a_fault_gets_one_line(report, arguments, expected):
    write_run("run")
    Path("empty").mkdir()
    write_run("mine", {"report.html": "my own"})
    status, stderr = report(*arguments)
    assert (status, stderr.count("\n")) == (2, 1) and expected in stderr
    assert page("mine") == "my own" and not Path("absent").exists()


def test_a_fault_and_a_stale_evaluation_are_announced(report):
    write_run("run", FILES | {"eval.json": evaluation(trained_with=training()["made_with"])})
    report("run")
    assert 'class="notice"' not in page()
    fault = {"name": "bad", "index": 2, "near_tie": False}
    write_run("run", {"eval.json": evaluation(differences=[fault], trained_with=training(steps=5)["made_with"])})
    report("run")
    assert "is not lossless: bad leaves plain decoding at token 2" in page() and "train.steps=5, not 20" in page()


def test_outputs_without_pieces_are_spelled_by_the_target(report):
    ids = byte_tokenizer().encode("héx")
    old = {"name": "a", "loop": False, "finish_reason": "length", "token_ids": ids[:3], "step_lengths": [2]}
    write_run("run", {"eval.json": evaluation([old | {"refused_ids": ids[3:]}])})
    status, stderr = report("run")
    assert status == 0 and "target.path=" in stderr and "shows token ids" in page()
    assert [text for _, text in data()["tokens"]] == [f"[{token}]" for token in ids]
    report("run", f"target.path={save_target('target', tokenizer=True)}")
    assert [text for _, text in data()["tokens"]] == ["h", "", "é", "x"]


def greys(folder="run"):
    """Of each output's image, in tenths."""
    packed = data(folder)
    urls = [packed["images"].get(shown.get("image")) for shown in packed["runs"][0]["outputs"]]
    images = [url and Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
    return [image and round(image.getpixel((5, 5))[0] / 25.5) for image in images]


def test_the_first_and_the_worst_pages_are_pictured_and_never_a_wrong_one(report):
    pdf = write_pdf("pdfs/sub/a.pdf", [b"0.%d g 0 0 99 999 re f" % tenth for tenth in (1, 2, 3, 4)], size=(99, 999))
    source = {"file": str(pdf.absolute()), "digest": file_digest(pdf)}
    pages = [output(f"sub/a.pdf:{n}", "A", (["b"] * kept, None), page=source) for n, kept in enumerate((3, 4, 1, 2), 1)]
    for folder in ("run", "twin"):
        write_run(folder, {"eval.json": evaluation(pages)})
    report("run", "twin", "max_pages=2")
    assert (
        greys("runs") == [1, None, 3, None] and data("runs")["runs"][1]["outputs"] == data("runs")["runs"][0]["outputs"]
    )

    shutil.move("pdfs", "moved")
    assert "sub/a.pdf was not found" in report("run")[1] and greys() == [None] * 4
    report("run", "data.path=moved", "max_outputs=3")
    assert greys() == [1, 2, 3]
    write_run("old", {"eval.json": evaluation([shown | {"page": None} for shown in pages])})
    report("old", "data.path=moved")
    assert greys("old") == [1, 2, 3, 4]
    write_pdf("moved/sub/a.pdf", ["other"] * 4)
    assert "has changed" in report("run", "data.path=moved")[1] and greys() == [None] * 4


def test_wandb_gets_the_tables_and_plots_but_no_text(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staged"))
    secret = output("Secret name", "Secret", ([" Secret"], " Secret guess"), prompt="Secret prompt")
    fault = {"name": "Secret name", "index": 1, "near_tie": False}
    result = evaluation([secret], differences=[fault], settings={"data": {"instruction": "Secret"}})
    out = write_run(tmp_path / "run", FILES | {"eval.json": result})
    settings = settings_of(f"out={out}", "device=cpu", "wandb.mode=offline", "data.template='Secret {prompt}'")
    with tracking(out, settings.wandb, settings.without_text()) as tracker:
        report_run(out, tracker)
    tables = [json.loads(path.read_text()) for path in out.glob("wandb/offline-run-*/files/media/**/*.table.json")]
    rows = [table["data"] for table in tables]
    assert [[1, 0.6], [2, 0.2], [3, 0.2]] in rows and [["plain", 800, 3.5], ["drafted", 3200, 3.5]] in rows
    sent = [path for folder in (out / "wandb", tmp_path / "staged") for path in folder.rglob("*") if path.is_file()]
    assert "Secret guess" in page(out) and not any(b"Secret" in path.read_bytes() for path in sent)


def test_wandb_gets_a_comparisons_table_without_its_errors(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staged"))
    out = write_comparison(tmp_path / "compared", error="Secret prompt")
    settings = settings_of(f"out={out}", "device=cpu", "wandb.mode=offline")
    with tracking(out, settings.wandb, settings.without_text()) as tracker:
        report_run(out, tracker)
    sent = [path.read_text() for path in out.glob("wandb/offline-run-*/files/media/**/*.table.json")]
    (every,) = (table for table in map(json.loads, sent) if "temperature" in table["columns"])
    written = json.loads((out / "compare.json").read_text())
    keys = ["drafter", "data", "temperature", "acceptance_length", "difference", "speedup"]
    rows = [dict(zip(every["columns"], row)) for row in every["data"]]
    expected = [[row.get(key) for key in keys] for row in written["rows"] + written["means"]]
    assert [[row[key] for key in keys] for row in rows] == expected
    assert "Secret prompt" in page(out) and "Secret" not in "".join(sent)


def test_a_comparison_beside_a_run_names_its_own_and_misses_a_folder(report):
    shutil.rmtree(write_comparison("compared") / "ngram/code-t0")
    write_run("run")
    assert report("compared", "run")[0] == 0
    names = ["compared: ngram / maths / T=0", "compared: ours / maths / T=0", "compared: ours / code / T=0", "run"]
    assert [run["name"] for run in data("runs")["runs"]] == names
    assert "compared: ngram / code / T=0 is in the comparison, but its folder is missing" in page("runs")


def test_a_comparison_does_not_hide_a_run_in_its_folder(report):
    report(str(write_run(write_comparison("run"))))
    assert [run["name"] for run in data()["runs"]][-2:] == ["ours / code / T=0", "run"]


def test_a_stray_file_does_not_fail_a_run(tmp_path):
    report_run(write_run(tmp_path, FILES | {"bench.json": "mine"}), tracker=None)
    assert not (tmp_path / "report.html").exists()


def test_a_run_and_the_command_have_the_same_limits(report, monkeypatch):
    seen = []

    def main(settings: ReportSettings):
        seen.append(settings)

    monkeypatch.setattr("specdec.commands.report.main", main)
    report()
    assert seen == [ReportSettings(seen[0].out)]
