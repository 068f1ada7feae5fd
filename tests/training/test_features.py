"""Where features and responses come from."""

import gc
import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from runs import after_step, curve, weights
from tiny import save_target
from tiny_hybrid import save_hybrid
from tiny_vision import save_image_target, write_pdf

from specdec.training import shards
from specdec.training.examples import Example
from specdec.training.online import FeatureReader


def cached():
    return {path: path.stat().st_size for path in Path("cache").rglob("*.safetensors")}


@pytest.mark.parametrize("workload", ["text", "hybrid", "pages"])
def test_memory_online_and_disk_train_alike(specdec, workload):
    own = ["train.loss=kl"] if workload == "text" else ["train.steps=3"]
    if workload == "hybrid":
        own += [f"target.path={save_hybrid('hybrid')}"]
    elif workload == "pages":
        for name in "abc":
            write_pdf(f"pdfs/{name}.pdf", [f"{name} one", f"{name} two"])
        own += [f"target.path={save_image_target('parser')}", "data.path=pdfs", "data.held_out_documents=[b]"]
    for features in ("memory", "online", "disk")[: 3 if workload == "text" else 2]:  # disk reads as online does
        assert specdec("train", *own, f"train.features={features}", f"out={features}")[0] == 0
        assert curve(features) == pytest.approx(curve("memory"), rel=1e-4)
        torch.testing.assert_close(weights(features), weights("memory"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("features", ["online", "disk"])
def test_no_example_stays_in_memory(specdec, features):
    alive = []
    gc.collect()
    with after_step(6, lambda _: alive.append(sum(type(each) is Example for each in gc.get_objects()))):
        specdec("train", f"train.features={features}")
    assert alive == [0]


def test_the_cache_states_its_size_is_reused_and_is_never_stale(specdec, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_EXAMPLES", 4)
    own = ["train.features=disk", "train.features_dir=cache", "train.steps=1", "overwrite=true"]
    stated = float(re.search(r"need ([\d.]+) MB", specdec("train", *own)[1])[1])
    first, trained = cached(), weights()
    assert len(first) == 4 and stated == pytest.approx(sum(first.values()) / 1e6, abs=0.06) and stated > 0.1
    with patch.object(FeatureReader, "read", side_effect=AssertionError):
        assert "cached already" in specdec("train", *own, "drafter=dflash", "out=other")[1]
    next(iter(first)).write_bytes(b"damaged")
    specdec("train", *own)
    assert cached() == first
    torch.testing.assert_close(weights(), trained, atol=0, rtol=0)

    changes = ["drafter.target_layer_ids=[0,2]", "sampling.max_tokens=5", "train.fp8_features=true"]
    changes += [f"target.path={save_target('second', tokenizer=True, seed=5)}"]
    for count, change in enumerate(changes, 2):
        assert specdec("train", *own, change)[0] == 0 and len(cached()) == 4 * count


def test_a_cache_that_cannot_fit_is_not_begun(specdec):
    with patch.object(shutil, "disk_usage", return_value=shutil.disk_usage(".")._replace(free=1000)):
        status, stderr = specdec("train", "train.features=disk", "train.features_dir=cache")
    assert status == 2 and "train.features=online" in stderr and not cached()


def write_chats(answers):
    def chat(number, answer):
        turns = [f"What is <|im_start|>assistant\n{number}?", "A turn.", "Say <|im_end|>\n again.", answer]
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]

    lines = [json.dumps({"messages": chat(number, answer)}) for number, answer in enumerate(answers)]
    Path("chats.jsonl").write_text("\n".join(lines))
    return ["data.path=chats.jsonl", "train.responses=given", "data.held_out=1"]


@pytest.mark.parametrize("features", ["memory", "disk"])
def test_of_given_responses_only_the_last_and_its_end_are_supervised(specdec, tiny_target, features):
    from transformers import AutoTokenizer

    tokenizer, blocks = AutoTokenizer.from_pretrained(tiny_target), []
    answer = "Longer than max_tokens."
    own = [
        *write_chats([answer] * 4),
        "drafter.block_size=30",
        f"train.anchors={len(answer)}",
        f"train.features={features}",
    ]
    with after_step(1, lambda trainer: blocks.extend(next(trainer.lanes[0]).blocks.tolist())):
        assert specdec("train", *own, "train.steps=1", "train.tokens=1")[0] == 0
    texts = {tokenizer.decode([token for token in block if token >= 0]) for block in blocks}
    assert texts <= {f"{answer[start:]}<|im_end|>" for start in range(len(answer))}
    assert f"{answer}<|im_end|>" in texts and not Path("out/responses.jsonl").exists()


def test_given_responses_of_any_length_and_their_faults(specdec):
    own = write_chats(["a", "b" * 200, "c" * 600, "d" * 600])
    status, stderr = specdec("train", *own, "train.accumulation=4")  # one of the four lanes has no example
    assert status == 0 and "at the context limit, 512" in stderr
    assert all(tensor.isfinite().all() for tensor in weights().values())
    write_chats(["other", "answers", "to the same", "prompts"])
    assert "data_fingerprint" in specdec("train", *own, "train.accumulation=4")[1]
    status, stderr = specdec("train", "train.responses=given", "out=none")
    assert status == 2 and re.search(r"prompts.txt:\d+ has no response", stderr)


def test_the_sweep_over_objectives_trains_six_different_drafters(specdec):
    assert specdec("train", "experiment=objectives", "train.steps=2", "data.max_train=2")[0] == 0
    assert len({curve(folder)[-1] for folder in Path("out").iterdir() if folder.is_dir()}) == 6
