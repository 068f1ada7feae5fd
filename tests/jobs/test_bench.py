import json
import sys
from pathlib import Path

import pytest
import torch

from specdec import cli
from specdec.bench.recurrent import RecurrentSettings, time_kernels
from specdec.ops.table import load_ops


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Gives the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["specdec", "bench", "out=out", *arguments])
        return cli.main(), *capsys.readouterr()

    return call


def result():
    return json.loads(Path("out/bench.json").read_text())


def test_without_a_gpu_it_says_so_and_reports_memory(bench):
    status, stdout, stderr = bench("device=cpu")
    assert status == 0 and sum("no GPU" in line for line in stderr.splitlines()) == 1
    assert result()["format_version"] == 1 and result()["skipped"] == ["kernels"]
    assert result()["suites"].keys() == {"memory"}
    replay, snapshots = result()["suites"]["memory"]
    assert 48 * 2**20 < replay["bytes"] < 2 * 48 * 2**20 and snapshots["bytes"] > 768 * 2**20
    assert replay["states"] == replay["bytes"] / (48 * 2**20) and f"{replay['bytes']:,}" in stdout


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("suites=[kernels]", "no GPU"),
        ("suites=[speed]", "kernels, memory"),
        ("recurrent.window=33", "give 1 to 32"),
        ("recurrent.key_heads=5", "a multiple"),
        ("recurrent.backends=[reference]", "cuda, triton"),
    ],
)
def test_faults_take_one_line(bench, argument, expected):
    status, _, stderr = bench("device=cpu", argument)
    assert status == 2 and expected in stderr and len(stderr.splitlines()) == 1
    assert not Path("out/bench.json").exists()


def test_rows_name_what_was_timed(monkeypatch):
    """The references stand in for the kernels, and a constant for the clock."""

    def time_layers(run_layer, layers):
        run_layer(layers - 1)
        return 2.0

    monkeypatch.setattr("specdec.bench.recurrent.time_layers", time_layers)
    monkeypatch.setattr("specdec.bench.recurrent.choose_ops", lambda *_: load_ops("reference"))
    rows = time_kernels(RecurrentSettings(2, 1, 2, 16, 64, 16, [1, 3], 0.5, ["cuda", "triton"]), torch.device("cpu"))
    by_name = {(row["kernel"], row["backend"], row["batch"]): row for row in rows}
    assert len(by_name) == 10
    norm = by_name["gated_norm", "triton", 3]
    assert norm["bytes"] == 3 * (3 * 16 * 2 * 64 * 2) and norm["TB/s"] == norm["bytes"] / 2e6
    assert by_name["replay_verify", "cuda", 3]["bytes"] < by_name["snapshot_verify", "triton", 3]["bytes"]


@pytest.mark.gpu
def test_on_a_gpu_every_kernel_is_timed(bench):
    status, stdout, _ = bench("recurrent.batch_sizes=[2]", "recurrent.layers=4")
    rows = result()["suites"]["kernels"]
    assert status == 0 and "replay_verify" in stdout and result()["skipped"] == []
    assert len(rows) == 5 and all(0.5 < row["microseconds"] < 5000 for row in rows)


@pytest.mark.parametrize("suite", ["decode", "check", "training"])
def test_a_shape_that_a_cpu_has_no_room_for_is_refused(bench, suite, monkeypatch):
    monkeypatch.setattr("specdec.bench.shapes.free_bytes", lambda _: 2**34)
    monkeypatch.setattr("specdec.bench.shapes.randomize", lambda _: pytest.fail("the weights were written"))
    status, _, stderr = bench("device=cpu", f"suites=[{suite}]")
    assert status == 2 and "needs about 24 GiB of memory, and 16 are free" in stderr
