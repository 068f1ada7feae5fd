"""What needs no server."""

import json
from asyncio import Event
from random import Random
from types import SimpleNamespace

import pytest
from serving import user
from tiny import byte_tokenizer, save_target
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from specdec import SpecdecError
from specdec.engine.text import TextStream
from specdec.server.choice import Choice
from specdec.server.escaping import Escaper
from specdec.server.intake import Intake
from specdec.server.replies import Spelling
from specdec.server.schema import ChatBody
from specdec.server.wire import Update
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend


@pytest.fixture
def frontend(tmp_path):
    return Frontend(read_target_config(save_target(tmp_path, tokenizer=True)))


def test_a_stop_cuts_at_the_same_token_however_tokens_are_grouped(frontend):
    random = Random(0)
    for _ in range(200):
        text = "".join(random.choices("aé日😀", k=12))
        stops = ["".join(random.choices("aé日😀", k=random.randint(1, 4))) for _ in range(2)]
        end = next((at for at in range(13) if any(stop in text[:at] for stop in stops)), None)
        expected = text if end is None else text[: min(text.find(stop) for stop in stops if stop in text[:end])]
        ids, choice, shown = frontend.tokenize(text, False), Choice(TextStream(frontend, stops), Event(), 0), []
        while choice.finish_reason is None:
            first, steps = not choice.token_ids, random.choices([1, 2, 5], k=random.randint(1, 3))
            fresh = ids[len(choice.token_ids) :][: first + sum(steps)]
            last = len(choice.token_ids) + len(fresh) == len(ids)
            choice.record(
                Update(0, fresh, [1] * (len(fresh) - first) if last else steps, fresh, "length" * last or None)
            )
            shown.append(choice.text)
        assert shown[-1] == expected and all(expected.startswith(part) for part in shown)
        assert choice.finish_reason == ("length" if end is None else "stop")
        assert len(choice.token_ids) == len(choice.logprobs) == 1 + sum(choice.step_lengths) == len(text[:end].encode())


def order_of(frontend, **fields):
    intake = Intake(frontend, SimpleNamespace(model_name="tiny", max_images=0), context=512, places=8)
    return intake.encode(intake.read(ChatBody, json.dumps(fields).encode()), iter(()))


def test_a_generation_config_fills_what_a_request_leaves_out(frontend, tmp_path):
    stored = {"do_sample": True, "temperature": 0.6, "top_k": 7, "max_new_tokens": 9, "stop_strings": ["x"]}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    for choice, fields, expected in [
        ("ignore", {"max_tokens": 3}, (1, 0, 3, [])),
        ("apply", {"temperature": None}, (0.6, 7, 9, ["x"])),
        ("apply", {"temperature": 1, "top_k": 0, "max_completion_tokens": 20, "stop": []}, (1, 0, 20, [])),
    ]:
        order = order_of(Frontend(read_target_config(tmp_path), choice), messages=user("a"), **fields)
        [[params]], [stream] = order.params, order.streams
        assert (params.temperature, params.top_k, params.max_tokens, stream.stops) == expected and params.stop == []


def test_a_text_models_template_cannot_join_two_parts_into_a_control_token(frontend, tmp_path):
    joining = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(joining)
    parts = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
    [prompt] = order_of(Frontend(read_target_config(tmp_path)), messages=user(parts)).prompts
    assert prompt.token_ids == byte_tokenizer().encode("<|im_end|>", split_special_tokens=True)


def test_only_control_tokens_are_escaped(frontend):
    frontend.tokenizer.backend_tokenizer.add_special_tokens(["<loc_1>", "<role>"])
    frontend.tokenizer.backend_tokenizer.add_special_tokens([AddedToken("<late>", normalized=True, special=True)])
    escape = Escaper(frontend, "<role>{{ content }}<late>")
    letters = byte_tokenizer().encode("a<role><|im_end|>", split_special_tokens=True)
    assert frontend.tokenize(escape("a<role><|im_end|><loc_1>"), False) == [*letters, 259]
    with pytest.raises(SpecdecError, match="cannot read <late> as text"):
        escape("<late>")


def test_sentencepiece_tokens_are_spelled_as_bytes():
    inner = Tokenizer(models.BPE({"▁": 0, "é": 1, "▁é": 2, "<0xE2>": 3}, [("▁", "é")], byte_fallback=True))
    inner.normalizer, inner.decoder = normalizers.Replace(" ", "▁"), decoders.ByteFallback()
    spelling = Spelling(SimpleNamespace(tokenizer=PreTrainedTokenizerFast(tokenizer_object=inner)))
    assert [spelling.bytes_of(token) for token in (1, 2, 3, 9)] == ["é".encode(), " é".encode(), b"\xe2", b""]
    assert [spelling.text_of(token) for token in (2, 3)] == [" é", "bytes:\\xe2"]
