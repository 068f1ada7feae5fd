"""Commands that are interrupted, that meet in one folder, or that cannot write."""

import errno
import fcntl
import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from runs import rows
from tiny import save_drafter, save_target
from tiny_vision import save_image_target, write_pdf

from specdec import Engine, SpecdecError, cli
from specdec.bench.shapes import shape_folder
from specdec.commands import bench, quantize
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.evaluation import calibration, evaluate
from specdec.evaluation.fidelity import Judge
from specdec.jobs.training_job import claimed_for_ranks
from specdec.storage.claim import claimed
from specdec.storage.files import first_difference, read_json, replacing_folder, write_json
from specdec.storage.journal import Journal, Stages

SAMPLED = ["sampling.temperature=1", "sampling.max_tokens=6", "engine.max_batch=2"]
QUANT = ["quant.calibration_prompts=2", "quant.sensitivity_prompts=1", "sampling.max_tokens=4", "quant.compare=false"]
# Claims the folder, forks as a data loader does, and waits. The child lives until its input is closed.
HOLDER = """
import os, sys
from specdec.storage.claim import claimed
with claimed("out"):
    if os.fork() == 0:
        print("held", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@contextmanager
def interrupted_at(row):
    """Ctrl-C comes just before the first row that `row` accepts is stored."""
    append = Journal.append

    def watched(journal, new):
        if row(journal, new):
            raise KeyboardInterrupt
        append(journal, new)

    with patch.object(Journal, "append", watched):
        yield


def after_rows(count):
    return interrupted_at(lambda journal, _: len(journal) == count)


def counting(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@contextmanager
def files_up_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder="out"):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["run", "regenerate", "train", "evaluate", "generate", "export", "quantize"])
def test_a_second_writer_is_refused(command, name):
    with claimed("out"):
        status, _, stderr = command(name, "overwrite=true")
        assert list(contents()) == [Path(".specdec.lock")]
    assert (status, stderr.count("\n")) == (2, 1) and "out is in use" in stderr


def test_commands_that_only_read_need_no_claim(command, small_target):
    DFlashCheckpoint.read(save_drafter("mine", small_target)).save(Path("out/drafter"))
    with claimed("out"):
        assert command("generate", "prompt=Hello", "drafter.path=out")[0] == 0
        assert command("export", "export.check=true")[0] == 0
        assert command("evaluate", "drafter.path=out", "out=beside")[0] == 0
        with patch.object(sys, "argv", ["specdec", "report", "out"]):
            assert cli.main() == 0 and Path("out/report.html").exists()


def test_the_claim_ends_with_a_killed_process_whose_worker_lives_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], env=os.environ | paths, **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(SpecdecError, match="in use"), claimed(tmp_path / "out"):
            pass
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
        with claimed("out"):
            pass


def test_only_the_first_rank_of_a_launch_claims(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")  # as on each node
    with claimed(tmp_path):
        monkeypatch.setenv("RANK", "2")
        with claimed_for_ranks(tmp_path):
            monkeypatch.setenv("RANK", "0")
            with pytest.raises(SpecdecError, match="in use"), claimed_for_ranks(tmp_path):
                pass


def test_generate_goes_on_and_gives_the_seeded_outputs_of_a_run_left_alone(command, small_target):
    assert command("generate", *SAMPLED, "out=alone")[0] == 0
    with after_rows(4):
        assert command("generate", *SAMPLED, f"drafter.path={save_drafter('mine', small_target)}")[0] == 130
    partial = Path("out/generations.jsonl.partial")
    partial.write_bytes(partial.read_bytes()[:-9])  # as a kill may leave it
    with counting(Engine, "add") as add:
        status, _, stderr = command("generate", *SAMPLED[:2], "engine.max_batch=3")
    assert status == 0 and add.call_count == 3 and "after 3 of 6" in stderr and not partial.exists()
    resumed, alone = (rows(f"{out}/generations.jsonl") for out in ("out", "alone"))
    assert [(row["name"], row["token_ids"]) for row in resumed] == [(row["name"], row["token_ids"]) for row in alone]
    assert len({row["text"] for row in alone}) == 6 and " tokens/s." in stderr

    before = contents()
    status, _, stderr = command("generate", *SAMPLED)
    assert status == 0 and "complete already" in stderr and contents() == before
    status, _, stderr = command("generate", *SAMPLED, "seed=1")
    assert status == 2 and "overwrite=true" in stderr and contents() == before


def test_generate_never_mixes_in_what_was_made_otherwise(command):
    def fault(*arguments):
        status, _, stderr = command("generate", *SAMPLED, *arguments)
        assert status == 2 and contents() == before
        return stderr

    with after_rows(2):
        command("generate", *SAMPLED)
    before = contents()
    assert "sampling.seed=0, not 1" in fault("seed=1")
    assert "data.template" in fault("data.template='Say {prompt}'")
    assert "target_fingerprint" in fault(f"target.path={save_target(Path('other'), tokenizer=True, seed=5)}")
    Path("prompts.txt").write_text("One\nTwo\nThree\n")
    assert "data_fingerprint" in fault()
    assert command("generate", *SAMPLED, "overwrite=true")[0] == command("generate", *SAMPLED, "out=new")[0] == 0
    assert contents() == contents("new")
    assert "exists" in command("generate", *SAMPLED, f"data.path={Path('prompts.txt').rename('renamed.txt')}")[2]


def test_rows_that_name_no_settings_are_kept_aside(command):
    old = b'{"format_version": 1}\n{"name": "other.txt:1"}\n'
    Path("out").mkdir()
    Path("out/generations.jsonl.partial").write_bytes(old)
    status, _, stderr = command("generate", *SAMPLED)
    assert status == 0 and "starts anew" in stderr and old in contents().values()
    assert [row["name"] for row in rows("out/generations.jsonl")] == [f"prompts.txt:{line}" for line in range(1, 7)]


def test_bad_input_leaves_no_new_folder(command):
    Path("mine").mkdir()
    for out in ("mine/runs/first", "mine"):
        assert command("generate", "data.path=missing.txt", f"out={out}")[0] == 2
        assert Path("mine").is_dir() and not Path("mine/runs").exists()


def test_a_lock_file_that_was_removed_meanwhile_lets_no_second_writer_in(tmp_path):
    flock = fcntl.flock
    with ExitStack() as failing, ExitStack() as third:

        def late(descriptor, operation):  # the second writer has opened the first one's file
            with patch.object(fcntl, "flock", flock):
                failing.close()
                third.enter_context(claimed(tmp_path / "out"))
            fcntl.flock = flock
            flock(descriptor, operation)

        failing.enter_context(claimed(tmp_path / "out"))
        with patch.object(fcntl, "flock", late), pytest.raises(SpecdecError, match="in use"), claimed(tmp_path / "out"):
            pass


def test_a_folder_comes_back_if_its_replacement_is_stopped_halfway(tmp_path):
    (folder := tmp_path / "drafter").mkdir()
    (folder / "weights").write_text("old")
    rename = Path.rename

    def stopped(path, target):
        if path.suffix == ".partial":
            raise KeyboardInterrupt
        return rename(path, target)

    with patch.object(Path, "rename", stopped), pytest.raises(KeyboardInterrupt), replacing_folder(folder):
        pass
    assert contents(tmp_path) == {Path("drafter/weights"): b"old"}


@pytest.mark.parametrize(("before", "after"), [({}, {"longest": 2}), ({"longest": 2}, {})])
def test_stages_are_not_recalled_once_an_option_has_come_or_gone(tmp_path, before, after):
    def recall(options, result):
        return Stages(tmp_path / "stages.jsonl", {"options": options}, overwrite=True).recall("pass", lambda: result)

    assert [recall(before, 1), recall(before, 2), recall(after, 3)] == [1, 1, 3]


def test_stages_are_recalled_whatever_the_order_of_the_settings(tmp_path):
    assert Stages(tmp_path / "stages.jsonl", {"a": 1, "b": {2: 0, "c": 0}}).recall("pass", lambda: 1) == 1
    assert Stages(tmp_path / "stages.jsonl", {"b": {"c": 0, 2: 0}, "a": 1}).recall("pass", lambda: 2) == 1


def test_quantize_repeats_only_its_comparisons_for_another_drafter(command):
    keys = [*QUANT, "quant=fp8", "quant.decode=true"]
    keys += ["drafter=custom", "drafter.code=specdec.drafters.ngram:NgramDrafter"]
    with patch.object(quantize, "write_json", side_effect=KeyboardInterrupt):
        assert command("quantize", *keys)[0] == 130
    with counting(calibration, "round_calibrated") as fit, counting(Judge, "measure") as measure:
        assert command("quantize", *keys)[0] == 0
    assert (fit.call_count, measure.call_count) == (0, 1)


@pytest.mark.parametrize("first", ["drafts", "decode"])
def test_bench_recalls_no_suite_whose_files_may_have_changed(tmp_path, monkeypatch, first):
    ran, keys = [], [f"out={tmp_path}/out", "device=cpu", f"suites=[{first},memory]"]
    keys += [f"standard.shape={tmp_path}"] if first == "decode" else []
    monkeypatch.setattr(bench.SUITES[first], "run", lambda *_: ran.append(first) or [{"run": len(ran)}])
    shutil.copytree(shape_folder("qwen3.5-4b"), tmp_path, dirs_exist_ok=True)
    for epsilon in (1e-5, 1e-6):
        write_json(tmp_path / "drafter.json", read_json(tmp_path / "drafter.json") | {"rms_norm_eps": epsilon})
        monkeypatch.setattr(sys, "argv", ["specdec", "bench", *keys])
        with interrupted_at(lambda _, stage: stage.id == "memory"):
            assert cli.main() == 130
    assert len(ran) == 2


def test_a_stored_fingerprint_of_no_files_tells_no_models_apart():
    empty, other = ({"target_fingerprint": hashlib.sha256(content).hexdigest()[:16]} for content in (b"", b"weights"))
    assert first_difference(empty, other) is None and "target_fingerprint" in first_difference(other, empty)


def test_an_interrupted_overwrite_keeps_the_old_file_and_goes_on(command):
    command("generate", *SAMPLED)
    old = Path("out/generations.jsonl").read_bytes()
    with after_rows(2):
        command("generate", *SAMPLED, "seed=1", "overwrite=true")
    assert Path("out/generations.jsonl").read_bytes() == old
    assert "after 2 of 6" in command("generate", *SAMPLED, "seed=1", "overwrite=true")[2]


def test_pages_go_on_under_their_new_name(command):
    write_pdf("pdfs/a.pdf", ["one", "two"])
    keys = [f"target.path={save_image_target('parser')}", "data.path=pdfs", "sampling.max_tokens=3"]
    with after_rows(1):
        command("generate", *keys)
    Path("pdfs/a.pdf").rename("pdfs/b.pdf")
    assert "after 1 of 2" in command("generate", *keys)[2]
    found = rows("out/generations.jsonl")
    assert [row["name"] for row in found] == ["b.pdf:1", "b.pdf:2"]
    assert list(dict(sorted(contents("out/pages/b.pdf").items())).values()) == [
        f"{r['text']}\n".encode() for r in found
    ]


def test_quantize_goes_on_from_each_stage_and_repeats_none(command):
    def work(out, stops):
        with counting(calibration, "round_calibrated") as fit, counting(Judge, "measure") as measure:
            for words in stops:
                with interrupted_at(lambda _, stage, words=words: words in stage.id):
                    assert command("quantize", *QUANT, out)[0] == 130
            assert command("quantize", *QUANT, out)[0] == 0
        return fit.call_count, measure.call_count

    fitted, measured = work("out=alone", [])
    stops = ["response 3", "layers.1.mlp.down_proj", "sensitivity of layers.2", "comparison"]
    # Only the layer, the trial and the comparison that were cut short are done twice.
    assert work("out=out", stops) == (fitted + 1, measured + 2) and contents() == contents("alone")
    assert "complete already" in command("quantize", *QUANT)[2]
    with after_rows(1):
        command("quantize", *QUANT, "out=other")
    assert "quant.max_size=0.45, not 0.5" in command("quantize", *QUANT, "out=other", "quant.max_size=0.5")[2]


@pytest.mark.parametrize("name", ["evaluate", "export"])
def test_a_measurement_repeats_no_pass_unless_the_drafter_has_changed(command, small_target, name):
    keys = ["drafter.path=mine", "sampling.max_tokens=4", "overwrite=true"]

    def passes(stop=None):
        with after_rows(stop), counting(evaluate, "decode") as decode:
            assert command(name, *keys)[0] == (0 if stop is None else 130)
        return decode.call_count

    save_drafter("mine", small_target)
    assert passes(stop=1) == 2
    rest = passes()
    assert not list(Path("out").rglob("*partial*")) and passes(stop=1) == 2
    save_drafter("mine", small_target, seed=2)
    assert passes() == rest + 1


def test_bench_repeats_only_the_suite_that_was_cut_short(tmp_path, monkeypatch):
    ran = []
    for name in ("memory", "check"):
        monkeypatch.setattr(bench.SUITES[name], "run", lambda *_, name=name: ran.append(name) or [{"run": len(ran)}])
    monkeypatch.setattr(sys, "argv", ["specdec", "bench", f"out={tmp_path}", "device=cpu", "suites=[memory,check]"])
    arguments = sys.argv
    with after_rows(1):
        assert cli.main() == 130
    for expected in ([1, 3], [4, 5]):  # once it has ended, the same command measures anew
        sys.argv = arguments
        assert cli.main() == 0
        assert [
            row["run"] for (row,) in json.loads((tmp_path / "bench.json").read_text())["suites"].values()
        ] == expected


@pytest.mark.parametrize(
    ("name", "place", "is_file"),
    [
        ("run", "eval.json", False),
        ("train", "drafter", True),
        ("train", "checkpoints", True),
        ("regenerate", "responses.jsonl", False),
        ("generate", "generations.jsonl", False),
        ("export", "export", True),
        ("quantize", "target", True),
    ],
)
def test_what_stands_in_the_way_is_named_before_any_work(command, name, place, is_file):
    Path("out").mkdir()
    Path("out", place).write_text("mine") if is_file else Path("out", place).mkdir()
    status, _, stderr = command(name, "overwrite=true")
    assert (status, stderr.count("\n")) == (2, 1) and f"out/{place} is " in stderr and Path("out", place).exists()


@pytest.mark.parametrize(
    ("name", "keys", "size", "place"),
    [
        ("train", [], 0, "out ("),
        ("regenerate", [], 600, "responses.jsonl"),
        ("train", [], 20_000, "model.safetensors"),
        ("evaluate", ["drafter=ngram"], 2_000, "eval"),
        ("generate", [], 1_500, "generations.jsonl"),
        ("quantize", ["quant=fp8", *QUANT], 20_000, "model.safetensors"),
    ],
)
def test_a_failed_write_is_one_line_and_the_same_command_then_ends_well(command, name, keys, size, place):
    with files_up_to(size):
        status, _, stderr = command(name, *keys)
    line = stderr.splitlines()[-1]
    assert status == 2 and "Cannot write" in line and place in line and "make room" in line
    assert command(name, *keys)[0] == 0 and not list(Path("out").rglob("*partial*"))


def test_a_failed_write_leaves_what_was_there(tmp_path):
    for name in ("drafter", "drafter.old", "drafter.partial"):
        (tmp_path / name).mkdir()
        write_json(tmp_path / name / "config.json", {"name": name})
    before = contents(tmp_path)
    with files_up_to(8), pytest.raises(SpecdecError, match=r"drafter/config\.json"):
        write_json(tmp_path / "drafter/config.json", {"name": "new"})
    with files_up_to(8), pytest.raises(SpecdecError), replacing_folder(tmp_path / "drafter") as folder:
        write_json(folder / "config.json", {"name": "new"})
    assert contents(tmp_path) == before
    with replacing_folder(tmp_path / "drafter") as folder:
        write_json(folder / "config.json", {"name": "drafter"})
    assert contents(tmp_path) == before


def test_a_full_disk_under_another_library_is_one_line(tmp_path):
    with pytest.raises(SpecdecError, match="Cannot write /cache/kernel"), claimed(tmp_path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/cache/kernel")


@pytest.mark.parametrize(("first", "second"), [("bf16", "fp8"), ("fp8", "bf16")])
def test_outputs_of_two_cache_formats_are_never_mixed(command, first, second):
    with after_rows(2):
        command("generate", *SAMPLED, f"engine.cache_format={first}")
    stored = Path("out/generations.jsonl.partial").read_text()
    assert ("cache_format" in stored) == (first == "fp8")  # so a released file is of the first kind
    status, _, error = command("generate", *SAMPLED, f"engine.cache_format={second}")
    assert status == 2 and f'engine.cache_format="{first}", not "{second}"' in error
    keys = f"engine.cache_format={first}", "engine.drafter_cache_format=fp8"
    assert "after 2 of 6" in command("generate", *SAMPLED, *keys)[2]
