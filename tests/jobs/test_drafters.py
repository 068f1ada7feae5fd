"""Baselines, a user's own drafter and generic targets, through the commands."""

import json
import re
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest
from composing import settings_of
from tiny import save_target

from specdec import SamplingParams
from specdec.server.worker import load_engine

PAGE = (Path(__file__).parents[2] / "docs/new-drafter.md").read_text()


def result(folder):
    return json.loads(Path(folder, "eval.json").read_text())


def write_the_page():
    for name, text in re.findall(r"`(mine/\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_the_page_on_a_new_drafter_runs(command):
    write_the_page()
    for line in re.findall(r"^specdec (.*)", PAGE, re.MULTILINE):
        status, printed, _ = command(*shlex.split(line), "sampling.max_tokens=40")
        assert status == 0
    assert printed == command("generate", "drafter=none", shlex.split(line)[-1], "sampling.max_tokens=40")[1]
    results = {path.parent.name: result(path.parent) for path in Path("runs").glob("*/*/eval.json")}
    assert len(results) == 4 and all(each["identical"] == 2 for each in results.values())
    assert {each["drafter"] for each in results.values()} == {"ngram", "mine/pairs.py:Pairs"}
    assert len({each["acceptance_length"] for name, each in results.items() if "buckets" in name}) == 2
    assert command("generate", *re.search(r"`(drafter=custom .*?)`", PAGE)[1].split())[0] == 0


def test_a_generic_target_trains_and_baselines_get_the_same_prompts(command):
    layers = {"sliding_window": 5, "final_logit_softcapping": 5.0}
    target = f"target.path={save_target('gemma', 'gemma3_text', tokenizer=True, **layers)}"
    quick = ["train.steps=40", "train.learning_rate=1e-2", "drafter.layers=1", "drafter.selector_rank=8"]
    assert command("run", target, *quick)[0] == 0
    assert result("out")["identical"] == 2 and result("out")["acceptance_length"] > 1.3
    names = [row["name"] for row in result("out")["outputs"]]
    assert command("evaluate", target, "drafter=ngram")[0] == 0
    small = ["drafter=model", "drafter.path=gemma", "evaluate.held_out_from=out", "out=small"]
    assert command("evaluate", target, *small)[0] == 0
    assert all([row["name"] for row in result(folder)["outputs"]] == names for folder in ("out/ngram", "small"))
    assert result("out")["drafter"].endswith("out/drafter")
    assert (result("small")["drafter"], result("small")["acceptance_length"]) == ("model gemma", 5)
    assert "use cross_entropy" in command("train", target, "train.loss=kl", "out=kl")[2]
    assert "cannot be quantized" in command("quantize", target)[2]


def test_the_server_gets_a_baseline(small_target):
    keys = asdict(settings_of(f"target.path={small_target}", "device=cpu", "drafter=ngram", "engine.max_len=64"))
    [output] = load_engine(keys).generate(["Hi"], SamplingParams(max_tokens=40))
    assert max(output.step_lengths) > 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run drafter=ngram", "nothing to train"),
        ("evaluate drafter=model", "give drafter.path"),
        ("evaluate drafter=ngram drafter.options.longest=0", "shortest <= longest"),
        ("evaluate drafter=ngram drafter.block_size=1", "2 or more"),
        ("evaluate drafter=ngram evaluate.held_out_from=mine", "no record"),
        ("generate drafter.code=mine/pairs.py:Pairs", "drafter=custom"),
        ("generate drafter=custom", "file.py:Class"),
        ("generate drafter=custom drafter.code=pairs.py:Pairs", "no file"),
        ("generate drafter=custom drafter.code=absent.pairs:Pairs", "no module"),
        ("generate drafter=custom drafter.code=mine/pairs.py:Proposal", "no specdec.Drafter"),
        ("generate drafter=custom drafter.code=specdec.drafters.interface:Drafter", "no propose"),
        ("generate drafter=custom drafter.code=mine/pairs.py:Pairs", "'buckets'"),
    ],
)
def test_a_fault_is_one_line(command, arguments, words):
    write_the_page()
    status, _, stderr = command(*arguments.split())
    assert status == 2 and words in stderr.splitlines()[-1]
