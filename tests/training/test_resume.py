import json
import os
import subprocess
import sys
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM, getsignal
from unittest.mock import patch

import pytest
import torch
from runs import after_step, curve, rows, signalled, weights

from specdec import cli
from specdec.storage.journal import Journal

KILLED = "from runs import *; from specdec.cli import main\nwith signalled(4, 9): main()"
EXACTLY = {"rtol": 0, "atol": 0}


def checkpoints():
    return sorted(Path("out/checkpoints").glob("step-*"))


def test_a_killed_run_ends_with_the_very_weights_of_one_left_alone(specdec, keys):
    hard = ["train.dtype=bfloat16", "train.feature_dropout=0.3", "train.optimizer=muon", "train.checkpoint_seconds=0"]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, "train", *keys(*hard)], env=os.environ | threads | {"PYTHONPATH": paths}
    )
    assert killed.returncode == -SIGKILL
    older, newer = checkpoints()
    newer.write_bytes(newer.read_bytes()[:-100])
    older.with_name("step-000000004.safetensors.0.partial").write_bytes(b"half")
    status, stderr = specdec("train", *hard)
    assert status == 0 and "Passed over" in stderr and "from step 2" in stderr and not Path("out/checkpoints").exists()
    specdec("train", *hard, "out=alone")
    torch.testing.assert_close(weights(), weights("alone"), **EXACTLY)
    assert curve() == curve("alone") and curve(name="learning_rate") == curve("alone", "learning_rate")
    assert curve(name="seconds") == sorted(curve(name="seconds"))


@pytest.mark.parametrize(("features", "number"), [("memory", SIGTERM), ("online", SIGINT), ("disk", SIGTERM)])
def test_a_signal_saves_and_six_steps_equal_three_and_three(specdec, features, number):
    own, handler = (
        [f"train.features={features}", "train.feature_dropout=0.3", "train.accumulation=2"],
        getsignal(number),
    )
    for out in ("out", "alone"):  # so that some features are read from stored responses, and some recorded
        specdec("regenerate", "data.max_train=5", f"out={out}")
    with signalled(3, number):
        assert specdec("train", *own)[0] == 128 + number
    assert [path.name for path in checkpoints()] == ["step-000000003.safetensors"] and getsignal(number) is handler
    assert "from step 3" in specdec("train", *own)[1]
    specdec("train", *own, "out=alone")
    torch.testing.assert_close(weights(), weights("alone"), **EXACTLY)


def test_regeneration_goes_on_where_it_stopped(specdec):
    append = Journal.append

    def until_five(file, response):
        if len(file) == 5:
            raise KeyboardInterrupt
        append(file, response)

    with patch.object(Journal, "append", until_five):
        assert specdec("train")[0] == 130
    before = Path("out/responses.jsonl").read_bytes()
    status, stderr = specdec("train")
    assert status == 0 and "again" not in stderr and Path("out/responses.jsonl").read_bytes().startswith(before)
    specdec("train", "out=alone")
    torch.testing.assert_close(weights(), weights("alone"), atol=1e-3, rtol=0)


def test_a_response_that_decodes_otherwise_is_trained_on_as_stored(specdec):
    with signalled(3, SIGTERM):
        specdec("train")
    path = Path("out/responses.jsonl")
    header, first, *rest = path.read_text().splitlines()
    path.write_text("\n".join([header, json.dumps(json.loads(first) | {"token_ids": [270, 271, 270]}), *rest, ""]))
    assert "1 responses decoded differently" in specdec("train")[1]
    assert 271 in json.loads(Path("out/drafter/draft_vocabulary.json").read_text())["token_ids"]


def test_an_unfinished_run_is_replaced_only_when_asked(specdec):
    with signalled(3, SIGTERM):
        specdec("train")
    status, stderr = specdec("train", "train.learning_rate=1e-4")
    assert status == 2 and "unfinished run with train.learning_rate=0.002" in stderr and checkpoints()
    status, stderr = specdec("train", "train.steps=2", "overwrite=true")
    assert status == 0 and "from step" not in stderr and curve(name="step") == [1, 2]


@pytest.mark.parametrize("log_every", [1, 100])
def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(specdec, log_every):
    own = ["train.checkpoint_seconds=0", f"train.log_every={log_every}"]
    with after_step(3, lambda trainer: trainer.objective.drafter.fc.weight.data.fill_(torch.nan)):
        status, stderr = specdec("train", *own)
    assert status == 2 and "not finite by step 3" in stderr and not Path("out/drafter").exists()
    assert checkpoints()[-1].name == "step-000000002.safetensors"
    assert "from step 2" in specdec("train", *own, "train.learning_rate=1e-4")[1]
    assert all(tensor.isfinite().all() for tensor in weights().values())


def test_a_run_that_diverges_saves_no_drafter(specdec):
    status, stderr = specdec("train", "train.learning_rate=1e30", "train.log_every=100")
    assert status == 2 and "lower train.learning_rate" in stderr and not Path("out/drafter").exists()
    assert "Traceback" not in stderr and specdec("train")[0] == 0


def test_a_drafter_from_before_a_key_existed_counts_as_its_default(specdec):
    specdec("train")
    path = Path("out/drafter/training.json")
    content = json.loads(path.read_text())
    del content["made_with"]["train"]["loss"]
    path.write_text(json.dumps(content))
    assert "trained already" in specdec("train", "train.features=online")[1]
    assert 'train.loss="cross_entropy", not "kl"' in specdec("train", "train.loss=kl")[1]


def test_a_resumed_run_continues_its_wandb_run_and_a_sweep_is_grouped(specdec):
    import wandb

    with patch.object(wandb, "init", wraps=wandb.init) as init:
        with signalled(3, SIGTERM):
            specdec("train", "wandb.mode=offline", "-m")
        specdec("train", "wandb.mode=offline", "-m")
        specdec("train", "wandb.mode=offline", "-m", "overwrite=true")
    first, resumed, anew = (call.kwargs for call in init.call_args_list)
    assert first["id"] == resumed["id"] != anew["id"] and first["group"] == "out"


def test_validation_is_the_engines_acceptance_on_prompts_that_nothing_else_uses(specdec, tiny_target):
    from specdec import Engine, SamplingParams

    own = ["train.steps=40", "train.learning_rate=1e-2", "train.log_every=15", "train.validation_prompts=4"]
    assert specdec("run", *own, "train.validate_every=25")[0] == 0
    logged = rows("out/metrics.jsonl")
    assert [(row["step"], "validation_selector_gain" in row) for row in logged] == [
        (15, False),
        (25, True),
        (30, False),
        (40, True),
    ]
    used = rows("out/responses.jsonl") + json.loads(Path("out/eval.json").read_text())["outputs"]
    numbers, lines = {int(row["name"].rpartition(":")[2]) for row in used}, Path("prompts.txt").read_text().splitlines()
    chats = [[{"role": "user", "content": line}] for number, line in enumerate(lines, 1) if number not in numbers]
    outputs = Engine.from_pretrained(tiny_target, "out", "cpu").generate(chats, SamplingParams(max_tokens=9))
    steps, last = torch.tensor([length for output in outputs for length in output.step_lengths]), logged[-1]
    assert len(chats) == 4 and last["validation_acceptance_length"] == pytest.approx(float(steps.float().mean()))
    assert last["validation_accepted_at_2"] == pytest.approx(float((steps > 2).float().mean()))
    assert last["validation_acceptance_length"] > 1 and last["validation_tokens_per_second"] > 0
    specdec("train", *own, "train.validate_every=1000", "out=rarely")
    torch.testing.assert_close(weights(), weights("rarely"), **EXACTLY)


def test_a_feature_loss_that_cannot_be_is_refused_before_regeneration(keys, capsys):
    own = [key for key in keys("train.feature_loss=1") if not key.startswith("drafter.")]
    assert cli.main(["train", "drafter=eagle3", *own]) == 2
    assert "not for Eagle3Method" in " ".join(capsys.readouterr().err.split())
    assert not Path("out/responses.jsonl").exists()
