"""The suite `exact`. On a CPU both of its engines run the references."""

import shutil

import torch
from composing import settings_given
from tiny import save_drafter, save_target

from specdec.bench import exact as bench
from specdec.bench.shapes import drafter_config, shape_folder
from specdec.engine.settings import EngineSettings
from specdec.targets.config import read_target_config


def test_the_suite_times_every_pass_in_both_modes(tmp_path, monkeypatch):
    shape, asked = save_target(tmp_path / "shape", "qwen3"), []
    shutil.copy(
        save_drafter(tmp_path / "drafter", shape, "dflash2", block_size=4) / "config.json", shape / "drafter.json"
    )
    monkeypatch.setattr(bench, "STEPS", 2)
    monkeypatch.setattr(bench, "release_memory", id)
    monkeypatch.setattr(EngineSettings, "is_exact", lambda *_: False)
    monkeypatch.setattr(EngineSettings, "tell_whether_exact", lambda own, _: asked.append(own.exact))
    keys = {"shape": shape, "prompt_tokens": 8, "fewest_kept": 2, "batch_sizes": "[2]", "setup.format": "bf16"}
    (given,) = settings_given("bench", "device=cpu", *(f"standard.{key}={value}" for key, value in keys.items()))
    rows = bench.time_exactness(given.standard, torch.device("cpu"))
    assert [row["pass"] for row in rows] == ["plain step", "4 tokens", "tree of 64", "prefill of 8", "prefill of 32"]
    assert asked == [False, True] * 5 and all(row["cost"] == row["exact_ms"] / row["usual_ms"] - 1 for row in rows)


def test_the_shipped_document_shape_has_a_drafter_that_fits():
    drafter_config("granite-docling").check_fits(read_target_config(shape_folder("granite-docling")))
