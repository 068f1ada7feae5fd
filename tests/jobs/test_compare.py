"""specdec compare, on a tiny target."""

import csv
import json
import re
import shutil
from contextlib import chdir
from pathlib import Path
from signal import SIGTERM

import numpy as np
import pytest
import torch
from runs import signalled, weights

import specdec
from specdec.commands import compare as command
from specdec.comparison.rows import interval, resampled
from specdec.comparison.tables import as_csv, as_latex, as_markdown, paper_tables
from specdec.engine.engine import Engine
from specdec.evaluation import evaluate
from specdec.evaluation.differences import Difference
from specdec.jobs import job
from specdec.report.formats import Row
from specdec.training.trainer import Trainer

PAGE = (Path(__file__).parents[2] / "docs/compare.md").read_text()
PROMPTS = [f"Number {number}" for number in range(8)]
KEYS = {"device": "cpu", "data.path": "prompts.txt", "out": "out", "sampling.max_tokens": 8, "data.held_out": 3}
KEYS |= {"evaluate.timed_prompts": 1, "wandb.mode": "disabled", "train.dtype": "float32", "train.steps": 2}
KEYS |= {"drafter.layers": 1, "drafter.selector_rank": 8}
GRID = ["compare.drafters=[dflash2,ngram]", "compare.data=[a.jsonl,b.jsonl]", "compare.temperatures=[0,1]"]


def write_rows(path, values, column="prompt"):
    Path(path).write_text("".join(json.dumps({column: value}) + "\n" for value in values))


def write_sets():
    write_rows("a.jsonl", ["one one one", "two", "three"])
    write_rows("b.jsonl", ["four", "five five"])


def table():
    return list(csv.DictReader(Path("out/table.csv").read_text().splitlines()))


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or original(*given, **named))
    return calls


@pytest.fixture
def compare(command_line):
    command = command_line(PROMPTS, [f"{key}={value}" for key, value in KEYS.items()])
    write_sets()
    return lambda *arguments, name="compare": command(name, *arguments)


@pytest.fixture(scope="module")
def grid(small_target, tmp_path_factory):
    """The folder of a finished comparison, what Python returned, and the targets and engines that it made."""
    with chdir(folder := tmp_path_factory.mktemp("grid")), pytest.MonkeyPatch.context() as patch:
        Path("prompts.txt").write_text("\n".join(PROMPTS))
        write_sets()
        loads, engines = calls_of(patch, job, "load_target"), calls_of(patch, Engine, "__init__")
        lists = {"drafters": ["dflash2", "ngram"], "data": ["a.jsonl", "b.jsonl"], "temperatures": [0, 1]}
        result = specdec.compare(KEYS | {"target.path": small_target, "compare": lists})
    return folder / "out", result, len(loads), len(engines)


def test_the_target_and_each_engine_are_made_once(grid):
    # One regenerates. Plain decoding and each drafter have one for all prompts and one for timing.
    assert grid[2:] == (1, 1 + 3 * 2)


def test_rows_are_those_of_the_evaluations(grid):
    out, result = grid[:2]
    rows = {(row["drafter"], row["data"], row["temperature"]): row for row in result["rows"]}
    assert set(rows) == {(drafter, data, t) for drafter in ("dflash2", "ngram") for data in "ab" for t in (0, 1)}
    for (drafter, data, temperature), row in rows.items():
        own, first = json.loads((out / row["cells"][0] / "eval.json").read_text()), rows["dflash2", data, temperature]
        assert own["settings"]["sampling"]["temperature"] == temperature and row["lossless"]
        assert (row["acceptance_length"], row["speedup"]) == pytest.approx((own["acceptance_length"], own["speedup"]))
        assert row["plain_tokens_per_second"] == first["plain_tokens_per_second"]
        if drafter == "ngram":
            assert row["difference"] == pytest.approx(row["acceptance_length"] - first["acceptance_length"])
    for mean in result["means"]:
        lengths = [rows[mean["drafter"], data, mean["temperature"]]["acceptance_length"] for data in "ab"]
        assert mean["acceptance_length"] == pytest.approx(sum(lengths) / 2)


def test_the_report_holds_every_figure_of_the_table(grid):
    out, result = grid[:2]
    page = (out / "report.html").read_text()
    figures = [value for row in result["rows"] + result["means"] for value in row.values() if isinstance(value, float)]
    assert figures and all(f'data-value="{value}"' in page for value in figures)
    assert "ngram / b / T=1" in page and 'class="notice"' not in page


def test_a_cell_is_what_evaluate_measures(grid, compare):
    alone = ["data.path=b.jsonl", f"drafter.path={grid[0] / 'dflash2'}", "sampling.temperature=1"]
    assert compare(*alone, name="evaluate")[0] == 0
    ours, theirs = (json.loads(Path(folder, "eval.json").read_text()) for folder in (grid[0] / "dflash2/b-t1", "out"))
    assert ours["outputs"] == theirs["outputs"]


def test_finished_work_is_kept_and_changed_work_refused(grid, compare, monkeypatch):
    shutil.copytree(grid[0], "out")
    monkeypatch.setattr(job, "load_target", lambda *_: pytest.fail("work was repeated"))
    assert compare(*GRID, "wandb.name=${wandb.project}")[0] == 0  # an override may refer to another key
    assert Path("out/table.csv").read_text() == (grid[0] / "table.csv").read_text()
    status, _, stderr = compare(*GRID, "train.steps=3")
    assert status == 2 and "dflash2" in stderr and "train.steps" in stderr


def test_a_trained_drafter_is_taken_as_it_is_and_kept_from_its_prompts(grid, compare, monkeypatch):
    monkeypatch.setattr(Trainer, "take_step", lambda _: pytest.fail("it was trained"))
    shutil.copy("prompts.txt", "old, é.txt")
    status, _, stderr = compare(f"compare.drafters=[ngram, {grid[0]}/dflash2 label=Old]", "compare.data=['old, é.txt']")
    assert status == 0 and "5 left out" in stderr
    assert [(row["drafter"], row["data"], row["prompts"]) for row in table()] == [
        (drafter, "old, é", "3") for drafter in ("ngram", "Old")
    ]


def test_a_run_names_its_drafter_and_wandb_gets_no_template(grid, compare, monkeypatch):
    runs = calls_of(monkeypatch, command, "tracking")
    sets = "compare.data=[a.jsonl data.template='Secret: {prompt}']"
    assert compare(f"compare.drafters=[{grid[0]}/dflash2/drafter/]", sets)[0] == 0
    assert table()[0]["drafter"] == "dflash2" and "Secret" in Path("out/dflash2/a-t0/eval.json").read_text()
    assert runs[0][2]["compare"]["data"] == ["a"] and "Secret" not in str(runs[0][2])


def test_the_lookup_is_a_row_of_its_own_against_the_same_plain_decoding(grid, compare):
    drafter = grid[0] / "dflash2/drafter"
    entries = f"compare.drafters=[{drafter}, {drafter} label=Both engine.lookup=true]"
    assert compare(entries, "compare.data=[a.jsonl]", "sampling.frequency_penalty=-2", "sampling.max_tokens=16")[0] == 0
    alone, both = (json.loads(Path(f"out/{name}/a-t0/eval.json").read_text()) for name in ("dflash2", "Both"))
    assert (alone["lookup"], both["lookup"]) == (False, True) and both["lossless"]
    assert "lookup" not in alone["settings"]["engine"]  # or what was stored before the key would be measured again
    assert float(table()[1]["difference"]) > 0.5 and len(list(Path("out/plain-decoding").iterdir())) == 1
    assert "chain, with lookup" in Path("out/report.html").read_text()


def test_shared_features_train_what_a_run_of_its_own_would(compare):
    small = ["drafter.target_layer_ids=[1]", "data.max_train=2"]
    entries = f"compare.drafters=[dflash label=small {' '.join(small)}, eagle3 label=all]"
    assert compare(entries, "regenerate.max_batch=1")[0] == 0
    assert compare("drafter=dflash", *small, "regenerate.max_batch=1", "out=alone", name="train")[0] == 0
    torch.testing.assert_close(weights("out/small"), weights("alone"), rtol=0, atol=0)
    assert [(row["data"], row["train_tokens"]) for row in table()] == [("held-out", "16"), ("held-out", "40")]


def test_it_goes_on_after_a_signal_and_pools_seeds(compare, monkeypatch):
    arguments = ["compare.drafters=[dflash]", "compare.data=[a.jsonl]", "compare.seeds=[0,1]"]
    with signalled(1, SIGTERM), pytest.raises(SystemExit):
        compare(*arguments)
    steps = calls_of(monkeypatch, Trainer, "take_step")
    assert compare(*arguments)[0] == 0 and len(steps) == 1 + 2
    assert table()[0]["seeds"] == "2" and table()[0]["seed_deviation"]
    assert not weights("out/dflash")["fc.weight"].equal(weights("out/dflash-seed1")["fc.weight"])


def test_failures_lose_no_other_row(compare, monkeypatch):
    def differences(_target, _engine, pairs, _keep):
        return [Difference("b", 1, 2, 3, 4, 9.0, 0.1)] if pairs[0].name.startswith("b") else []

    monkeypatch.setattr(Trainer, "take_step", lambda _: 1 / 0)
    monkeypatch.setattr(evaluate, "find_differences", differences)
    status, _, stderr = compare(*GRID[:2])
    assert status == 2 and "3 of 4 cells failed" in stderr
    rows = table()
    assert [row["lossless"] for row in rows] == ["", "", "True", "False"]
    assert "ZeroDivisionError" in rows[0]["error"] and rows[3]["acceptance_length"]
    assert all(word in Path("out/table.md").read_text() for word in ("failed", "not lossless"))


def test_the_experiment_of_the_docs_runs_and_leaves_out_training_prompts(compare):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/paper.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    write_rows("maths.jsonl", [prompt.upper() for prompt in PROMPTS], "question")
    write_rows("chat.jsonl", [["Hello", "And then?"]], "turns")
    quick = ["train.seconds=null", "compare.temperatures=[0]"]
    status, _, stderr = compare("experiment=paper", *quick, "--config-dir", "mine")
    assert status == 0 and "gsm8k: 3 of 8 prompts, with 5 left out" in stderr
    assert [(row["drafter"], row["data"]) for row in table()][1:3] == [("EAGLE-3", "Chat"), ("DFlash2", "gsm8k")]
    assert "boxed" in json.loads(Path("out/ngram/gsm8k-t0/eval.json").read_text())["outputs"][0]["prompt"]


@pytest.mark.parametrize(
    "argument, expected",
    [
        ("compare.drafters=[dflash2,dflsh]", "dflsh"),
        ("compare.drafters=[ngram,ngram]", "the label ngram is taken"),
        ("compare.drafters=[dflash2 drafter.layrs=1]", "drafter.layers"),
        ("compare.drafters=[dflash2 target.path=other]", "for the whole command"),
        ("compare.drafters=[ngram train.steps=3]", "train.steps is for training"),
        ("compare.drafters=[dflash2,runs/absent]", "runs/absent"),
        ("compare.data=[a.jsonl,absent.jsonl]", "absent.jsonl does not exist"),
        ("compare.data=[seen.jsonl]", "is trained on each of these prompts"),
        ("compare.temperatures=[0,-1]", "compare.temperatures"),
    ],
)
def test_a_fault_gets_one_line_before_the_weights_load(compare, monkeypatch, argument, expected):
    monkeypatch.setattr(job, "load_target", lambda *_: pytest.fail("the long work began"))
    write_rows("seen.jsonl", PROMPTS[:1])
    status, _, stderr = compare(argument)
    assert (status, stderr.count("\n")) == (2, 1) and expected in stderr


def test_a_paired_interval_sees_a_gain_that_separate_ones_hide():
    random = np.random.default_rng(0)
    steps = random.integers(20, 60, size=200)
    tokens = steps * random.uniform(1, 6, size=200)
    worse, better = (resampled(np.stack([tokens + gain * steps, steps], axis=1), seed=1) for gain in (0, 0.05))
    assert interval(better - worse) == pytest.approx([0.05, 0.05])
    ratio = tokens.sum() / steps.sum()
    error = np.linalg.norm(tokens - ratio * steps) / steps.sum()  # of a ratio, by the delta method
    assert interval(worse) == pytest.approx([ratio - 1.96 * error, ratio + 1.96 * error], abs=0.25 * error)


def test_labels_stay_text():
    rows = [Row("=1+1|<b>\n\\input{x} 5%", "@a_b", 0, 2.0, 1.9, 2.1, difference=-0.5, speedup=1.5, lossless=True)]
    (row,) = csv.DictReader(as_csv(rows).splitlines(keepends=True))
    assert (row["drafter"], row["data"], row["difference"]) == (f"'{rows[0].drafter}", "'@a_b", "-0.5")
    tables = list(paper_tables(rows, [], "On $x$."))
    assert r"| =1+1\|\<b\> \\input{x} 5% | 1.50" in as_markdown(tables)
    assert r"=1+1\textbar{}\textless{}b\textgreater{} \textbackslash{}input\{x\} 5\% & 1.50" in as_latex(tables)
    assert r"{@a\_b}" in as_latex(tables) and r"On \$x\$." in as_latex(tables)


def test_latex_has_signs_that_pdflatex_can_set():
    figures = {"difference": -0.5, "difference_low": -1, "difference_high": 0}
    rows = [Row("a", "x", 0, 2.0, 1.9, 2.1), Row("\u03bb\u22641 org--m-2", "x", 0, 1.5, 1.4, 1.6, **figures)]
    text = as_latex(list(paper_tables(rows, [], "")))
    assert r"$\lambda$$\le$1 org-{}-m-2 & $-$0.50 ($-$1.00 to +0.00)" in text and text.isascii()
