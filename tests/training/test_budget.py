import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from runs import rows

from specdec.evaluation.better_buy import better_buy
from specdec.jobs import budget


def number(pattern, text):
    return int(re.search(pattern, text)[1].replace(",", ""))


def test_estimates_have_two_digits_and_a_bound_stays_one():
    assert [budget.rough(number) for number in (11_363_222, 117, 72, 9.4, 0)] == ["11,000,000", "120", "72", "9", "0"]
    assert [budget.rough(number, up=True) for number in (11_363_222, 5_100, 991)] == ["12,000,000", "5,100", "1,000"]
    assert [budget.size_of(size) for size in (10, 723.7e6, 1.26e9, 1234.5e9)] == [
        "1 MB",
        "730 MB",
        "1.3 GB",
        "1,200 GB",
    ]


def test_the_budget_bounds_a_run_and_is_close_once_responses_are_stored(specdec):
    status, before = specdec("regenerate")
    tokens = sum(len(row["token_ids"]) for row in rows("out/responses.jsonl"))
    assert status == 0 and before.index("Time:") < before.index("Regenerating")
    assert number(r"at most ([\d,]+) response tokens", before) == 120 >= 13 * 9 >= tokens
    assert "to regenerate" in before and "to train" not in before

    after = specdec("train", "train.features=disk")[1]
    assert number(r"about ([\d,]+) response tokens", after) == pytest.approx(tokens, abs=5)
    assert number(r"([\d,]+) anchors", after) == 6 * 12
    assert "to regenerate" not in after and "features" in after[after.index("Disk:") : after.index("Time:")]
    assert "may not fit" not in after and "Tokens:" not in specdec("train", "train.features=disk")[1]


def test_time_follows_the_work_and_what_may_not_fit_is_said(specdec, monkeypatch):
    monkeypatch.setattr(budget, "device_rates", lambda *_: (1e6, 1e6))
    monkeypatch.setattr(budget, "free_bytes", lambda _: 1000)
    monkeypatch.setattr(budget, "duration", lambda seconds: f"{seconds:.0f} s")
    short, long = (specdec("train", f"train.steps={steps}", f"out={steps}")[1] for steps in (1, 3))
    assert number(r"(\d+) s to train", long) == pytest.approx(3 * number(r"(\d+) s to train", short), abs=2)
    assert "may not fit in memory" in short and short.index("may not fit") < short.index("Training with")


def test_the_softmax_is_counted_at_the_width_that_training_gives_it():
    work = budget.Workload(400, 0, 50, 100, is_bound=False)
    widths = [
        budget.softmax_columns(SimpleNamespace(vocabulary=kind, sample_after=share), work)
        for kind, share in (("seen", 0), ("sampled", 0.5), ("sampled", 0))
    ]
    assert widths == [2000, 2000 + 4096, 2000 + 8192]


def figures(length, margin, prompts=32):
    return {"acceptance_length": length, "acceptance_interval": (length - margin, length + margin), "prompts": prompts}


@pytest.mark.parametrize(
    ("trained", "held_out", "buy"),
    [
        (figures(9, 1), figures(5, 1), "data"),
        (figures(3.1, 0.2), figures(3, 0.2), "steps"),
        (figures(3.2, 0.01), figures(3, 0.01), "steps"),  # sure, but too narrow to matter
        (figures(2.5, 0.2), figures(3, 0.2), "steps"),
        (figures(6, 1), figures(5, 1), None),
        (figures(9, 0, prompts=1), figures(5, 1), None),
    ],
)
def test_the_advice_respects_the_noise(trained, held_out, buy):
    assert better_buy(trained, held_out)["better_buy"] == buy


@pytest.mark.parametrize(
    ("given", "buy"), [(["data.max_train=4", "train.steps=80"], "data"), (["train.steps=1"], "steps")]
)
def test_a_run_says_what_its_drafter_lacks(specdec, given, buy):
    assert specdec("run", *given, "data.held_out=6", "train.learning_rate=1e-2", "sampling.max_tokens=16")[0] == 0
    assert json.loads(Path("out/eval.json").read_text())["on_training_prompts"]["better_buy"] == buy
