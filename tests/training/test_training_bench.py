import json
import shutil
import sys

import torch
from tiny import save_drafter, save_target
from torch.utils.flop_counter import FlopCounterMode

from specdec import cli
from specdec.bench.shapes import random_target
from specdec.bench.training import TrainingBenchSettings, matrix_flops, new_trainer


def save_shape(folder):
    shutil.copy(
        save_drafter(folder / "drafter", save_target(folder), "dflash2") / "config.json", folder / "drafter.json"
    )
    return str(folder)


def test_the_counted_work_is_nearly_all_of_a_steps_matrix_products_and_no_more(tmp_path):
    settings = TrainingBenchSettings(save_shape(tmp_path), 384, 20, 1, "adamw", False)
    target = random_target(settings.shape, torch.device("cpu"), torch.float32)
    trainer = new_trainer(target, settings)
    with FlopCounterMode(display=False) as counter:
        trainer.take_step()
    done = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert 0.98 * done < sum(matrix_flops(target, trainer.objective, 384, 20).values()) <= done


def test_the_suite_runs_from_the_command(tmp_path, monkeypatch, device):
    sizes = [f"training.shape={save_shape(tmp_path)}", "training.tokens=128", "training.anchors=8", "training.steps=2"]
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    monkeypatch.setattr(sys, "argv", ["specdec", "bench", "suites=[training]", f"out={tmp_path}", *sizes])
    assert cli.main() == 0
    (row,) = json.loads((tmp_path / "bench.json").read_text())["suites"]["training"]
    assert (row["weights"], row["tokens"]) == ("random", 128) and 0 < row["share_of_matmul"] < 1
    assert ("peak_GB" in row) == (device.type == "cuda")
