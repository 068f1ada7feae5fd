"""train.seconds, on a clock that only the test moves."""

import json
from pathlib import Path
from signal import SIGTERM

import pytest
from runs import curve, rows, signalled

from specdec.training import clock
from specdec.training.loop import Loop
from specdec.training.trainer import Trainer


@pytest.fixture(autouse=True)
def scripted_time(monkeypatch):
    """A step takes a second, but a trainer's first takes 1,000, and so does a checkpoint."""
    now, take_step, save = [0.0], Trainer.take_step, Loop.save

    def step(trainer):
        now[0] += 1 if hasattr(trainer, "is_warm") else 1000
        trainer.is_warm = True
        return take_step(trainer)

    def slow_save(*arguments):
        now[0] += 1000
        save(*arguments)

    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Trainer, "take_step", step)
    monkeypatch.setattr(Loop, "save", slow_save)


def effort():
    return json.loads(Path("out/drafter/training.json").read_text())["effort"]


def test_the_steps_and_the_schedule_fill_the_time_across_a_stop(specdec):
    timed = ["train.seconds=30", "train.checkpoint_seconds=0", "train.log_every=1"]
    with signalled(12, SIGTERM):
        assert specdec("train", *timed)[0] == 128 + SIGTERM
    assert specdec("train", *timed)[0] == 0
    assert (effort()["steps"], effort()["seconds"]) == (30, 30)
    specdec("train", "train.steps=30", "train.log_every=1", "out=counted")
    assert curve(name="learning_rate")[4:] == curve("counted", "learning_rate")[4:]
    assert "train.seconds=30" in specdec("train", "train.seconds=31")[1]


def test_too_little_time_still_gives_a_drafter_and_its_effort(specdec):
    assert specdec("train", "train.seconds=0.01")[0] == 0
    trained = [row["token_ids"] for row in rows("out/responses.jsonl") if row["finish_reason"] != "loop"]
    assert effort() == {"steps": 5, "seconds": 5, "prompts": len(trained), "tokens": sum(map(len, trained))}
    assert curve(name="step")[-1] == 5
