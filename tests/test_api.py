"""specdec.run, train and evaluate."""

import json
from importlib.metadata import version
from pathlib import Path
from signal import SIGINT

import numpy as np
import pytest
from composing import settings_given
from hydra import compose, initialize_config_dir
from runs import signalled
from tiny import save_target

import specdec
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
        ({"experiment": "objectives"}, "is a sweep"),
        ("train.steps=3", "takes a dict"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(specdec.SpecdecError, match=message):
        specdec.run(given)


def test_the_callers_own_hydra_is_left_as_it_was(tmp_path):
    (tmp_path / "mine.yaml").write_text("rate: 2")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert settings({"seed": 5}).seed == 5
        assert compose("mine").rate == 2


def test_the_version_is_the_installed_one():
    assert specdec.__version__ == version("specdec")
