"""Rows with tools, tool calls, reasoning and template variables."""

import json

import pyarrow as pa
import pytest
from composing import settings_of
from pyarrow import parquet
from tiny import save_target
from tiny_text import LIKE_QWEN3
from tiny_vision import write_pdf

from specdec.data.bad_rows import BadRows
from specdec.data.columns import Columns
from specdec.data.encoding import encode_samples
from specdec.data.reading import read_samples
from specdec.errors import SpecdecError
from specdec.jobs.sources import read_source
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend
from specdec.targets.messages import Chat, normalized

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}{% if enable_thinking is false %}</think>{% endif %}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def function(name, **more):
    return {"type": "function", "function": {"name": name, **more}}


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


HI = [turn("user", "hi")]
TOOLS = [function("rain", parameters={"type": "object", "properties": {"city": {"type": "string"}}})]
CALL = function("rain", arguments={"city": "Zürich"})
LOGGED_CALL = function("rain", arguments='{"city":"Zürich"}')
CALLED = [*HI, turn("assistant", "", tool_calls=[CALL]), turn("tool", '{"mm": 3}')]
BARE_TOOLS, BARE_CALL = json.dumps([TOOLS[0]["function"]]), json.dumps(CALL["function"])


@pytest.fixture
def read(tmp_path):
    def write_and_read(row, **columns):
        (tmp_path / "a.jsonl").write_text(json.dumps(row))
        return read_samples(tmp_path / "a.jsonl", columns=Columns(**columns))[0]

    return write_and_read


def test_a_row_gives_the_prompt_that_transformers_renders(read, tmp_path):
    (save_target(tmp_path / "target", tokenizer=True) / "chat_template.jinja").write_text(TEMPLATE)
    frontend = Frontend(read_target_config(tmp_path / "target"))
    messages = [*HI, turn("assistant", "", reasoning_content="Look it up.", tool_calls=[CALL]), turn("tool", "3")]
    sample = read({"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}})
    [(_, encoded)] = encode_samples([sample], frontend, 512)
    expected = frontend.tokenizer.apply_chat_template(messages, TOOLS, enable_thinking=False, tokenize=False)
    assert frontend.tokenizer.decode(encoded.token_ids) == expected
    assert all(part in expected for part in ("properties", "Look it up.", "Zürich", "</think>"))
    assert encoded.opens_reply


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"messages": CALLED, "tools": json.dumps(TOOLS)}, None),
        ({"messages": json.dumps(CALLED), "Tools": [json.dumps(TOOLS[0])]}, None),
        ({"messages": [*HI, turn("assistant", None, tool_calls=[LOGGED_CALL]), CALLED[2]], "tools": TOOLS}, None),
        ({"messages": [*CALLED[:2], turn("tool", {"mm": 3}, name=None, reasoning=None)], "tools": TOOLS}, None),
        ({"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": CALLED, "tools": TOOLS}}, None),
        ({"request": {"messages": CALLED, "tools": TOOLS}}, "request.messages"),
        ({"request": json.dumps({"messages": CALLED, "tools": TOOLS})}, "request.messages"),
        (
            {
                "messages": [
                    *HI,
                    turn("assistant", None, function_call=LOGGED_CALL["function"]),
                    turn("function", '{"mm": 3}'),
                ],
                "functions": json.loads(BARE_TOOLS),
            },
            None,
        ),
        (
            {
                "conversations": sharegpt(("human", "hi"), ("function_call", BARE_CALL), ("observation", '{"mm": 3}')),
                "tools": BARE_TOOLS,
            },
            None,
        ),
    ],
)
def test_every_layout_of_a_tool_chat_is_one_prompt(read, caplog, row, column):
    sample = read(row, prompt=column)
    assert (normalized(sample.prompt().messages)[0], sample.prompt().tools) == (CALLED, TOOLS)
    assert not caplog.text


@pytest.mark.parametrize("speaker", ["gpt", "chatgpt", "bing", "Bard", "model", "ai", "bot"])
def test_sharegpt_has_many_names_for_the_assistant(read, speaker):
    sample = read({"conversations": sharegpt(("human", "hi"), (speaker, "a"), ("user", "hi"), (speaker, "b"))})
    assert (sample.prompt(), sample.response()) == ([*HI, turn("assistant", "a"), *HI], "b")


def test_calls_and_results_have_two_names(read):
    chat = [*HI, turn("tool_call", BARE_CALL), turn("tool_response", '{"mm": 3}')]
    assert read(chat).prompt() == CALLED


def test_tools_that_the_system_message_lists_are_not_listed_again(read):
    turns = sharegpt(("system", f"Use these: <tools>{BARE_TOOLS}</tools>"), ("human", "hi"))
    assert read({"conversations": turns, "tools": BARE_TOOLS}) == read({"conversations": turns})


def test_parquet_adds_no_nulls(tmp_path):
    other = [function("time", description="Now", parameters={"type": "object", "properties": {"zone": {"type": "x"}}})]
    rows = [{"messages": CALLED, "tools": TOOLS}, {"messages": HI, "tools": other}, {"messages": HI, "tools": None}]
    for row, variables in zip(rows, [{"a": 1}, {"b": False}, None]):
        row["chat_template_kwargs"] = variables
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    prompts = [sample.prompt() for sample in read_samples(tmp_path / "a.parquet")]
    assert prompts == [Chat(CALLED, TOOLS, {"a": 1}), Chat(HI, other, {"b": False}), HI]


def test_a_tool_loses_the_nulls_that_say_nothing(read):
    tool = function("f", description=None, parameters={"properties": {"a": {"default": None}, "b": None}})
    assert read({"prompt": "hi", "tools": [tool]}).prompt().tools == [
        function("f", parameters={"properties": {"a": {"default": None}}})
    ]


def test_several_texts_stay_parts_only_for_a_template_that_reads_them(read):
    parts = [{"type": "text", "text": text} for text in "ab"]
    chat = [turn("system", parts), turn("user", parts[:1]), turn("user", parts)]
    joined, kept = read(chat, takes_parts=lambda _: False), read(chat, takes_parts=lambda role: role == "user")
    assert joined == read([turn("system", "a\nb"), turn("user", "a"), turn("user", "a\nb")])
    assert kept.prompt() == [turn("system", "a\nb"), turn("user", "a"), turn("user", parts)]
    assert kept.id != joined.id and kept.group == joined.group


def test_a_rows_own_variables_win(read):
    row, given = {"prompt": "hi", "chat_template_kwargs": '{"a": 1, "b": null}'}, {"a": 2, "b": 2}
    assert read(row, variables=given).prompt() == Chat(HI, variables={"a": 1, "b": 2})
    assert read([1, 2], variables=given) == read([1, 2])


def test_all_that_the_template_reads_is_in_the_id_but_not_in_the_group(read):
    chat, reordered = [*HI, turn("assistant", "a"), *HI], [dict(reversed(TOOLS[0].items()))]
    thought = [*HI, turn("assistant", "a", reasoning_content="Hm."), *HI]
    samples = [read(chat), read(thought), *(read({"messages": chat, "tools": tools}) for tools in (TOOLS, reordered))]
    samples += [read(chat, variables={"enable_thinking": value}) for value in (True, False)]
    assert (len({s.id for s in samples}), len({s.group for s in samples})) == (6, 1)
    assert read(chat, variables={"a": 1, "b": 2}).id == read(chat, variables={"b": 2, "a": 1}).id


@pytest.mark.parametrize("rest", [{"tools": []}, {"tools": "[]"}, {"tools": ["rain"]}, {"chat_template_kwargs": {}}])
def test_a_row_with_nothing_for_the_template_keeps_its_released_id(read, rest):
    assert read({"prompt": "hi", **rest}).id == "5aced9397fc4a6ba"


@pytest.mark.parametrize("template", [LIKE_QWEN3, TEMPLATE], ids=["drops old reasoning", "keeps it"])
def test_logged_chats_keep_their_released_ids_where_they_keep_their_prompts(tmp_path, template):
    (save_target(tmp_path / "target", tokenizer=True) / "chat_template.jinja").write_text(template)
    logged = [*HI, turn("assistant", None, tool_calls=[LOGGED_CALL]), CALLED[2]]
    old_thought = [*HI, turn("assistant", "a", reasoning_content="Hm."), *HI]
    new_thought = [*HI, logged[1] | {"reasoning_content": "Hm."}, logged[2]]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [logged, old_thought, new_thought])))
    frontend = Frontend(read_target_config(tmp_path / "target"))
    samples = read_source(settings_of(f"data.path={path}").data, frontend, BadRows())
    assert [sample.group for sample in samples] == ["1cb9087609bf8cd0", "2fbf8b6cbf9108af", "1cb9087609bf8cd0"]
    assert samples[0].id == "8005c6551c4b8015" != samples[2].id
    assert (samples[1].id == "2fbf8b6cbf9108af") == (template == LIKE_QWEN3)


def test_pages_get_the_variables(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", ["one"], (612, 10))
    [plain], [page] = read_samples(path), read_samples(path, columns=Columns(variables={"enable_thinking": False}))
    assert page.prompt() == Chat(plain.prompt(), variables={"enable_thinking": False})
    assert page.id != plain.id and page.group == plain.group


THOUGHT = turn("assistant", "ho", reasoning_content="Hm.")


@pytest.mark.parametrize(
    ("row", "response"),
    [
        ([*HI, THOUGHT], THOUGHT),
        ([*HI, turn("assistant", "ho", reasoning="Hm.")], THOUGHT | {"reasoning": "Hm."}),
        ({"prompt": "hi", "reasoning_content": "Hm.", "response": "ho"}, THOUGHT),
        ({"messages": HI, "response": {"choices": [{"message": THOUGHT}]}}, THOUGHT),
        ([*HI, turn("assistant", "ho", reasoning_content="", tool_calls=[])], "ho"),
        ([*HI, turn("assistant", None, tool_calls=[LOGGED_CALL])], CALLED[1]),
        (
            sharegpt(("human", "hi"), ("gpt", "ho"), ("function_call", BARE_CALL), ("function_call", f"[{BARE_CALL}]")),
            turn("assistant", "ho", tool_calls=[CALL, CALL]),
        ),
    ],
)
def test_a_response_is_a_message_where_it_is_more_than_text(read, row, response):
    sample = read(row)
    assert (sample.prompt(), sample.response()) == (HI, response)


def test_a_response_with_broken_arguments_is_refused_when_it_is_wanted(read):
    sample = read([*HI, turn("assistant", "", tool_calls=[function("rain", arguments='{"city": ')])])
    with pytest.raises(SpecdecError, match=r"a\.jsonl:1: .*no JSON object"):
        sample.response()


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "hi", "tools": BARE_TOOLS[:-2]}, "'tools' is .* list of objects"),
        ({"prompt": "hi", "chat_template_kwargs": "off"}, "make it a JSON object"),
        ([turn("assistant", "", tool_calls=[function("", arguments="{}")]), *HI], "names no function"),
        (sharegpt(("human", "hi"), ("function_call", "rain()")), "a function_call turn is"),
        ([*HI, turn("assistant", "", tool_calls=5), turn("tool_call", BARE_CALL)], "'tool_calls' is 5"),
        ({"prompt": str(HI)}, "a chat written as text"),
        ({"prompt": ["hi", "and then"]}, r"prompt_column=prompt\.0"),
    ],
)
def test_a_broken_chat_is_named(read, row, words):
    with pytest.raises(SpecdecError, match=f"a.jsonl:1: .*{words}"):
        read(row)
