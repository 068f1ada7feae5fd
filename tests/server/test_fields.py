"""Which fields are ignored and which refused, by what real clients can send."""

import json
import re
from pathlib import Path

import pytest
from openai.types import completion_create_params
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat import completion_create_params as chat_params
from serving import user

from specdec.server import schema
from specdec.server.faults import ApiError
from specdec.server.schema import ChatBody, TextBody

VLLM_DEFAULTS = {"use_beam_search": False, "length_penalty": 1.0, "include_stop_str_in_output": False, "min_tokens": 0}
VLLM_DEFAULTS |= {"spaces_between_special_tokens": True, "bad_words": [], "echo": False, "priority": 0}
VLLM_DEFAULTS |= {"request_id": "a", "cache_salt": "b", "skip_special_tokens": True, "truncate_prompt_tokens": None}


def parse(kind, body):
    return kind.parse(json.dumps(body).encode())


def test_fields_that_cannot_change_the_output_are_ignored_at_every_level():
    def request(top=(), options=(), message=(), part=(), image=()):
        text = {"type": "text", "text": "a", **dict(part)}
        picture = {"type": "image_url", "image_url": {"url": "data:", **dict(image)}, **dict(part)}
        return dict(top) | {
            "messages": [{"role": "user", "content": [text, picture], **dict(message)}],
            "stream_options": {"include_usage": True, **dict(options)},
            "prediction": {"type": "content", "content": [text]},
        }

    marks = {"cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": {"mode": "explicit"}}
    noted = request(
        VLLM_DEFAULTS | {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}, "add_generation_prompt": True},
        {"continuous_usage_stats": True, "include_obfuscation": False},
        marks | {"provider_specific_fields": {"refusal": None}, "function_call": None, "tool_calls": []},
        marks | {"uuid": "a", "id": "lc_1"},
        {"detail": "original", "format": "image/png"},
    )
    plain = parse(ChatBody, request())
    assert parse(ChatBody, noted).model_dump() == plain.model_dump() and plain.prediction is not None
    noted = VLLM_DEFAULTS | {"prompt": "a", "metadata": {}, "add_special_tokens": True, "best_of": 1}
    assert parse(TextBody, noted).model_dump() == parse(TextBody, {"prompt": "a"}).model_dump()


def test_langchains_bare_strings_stand_for_a_text_part_and_an_images_url():
    body = parse(ChatBody, {"messages": user(["a", {"type": "image_url", "image_url": "data:"}])})
    assert (body.messages[0].content[0].text, body.image_urls) == ("a", ["data:"])


def test_reasoning_has_two_names():
    body = parse(ChatBody, {"messages": [{"role": "assistant", "content": "a", "reasoning": "b"}]})
    assert body.messages[0].reasoning_content == "b"


@pytest.mark.parametrize(
    "name", ["audio", "moderation", "reasoning_effort", "web_search_options", "verbosity", "functions", "bad_words"]
)
def test_a_field_that_could_change_the_output_is_refused_by_name(name):
    with pytest.raises(ApiError, match=f"^{name} is not supported"):
        parse(ChatBody, {"messages": user("a"), name: "low"})


def test_strings_are_counted_before_parsing_but_not_the_quotes_in_them():
    assert parse(TextBody, {"prompt": '"' * 2**20}).prompt == ['"' * 2**20]
    with pytest.raises(ApiError, match="over 262,144 strings"):
        parse(TextBody, {"prompt": "a", "metadata": ["a"] * 2**18})


def test_every_field_of_openais_client_has_been_judged():
    lacking = {"audio", "moderation", "reasoning_effort", "web_search_options"}
    for ours, theirs in [
        (ChatBody, chat_params.CompletionCreateParamsStreaming),
        (TextBody, completion_create_params.CompletionCreateParamsStreaming),
        (schema.StreamOptions, ChatCompletionStreamOptionsParam),
    ]:
        assert set(theirs.__annotations__) <= {*ours.model_fields, *ours.ignored, *ours.idle, *lacking}


def test_the_docs_name_every_ignored_field():
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/server.md").read_text()))
    for kind in (ChatBody, TextBody, schema.StreamOptions, schema.Message, schema.Part, schema.ImageUrl):
        assert set(kind.ignored) <= named
    assert {*schema.ToolCall.ignored, *schema.Function.ignored} <= named
