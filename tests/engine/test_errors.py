import time
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import pandas as pd
import pytest
from tiny import save_drafter, save_target

from specdec import Chat, Drafter, Engine, SamplingParams, SpecdecError
from specdec.engine.settings import EngineSettings


def refused(call, words):
    with pytest.raises(SpecdecError, match=words) as caught:
        call()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "no GPU"),
        ({"dtype": "int8"}, "Unknown dtype"),
        ({"backend": "magic"}, "Unknown backend"),
        ({"backend": "triton", "dtype": "float64"}, "'triton'"),
        ({"max_batch": 0}, "max_batch is 0"),
        ({"max_len": -1}, "max_len is -1"),
        ({"page_size": 24}, "power of two"),
        ({"cache_tokens": 10**13}, "Memory is free for"),
        ({"graphs": True, "device": "cpu"}, "need a GPU"),
        ({"drafter": object()}, "specdec.Drafter"),
        ({"drafter": "/no/such/folder"}, "no folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings(folder, settings, words):
    refused(lambda: Engine.from_pretrained(folder, **settings), words)


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize(
    ("prompts", "params", "words"),
    [
        ([[1], ""], None, "empty"),
        ([[1], []], None, "empty"),
        ([[272]], None, "outside the vocabulary"),
        ([[-1]], None, "outside the vocabulary"),
        ([[1.5]], None, "must be a string"),
        ([1, 2], None, "list of prompts"),
        ([{"role": "user", "content": "hi"}], None, "list of prompts"),
        ({"role": "user", "content": "hi"}, None, "list of prompts, not a dict"),
        (MappingProxyType({"a": "hi"}), None, "list of prompts"),
        ({}, None, "list of prompts"),
        (pd.DataFrame({"prompt": ["hi"]}), None, "list of prompts"),
        (Chat([{"role": "user", "content": "hi"}]), None, "list of prompts"),
        (None, None, "list of prompts"),
        (b"hello", None, "list of prompts, not a bytes"),
        ([[1], b"hello"], None, r"prompts\[1\]: A prompt must be a string"),
        ([bytearray(b"hello")], None, "must be a string"),
        (["\ud800"], None, "surrogate"),
        ([[1], [2]], [SamplingParams(max_tokens=2)], "give one each"),
        ([[1]], {"max_tokens": 2}, "SamplingParams"),
        ([[1]], SamplingParams(max_tokens=100), "can never fit"),
        ([[1]], SamplingParams(max_tokens=2, stop_token_ids=[272]), "stop token"),
    ],
)
def test_bad_requests_leave_the_engine_usable(target, method, prompts, params, words):
    engine, short = Engine(target, None, EngineSettings(cache_tokens=64)), SamplingParams(max_tokens=2)
    refused(lambda: list(getattr(engine, method)(prompts, params or short)), words)
    assert not engine.busy
    assert len(engine.generate([[1]], short)[0].token_ids) == 2


@pytest.mark.parametrize("bad", ["", [], None, [272], "long " * 200, [{"role": "user"}]], ids=lambda bad: str(bad)[:9])
def test_a_bad_prompt_among_many_is_named_before_the_others_are_encoded(target, monkeypatch, bad):
    engine, encode, seen = Engine(target), target.frontend.encode, []
    monkeypatch.setattr(target.frontend, "encode", lambda prompt: seen.append(prompt) or encode(prompt))
    prompts = ["Hi", [{"role": "user", "content": "Hi"}]] * 3000 + [bad, "Hi"]
    refused(lambda: engine.generate(prompts), r"prompts\[6000\]")
    assert seen == [bad] and not engine.busy


def test_aborting_takes_no_longer_at_the_end_of_a_long_queue(target):
    engine = Engine(target)
    outputs, began = [engine.add([1]) for _ in range(8000)], time.process_time()
    for output in reversed(outputs):
        engine.abort(output)
    assert time.process_time() - began < 0.25 and not engine.busy  # a search of the queue takes over twice that


class Calling(Drafter):
    """Runs `during` in the middle of its engine's first step."""

    block_size, during = 2, None

    def propose(self, request):
        during, self.during = self.during, None
        return during and during()


def test_a_second_thread_is_refused_and_harms_nothing(target):
    drafter, params = Calling(), SamplingParams(8, ignore_eos=True)
    engine, (answer,) = Engine(target, drafter), Engine(target).generate([[1]], params)
    stream = engine.stream([[2]], params)
    _, streamed = next(stream)

    def intrude():
        for call in (engine.step, engine.warm_up, lambda: engine.abort(streamed), lambda: engine.add([1])):
            refused(call, "Another thread is using this engine")
        for call in (lambda: engine.generate([[1]]), lambda: list(engine.stream([[1]])), lambda: next(stream)):
            refused(call, "Another thread is using this engine")

    with ThreadPoolExecutor(1) as other:
        drafter.during = lambda: other.submit(intrude).result()
        assert engine.generate([[1]], params)[0].token_ids == answer.token_ids
        assert streamed.finish_reason == "abort" and not engine.busy

        # The engine, and even a stream of it, may pass from one thread to another.
        assert other.submit(engine.generate, [[1]], params).result()[0].token_ids == answer.token_ids
        stream = engine.stream([[1]], params)
        other.submit(next, stream).result()
        assert list(stream)[-1][1].token_ids == answer.token_ids


def test_a_lone_string_is_one_prompt(target):
    engine, params = Engine(target), SamplingParams(max_tokens=1)
    assert [len(output.prompt_token_ids) for output in engine.generate("abc", params)] == [3]
    assert [len(output.prompt_token_ids) for _, output in engine.stream("abc", params)] == [3]


def test_a_target_without_a_tokenizer_takes_token_ids_only(tmp_path):
    engine = Engine.from_pretrained(save_target(tmp_path))
    [output] = engine.generate([[1, 2]], SamplingParams(max_tokens=3))
    assert (len(output.token_ids), output.text) == (3, "")
    refused(lambda: engine.generate(["hi"]), "no tokenizer")
    refused(lambda: engine.generate([[{"role": "user", "content": "hi"}]]), "no tokenizer")
    refused(lambda: engine.generate([[1]], SamplingParams(stop="x")), "no tokenizer")


@pytest.mark.parametrize(
    ("other", "words"),
    [({"hidden_size": 64}, "hidden size"), ({"vocab_size": 300}, "vocabulary"), ({"num_hidden_layers": 4}, "layer")],
)
def test_a_drafter_for_another_target(tmp_path, folder, other, words):
    drafter = save_drafter(tmp_path / "drafter", save_target(tmp_path / "other", **{"vocab_size": 272} | other))
    refused(lambda: Engine.from_pretrained(folder, drafter), f"is for a target with {words}")


def test_a_target_and_a_drafter_swapped(folder, drafter_folder):
    refused(lambda: Engine.from_pretrained(drafter_folder), "is a drafter")
    refused(lambda: Engine.from_pretrained(folder, folder), "give a DFlash drafter")
