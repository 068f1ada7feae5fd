"""specdec.run, train and evaluate."""

import json
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from signal import SIGINT
from types import ModuleType

import numpy as np
import pytest
import torch
import wandb
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from composing import settings_given
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from runs import curve, signalled
from tiny import save_target

import specdec
from specdec.drafters.code import code_fingerprint, name_given
from specdec.drafters.dflash.method import DFlash2Method
from specdec.keys import programs_root
from specdec.overrides.mapping import settings_from
from specdec.overrides.schema import Schema


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), tokenizer=True)


@pytest.fixture
def keys(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("".join(f"Number {number}\n" for number in range(8)))
    return {
        "target.path": target,
        "device": "cpu",
        "data": {"path": Path("prompts.txt"), "held_out": 2},
        "drafter": "dflash",
        "drafter.target_layer_ids": (0, 1),
        "train": {"steps": np.int64(3), "log_every": 1, "anchors": 4},
        "sampling.max_tokens": 6,
        "evaluate.timed_prompts": 1,
        "wandb.mode": "disabled",
        "out": "runs/a",
    }


def settings(given):
    return settings_from(given, Schema("run"), programs_root() / "configs")


def test_an_interrupted_call_goes_on_and_returns_what_the_files_hold(keys):
    with signalled(2, SIGINT), pytest.raises(KeyboardInterrupt):
        specdec.train(keys)
    trained = specdec.train(keys)
    assert [row["step"] for row in trained["metrics"]] == [1, 2, 3]
    assert Path(trained["drafter"]) == Path("runs/a/drafter").absolute()

    result = specdec.run(keys)
    assert result == json.loads(Path("runs/a/eval.json").read_text()) and result["lossless"]
    baseline = specdec.evaluate({key: value for key, value in keys.items() if key != "drafter"} | {"drafter": "ngram"})
    assert baseline == json.loads(Path("runs/a/ngram/eval.json").read_text()) and baseline["drafter"] == "ngram"


def test_a_dict_means_what_the_command_line_does():
    given = {"experiment": "docling-dflash", "seed": 3, "out": "~/a b", "sampling.stop": ["\n", "a,b"]}
    given |= {"data.chat_template_kwargs": {"enable_thinking": False}, "data.max_train": None, "device": "cpu"}
    words = ["experiment=docling-dflash", "seed=3", "out=~/a b", r'sampling.stop=["\n","a,b"]', "device=cpu"]
    words += ["data.chat_template_kwargs.enable_thinking=false", "data.max_train=null"]
    assert [settings(given)] == settings_given("run", *words)


def test_text_stays_text():
    assert settings({"data.instruction": "Keep ${seed}, 'as is'"}).data.instruction == "Keep ${seed}, 'as is'"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"train.step": 3}, "did you mean 'train.steps'"),
        ({"train": {"steps": "many"}}, "bad value for train.steps"),
        ({"prompt": "Hi"}, "unknown key 'prompt'"),
        ({"drafter": "eagle"}, "no drafter preset 'eagle'"),
        ({"drafter": None}, "no drafter preset 'None'"),
        ({"train.los": len}, "did you mean 'train.loss'"),
        ({"data.path": ["a.txt", "b.txt"]}, "bad value for data.path"),
        ({"experiment": "objectives"}, "is a sweep"),
        ("train.steps=3", "takes a dict"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(specdec.SpecdecError, match=message):
        specdec.run(given)


def test_the_callers_own_hydra_is_left_as_it_was(tmp_path):
    (tmp_path / "mine.yaml").write_text("rate: ${run_name:}")
    OmegaConf.register_new_resolver("run_name", lambda: 2, replace=True)  # as one of ours is named
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert settings({"seed": 5}).seed == 5
        assert compose("mine").rate == 2


def test_the_version_is_the_installed_one():
    assert specdec.__version__ == version("specdec")


def test_values_may_be_what_a_script_has_at_hand():
    given = {"device": torch.device("cpu"), "train.dtype": torch.float32, "experiment": None}
    given |= {"evaluate.batch_sizes": 2, "sampling.stop": "\n", "train.learning_rate": torch.tensor(0.5)}
    found = settings(given | dict(OmegaConf.create({"drafter": {"layers": 3, "target_layer_ids": [0, "${..layers}"]}})))
    assert (found.device, found.train.dtype, found.train.learning_rate) == ("cpu", "float32", 0.5)
    assert (found.evaluate.batch_sizes, found.sampling.stop, found.drafter.target_layer_ids) == ([2], ["\n"], [0, 3])


def test_a_call_in_a_thread_leaves_the_callers_libraries_as_they_were(keys, monkeypatch):
    def call(mode):
        with torch.inference_mode():
            return specdec.train(keys | {"wandb.mode": mode, "out": mode})

    for state in (AcceleratorState, GradientState, PartialState):  # of earlier tests
        monkeypatch.setattr(state, "_shared_state", {})
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=3)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logger := logging.getLogger("specdec"), "handlers", [])
    random_state = torch.get_rng_state()
    with wandb.init(mode="disabled") as mine, ThreadPoolExecutor(2) as threads:
        first, second = (future.result() for future in [threads.submit(call, mode) for mode in ("offline", "disabled")])
        assert wandb.run is mine
    assert curve("offline") == curve("disabled") and len(first["metrics"]) == len(second["metrics"]) == 3
    assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 3)
    assert torch.equal(torch.get_rng_state(), random_state) and not logger.handlers


CELL = """
from dataclasses import dataclass
from functools import cached_property, partial
import torch

SCALE, TABLE, KINDS = 2.0, torch.ones(2), {"a", "b"}

@torch.no_grad()
def helper(x, shift=0):
    return [item * SCALE + shift for item in x]

@dataclass(kw_only=True)
class Mine(DFlash2Method):
    weight: float = 1.5
    scaled = staticmethod(partial(helper, shift=3))

    @cached_property
    def factor(self):
        return self.scaled(TABLE)[0] * len(KINDS)

    def loss(self, model, batch):
        return super().loss(model, batch)["loss"] * self.weight * self.factor
"""


def from_cell(source):
    names = {"__name__": "notebook", "DFlash2Method": DFlash2Method}
    exec(source, names)
    return names["Mine"]


def fingerprint(code):
    return code_fingerprint(name_given(code), "drafter.code")


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", ModuleType("notebook"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* self.weight", "/ self.weight"),
        ("item * SCALE", "item / SCALE"),
        ("= 2.0", "= 2.5"),
        ("= 1.5", "= 1.0"),
        ("ones", "zeros"),
        ('"b"', '"c"'),
        ("shift=3", "shift=4"),
        ("[0]", "[1]"),
    ],
)
def test_every_edit_of_a_cell_is_noticed_and_running_it_again_is_none(notebook, old, new):
    first = fingerprint(from_cell(CELL))
    assert first == fingerprint(from_cell(f"other = 1  # moves the lines{CELL}"))
    assert first != fingerprint(from_cell(CELL.replace(old, new)))


def test_code_that_cannot_be_compared_counts_as_edited():
    lock = threading.Lock()
    assert fingerprint(function := lambda: lock) != fingerprint(function)


def test_a_class_and_a_loss_may_be_given_themselves(keys, notebook):
    def loss(log_q, log_p, labels, power):
        return (log_q - log_p).abs().pow(power).mean(-1)

    keys |= {"drafter": "dflash2", "drafter.layers": 1, "train.loss": partial(loss, power=2)}
    with signalled(2, SIGINT), pytest.raises(KeyboardInterrupt):
        specdec.train(keys | {"drafter.code": from_cell(CELL)})
    assert specdec.run(keys | {"drafter.code": from_cell(CELL)})["lossless"]
    assert curve("runs/a", "step") == [1, 2, 3]
    edited_class = {"drafter.code": from_cell(CELL.replace("= 2.0", "= 2.5"))}
    edited_loss = {"drafter.code": from_cell(CELL), "train.loss": partial(loss, power=1)}
    for edited in (edited_class, edited_loss):
        with pytest.raises(specdec.SpecdecError, match="was trained with"):
            specdec.train(keys | edited)
