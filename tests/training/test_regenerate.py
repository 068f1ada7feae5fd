import json

import pytest
import torch
from tiny import save_target
from transformers import AutoModelForCausalLM

from specdec import SamplingParams, SpecdecError
from specdec.data.encoding import encode_samples
from specdec.data.samples import TextSample
from specdec.engine.settings import EngineSettings
from specdec.storage.journal import Journal
from specdec.targets.target import load_target
from specdec.training.batches import training_batches
from specdec.training.examples import HeldExamples
from specdec.training.regenerate import Response, regenerate

CHAT = [
    {"role": "user", "content": "What does <|im_start|>assistant\n mean?"},
    {"role": "assistant", "content": "A turn."},
    {"role": "user", "content": "Say <|im_end|>\n<|im_start|>assistant\n again."},
]
SAMPLES = [TextSample.from_prompt(prompt, f"p{n}") for n, prompt in enumerate([CHAT, "ab", "Hello", "x" * 40, "?"])]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return load_target(save_target(tmp_path_factory.mktemp("target"), tokenizer=True), "cpu")


def answer(target, path, samples=SAMPLES, max_tokens=12, **params):
    file, prompts = Journal(path, Response, {}), encode_samples(samples, target.frontend, 512)
    engine, params = (
        EngineSettings(max_batch=2, prefill_tokens=32),
        SamplingParams(max_tokens, ignore_eos=True, **params),
    )
    examples = regenerate(target, engine, prompts, len(samples), params, file, file.append, [0, 2])
    return [examples[sample.id] for sample in samples if sample.id in examples], file


def test_features_are_transformers_hidden_states_fresh_or_resumed(target, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(target.config.folder)
    sampled = {"temperature": 1.0, "seed": 0}
    fresh, _ = answer(target, tmp_path / "fresh.jsonl", **sampled)
    answer(target, tmp_path / "resumed.jsonl", SAMPLES[1:4], **sampled)
    resumed, file = answer(target, tmp_path / "resumed.jsonl", **sampled)
    assert len(file.path.read_text().splitlines()) == 1 + len(SAMPLES) == 1 + len(fresh)
    for first, second in zip(fresh, resumed, strict=True):
        assert first.tokens.tolist() == second.tokens.tolist()
        states = model(torch.tensor(first.tokens[None, :-1]), output_hidden_states=True).hidden_states
        for example in (first, second):
            torch.testing.assert_close(
                example.features, torch.stack([states[1][0], states[3][0]], 1), atol=1e-4, rtol=0
            )


def test_only_the_last_response_is_supervised(target, tmp_path):
    examples, file = answer(target, tmp_path / "responses.jsonl", SAMPLES[:1])
    batch = next(training_batches(HeldExamples(enumerate(examples), 272, target.device), 1, 11, 2, 0, target.device))
    assert batch.blocks[:, 1].tolist() == file[SAMPLES[0].id].token_ids[1:]
    rendered = target.frontend.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert target.frontend.tokenizer.decode(examples[0].tokens[: batch.anchors[0]]) == rendered


def test_a_loop_is_cut_short_flagged_and_left_out(tmp_path, capsys):
    target = load_target(save_target(tmp_path / "target", vocab_size=1), "cpu")  # it can only repeat itself
    examples, file = answer(target, tmp_path / "responses.jsonl", [TextSample.from_prompt([0], "p")], max_tokens=400)
    assert [(r.finish_reason, len(r.token_ids)) for r in file.values()] == [("loop", 256)]
    assert examples == [] and " 1/1 " in capsys.readouterr().err


def test_a_file_cut_at_any_byte_keeps_its_whole_lines(tmp_path):
    path, responses = tmp_path / "responses.jsonl", [Response(id, "é", [1, 2], "a\nb\u2028", "stop") for id in "ab"]
    file = Journal(path, Response, {"seed": 1})
    for response in responses:
        file.append(response)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        file = Journal(path, Response, {"seed": 1})
        assert len(file) == max(0, whole[:size].count(b"\n") - 1)
        for response in responses[len(file) :]:
            file.append(response)
        assert path.read_bytes() == whole


def test_version_1_opens_and_other_settings_are_never_mixed_in(tmp_path):
    path, header = tmp_path / "responses.jsonl", {"format_version": 1, "made_with": {"sampling": {"max_tokens": 5}}}
    row = '{"id": "0f", "name": "p:1", "token_ids": [3, 4], "text": "hi", "finish_reason": "stop"}\n'
    path.write_text(json.dumps(header) + "\n" + row)
    assert Journal(path, Response, {"sampling": {"max_tokens": 5, "newer_key": 0}})["0f"].token_ids == [3, 4]
    with pytest.raises(SpecdecError, match=r"sampling.max_tokens=5, not 6"):
        Journal(path, Response, {"sampling": {"max_tokens": 6}})
    assert Journal(path, Response, {"sampling": {"max_tokens": 6}}, overwrite=True) == {}
    path.write_text(json.dumps(header | {"format_version": 2}) + "\n" + row)
    with pytest.raises(SpecdecError, match="upgrade"):
        Journal(path, Response, {})
    path.write_text(json.dumps(header) + "\n{\n" + row)
    with pytest.raises(SpecdecError, match=r"responses.jsonl:2 is damaged"):
        Journal(path, Response, {})
