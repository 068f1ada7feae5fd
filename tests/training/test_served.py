"""Training on a server's record beside other prompts, and what is said when training leaves data out."""

import json
from pathlib import Path

import pytest
from runs import rows

from specdec.jobs import training

MIX = ["data.path=null", "data.mix.new.path=record.jsonl", "data.mix.old.path=prompts.txt", "data.held_out=1"]
SERVED = [*MIX, "train.responses=served"]
REPLIES = [list(range(20 + number, 60 + 2 * number)) for number in range(6)]  # all past sampling.max_tokens


def record(replies):
    chats = ([{"role": "user", "content": f"Ask {number}"}] for number in range(len(replies)))
    lines = ({"specdec_record": 1, "messages": chat, "response_ids": ids} for chat, ids in zip(chats, replies))
    Path("record.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.fixture
def responses(monkeypatch):
    """Those that training gets."""
    found, new_objective = [], training.new_objective

    def watched(method, target, examples, *rest):
        found[:] = [own.tokens[own.prompt_length :].tolist() for own in examples.load(list(examples.sizes))]
        return new_objective(method, target, examples, *rest)

    monkeypatch.setattr(training, "new_objective", watched)
    return found


@pytest.mark.parametrize("features", ["memory", "online"])
def test_served_replies_are_whole_loops_are_left_out_and_the_rest_is_regenerated(specdec, responses, features):
    record([*REPLIES, [7] * 50])
    status, said = specdec("train", *SERVED, f"train.features={features}", "train.steps=1")
    written = rows("out/responses.jsonl")
    assert status == 0 and {row["name"].partition(":")[0] for row in written} == {"prompts.txt"}
    kept = REPLIES[:2] + REPLIES[3:]  # the third is held out
    assert sorted(responses) == sorted(kept + [row["token_ids"] for row in written if len(row["token_ids"]) > 1])
    assert "As served: 6 responses, 263 tokens, 1 loops left out" in said


def test_served_replies_fit_the_target_and_are_part_of_what_a_drafter_was_made_with(specdec, responses):
    assert "needs a server's record" in specdec("train", "train.responses=served")[1]
    record([[1, 10**6]] * 3)
    assert "response_ids of record.jsonl:1 are not this target's" in specdec("train", *SERVED)[1]
    record(REPLIES)
    keys = *SERVED, "engine.max_len=64", "train.steps=1"
    status, said = specdec("train", *keys)
    assert status == 0 and "Cut 5 of 6 responses" in said
    assert max(map(len, responses)) == 64 - 24  # what the prompt leaves
    record(REPLIES[::-1])
    assert "data_fingerprint" in specdec("train", *keys)[1]


def test_training_says_when_it_leaves_data_out(specdec):
    record(REPLIES)
    capped = specdec("train", *MIX, "data.max_train=4", "train.steps=1", "train.tokens=1024")[1]
    assert "Only 4 of 21 prompts are for training: data.max_train=null" in capped and "even once" not in capped
    weighted = specdec("regenerate", *MIX, "data.mix.new.weight=1", "data.mix.old.weight=1")[1]
    assert "of 21 prompts are for training: a mix without weights" in weighted
    brief = specdec("train", *MIX, "train.steps=1", "out=brief")[1]
    assert "Only" not in brief and "1 steps do not get through the responses even once" in brief
