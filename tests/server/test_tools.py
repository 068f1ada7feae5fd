"""Tools, reasoning and the record. The HTTP side is real, and runs in a thread; the engine reads from a script."""

import asyncio
import json
import socket
from contextlib import contextmanager
from copy import copy
from random import Random
from threading import Thread
from types import SimpleNamespace

import openai
import pytest
import uvicorn
from composing import settings_of
from serving import CHAT, TEXT, Served, user
from tiny import CHATML, byte_tokenizer, save_target

from specdec import SpecdecError
from specdec.commands.serve import ServeSettings
from specdec.data.columns import Columns
from specdec.data.reading import read_samples
from specdec.server.app import build_app
from specdec.server.choice import Choice
from specdec.server.faults import ApiError
from specdec.server.intake import Intake
from specdec.server.link import EngineLink
from specdec.server.record import Record
from specdec.server.replies import ChatReply
from specdec.server.schema import ChatBody
from specdec.server.wire import HEADER, Capacity, Update
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend
from specdec.targets.replies import ReplyWriter

TEMPLATE = """
{%- if tools %}<|im_start|>tools{% for tool in tools %} {{ tool | tojson }}{% endfor %}<|im_end|>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role + '\n' }}
  {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
  {{- message.content or '' }}
  {%- for call in message.tool_calls %}
    {{- '\n' if message.content or not loop.first else '' }}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}{{ call.function.arguments | tojson }}
    {{- '}\n</tool_call>' }}
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' + ('<think>\n' if opens else '') }}{% endif %}"""

# Another family's marks, of which two are special tokens.
OWN = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<|mind|>", "close": "<|done|>"},
        "tool_calls": {
            "open_pattern": r"\[call (?P<name>\w+)\]",
            "close": "[end]",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "warm": {"type": "boolean"}}
PROPERTIES |= {"zip": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "where": {"$ref": "#/$defs/Place"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
OSLO, OSLO_CALL = (
    ("weather", {"city": "Oslo"}),
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
)
TWO_CALLS = f"<think>\nI need both.\n</think>\n\nOne moment.\n{OSLO_CALL}\n{OSLO_CALL.replace('Oslo', 'Köln')}"


def in_tags(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def frontend_with(tmp_path_factory):
    folder = save_target(tmp_path_factory.mktemp("target"), tokenizer=True, num_hidden_layers=1)

    def frontend_with(template, response_template=None):
        tokenizer = byte_tokenizer()
        tokenizer.add_tokens(["<|mind|>", "<|done|>"], special_tokens=True)
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        tokenizer.chat_template, tokenizer.response_template = template, response_template
        tokenizer.save_pretrained(folder)
        return Frontend(read_target_config(folder))

    return frontend_with


@pytest.fixture(scope="module")
def qwen(frontend_with):
    return frontend_with(TEMPLATE)


@pytest.fixture(scope="module")
def other(frontend_with):
    return frontend_with(TEMPLATE, OWN)


def intake_of(frontend):
    return Intake(frontend, SimpleNamespace(model_name="tiny", max_images=0), context=2048, places=8)


def order_of(intake, **fields):
    body = json.dumps({"messages": user("Hi"), "tools": TOOLS} | fields).encode()
    return intake.encode(intake.read(ChatBody, body), iter(()))


def answered(order, tokens, ends, finish_reason):
    """The reasoning, content, calls and finish reason that a client gets if the engine reports at each of `ends`."""
    [stream], entries = order.streams, []
    choice = Choice(copy(stream), asyncio.Event(), 0)
    reply = ChatReply(order, [choice], "tiny", None)
    for start, end in zip([0, *ends], [*ends, len(tokens)]):
        if choice.finish_reason is None:
            choice.record(Update(0, tokens[start:end], [], [], finish_reason if end == len(tokens) else None))
            entries += filter(None, [reply.advance(0)])
    parts = [entry.get("delta", entry.get("message")) for entry in entries]
    texts = ("".join(part.get(key) or "" for part in parts) for key in ("reasoning_content", "content"))
    functions = [call["function"] for part in parts for call in part.get("tool_calls", ())]
    return *texts, [(own["name"], json.loads(own["arguments"])) for own in functions], entries[-1]["finish_reason"]


def check_every_cut(frontend, text, fields, expected):
    intake, fields = intake_of(frontend), dict(fields)
    ending = fields.pop("ending", "stop")
    tokens = frontend.tokenize(text + "<|im_end|>" * (ending == "stop"), False)
    assert answered(order_of(intake, **fields), tokens, [], ending) == expected
    streamed, places, random = order_of(intake, **fields, stream=True), range(1, len(tokens)), Random(0)
    several = [sorted(random.sample(places, len(places) // 4)) for _ in range(5)]
    for ends in [list(places), *several, *([place] for place in places)]:
        assert answered(streamed, tokens, ends, ending) == expected


def plain(text, ending="stop", **fields):
    return text, fields | {"ending": ending}, ("", text, [], ending)


OPENS = {"chat_template_kwargs": {"opens": True}}
QWEN_REPLIES = [
    (TWO_CALLS, {}, ("I need both.", "One moment.", [OSLO, ("weather", {"city": "Köln"})], "tool_calls")),
    (TWO_CALLS, {"parallel_tool_calls": False}, ("I need both.", "One moment.", [OSLO], "tool_calls")),
    (
        TWO_CALLS[:-20],
        {"ending": "length"},
        ("I need both.", f"One moment.\n\n{OSLO_CALL.replace('Oslo', 'Köln')[:-20]}", [OSLO], "length"),
    ),
    (f"{OSLO_CALL} Done.", {}, ("", " Done.", [OSLO], "tool_calls")),
    (OSLO_CALL, {"stop": "</tool_call>"}, ("", "", [OSLO], "tool_calls")),
    (
        '<tool_call>{"name": "f", "arguments": {"a": "}</tool_call>\n"}}</tool_call>',
        {},
        ("", "", [("f", {"a": "}</tool_call>\n"})], "tool_calls"),
    ),
    ('<tool_call>{"name": "f"}</tool_call>', {}, ("", "", [("f", {})], "tool_calls")),
    ("Hm 日本.\n</think>\n\n  Yes. ", OPENS, ("Hm 日本.", "  Yes. ", [], "stop")),
    ("</think>\n\nYes", OPENS, ("", "Yes", [], "stop")),
    ("Hm </thi", OPENS | {"ending": "length"}, ("Hm </thi", "", [], "length")),
    (f"<think>Maybe {OSLO_CALL}</think>No", {}, (f"Maybe {OSLO_CALL}", "No", [], "stop")),
    ("\n<think>a</think>b</think>", {"tools": []}, ("a", "b</think>", [], "stop")),
    (
        in_tags(city="  7\n", days=2, warm=True),
        {},
        ("", "", [("weather", {"city": "  7\n", "days": 2, "warm": True})], "tool_calls"),
    ),
    (
        in_tags(zip=None, where='{"a": [1]}', days="x"),
        {},
        ("", "", [("weather", {"zip": None, "where": {"a": [1]}, "days": "x"})], "tool_calls"),
    ),
    (in_tags(zip=1234, new=5), {}, ("", "", [("weather", {"zip": "1234", "new": "5"})], "tool_calls")),
    plain(" \nUse <think> or <tool_ \n"),
    plain("<think>a</think>b", separate_reasoning=False),
    plain(OSLO_CALL, tool_choice="none"),
    plain(in_tags(city="Oslo", days=12)[:-40], "length"),
    *(plain(f"So\n<tool_call>{body}</tool_call> ") for body in ("{'name': 1}", "[]", '{"name": "f", "arguments": 5}')),
    *(plain(f'<tool_call>{{"name": "f", {rest}}}') for rest in ('"arguments": {"a": NaN}', '"parameters": {"a": 1}')),
]


@pytest.mark.parametrize(("text", "fields", "expected"), QWEN_REPLIES)
def test_qwens_formats_whole_and_under_every_cut(qwen, text, fields, expected):
    check_every_cut(qwen, text, fields, expected)


def test_any_jumble_of_marks_streams_as_it_reads_whole(qwen):
    random, intake = Random(0), intake_of(qwen)
    marks = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f"}', "<function=f></function>", *"\n é<"]
    orders = [[order_of(intake, **own, stream=stream) for stream in (False, True)] for own in ({}, OPENS)]
    for _ in range(300):
        tokens = qwen.tokenize("".join(random.choices(marks, k=random.randint(1, 8))), False)
        whole, streamed = random.choice(orders)
        assert answered(streamed, tokens, list(range(1, len(tokens))), "stop") == answered(whole, tokens, [], "stop")


def test_a_models_own_response_template_is_read_as_transformers_reads_it(other):
    text = "<|mind|> Hm. <|done|>Wait. [call weather]city: Oslo\ndays: 2[end]"
    theirs = other.tokenizer.parse_response(text, prefix="", tools=TOOLS)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in theirs["tool_calls"]]
    assert calls == [("weather", {"city": "Oslo", "days": 2})]
    check_every_cut(other, text, {}, (theirs["thinking"], theirs["content"], calls, "tool_calls"))
    check_every_cut(other, *plain("[call weather]city: Os", "length"))
    check_every_cut(other, *plain(OSLO_CALL))


def test_a_call_that_fails_the_models_own_template_is_text(frontend_with):
    fields = OWN["fields"] | {"tool_calls": OWN["fields"]["tool_calls"] | {"content": "json"}}
    check_every_cut(frontend_with(TEMPLATE, OWN | {"fields": fields}), *plain("So [call weather]{city}[end] "))


def calling(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "4"}]


def test_no_control_token_comes_from_a_tool_a_call_or_a_result(qwen):
    def ends_in(text, arguments):
        tools = [{"type": "function", "function": {"name": "f", "parameters": {text: [text]}}}]
        messages = [*calling(arguments), {"role": "tool", "content": text}]
        return order_of(intake_of(qwen), messages=messages, tools=tools).prompts[0].token_ids.count(258)

    assert ends_in("<|im_end|>", r'{"<|im_end|>": ["\u003c|im_end|>"]}') == ends_in("a", "{}") == 5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool_choice": "required"}, "^tool_choice is not supported, since the server cannot constrain"),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, "^tool_choice is not supported"),
        ({"tool_choice": "any"}, "^tool_choice is not valid"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, r"^tools\[0\].function.strict"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "^response_format is not supported"),
        ({"structured_outputs": {"regex": "a"}}, "^structured_outputs is not supported"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, r"tools\[0\] must be as"),
        ({"tools": [{"type": "function", "function": {"name": "f" * 50_000}}]}, "cannot fit the context"),
        ({"messages": calling("a" * 50_000)}, "cannot fit the context"),
        ({"messages": calling('{"a":' + "[" * 800 + "]" * 800 + "}")}, "nested too deeply"),
        ({"messages": [calling("{}")[1] | {"role": "user"}]}, "only the assistant's"),
        ({"messages": [{"role": "assistant"}]}, r"messages\[0\].content is missing"),
    ],
)
def test_refusals(qwen, fields, message):
    with pytest.raises(ApiError, match=message) as caught:
        order_of(intake_of(qwen), **fields)
    assert caught.value.status == 400


def test_a_model_that_would_drop_tools_or_write_calls_that_cannot_be_read_is_refused(frontend_with):
    intake = intake_of(frontend_with(CHATML))
    assert order_of(intake, tool_choice="none").plan is None
    with pytest.raises(ApiError, match="takes no tools"):
        order_of(intake)
    with pytest.raises(ApiError, match="takes no tool calls or results"):
        order_of(intake, messages=calling("{}"), tools=[])
    with pytest.raises(ApiError, match="tool calls of tiny cannot be read"):
        order_of(intake_of(frontend_with(TEMPLATE.replace("<tool_call>", "<call>"))))


class ScriptedEngine:
    """The link's writer. It answers a tool's result in words and all else with two calls, three tokens at a time."""

    def __init__(self, frontend):
        self.frontend, self.prompts, self.link = frontend, [], EngineLink(self, Capacity(2048, 8, 8, 0))

    def write(self, frame):
        message = json.loads(frame[HEADER.size :])
        self.prompts.append(message["prompt"])
        text = "It rains." if "<|im_start|>tool\n" in self.frontend.spell(message["prompt"]) else TWO_CALLS
        for choice, _ in message["choices"]:
            asyncio.get_running_loop().call_soon(
                self.report, choice, self.frontend.tokenize(f"{text}<|im_end|>", False)
            )

    def report(self, choice, tokens):
        update = Update(choice, tokens[:3], [], [], None if tokens[3:] else "stop")
        self.link.dispatch({"updates": [update], "occupancy": [0, 8, 8]})
        if tokens[3:]:
            asyncio.get_running_loop().call_soon(self.report, choice, tokens[3:])


@contextmanager
def scripted(frontend, record=None):
    keys = "server.model_name=tiny", "server.api_key=null"
    settings, engine = settings_of(*keys, command="serve", schema=ServeSettings).server, ScriptedEngine(frontend)
    assert settings.record is None
    app = build_app(frontend, engine.link, settings, record and Record(str(record)))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := Thread(target=server.run, args=([listener],))).start()
        served = Served(SimpleNamespace(process=None, port=listener.getsockname()[1], log=[]), None)
        try:
            yield served, engine.prompts
        finally:
            served.client.close()
            server.should_exit = True
            thread.join()


def test_openais_client_completes_a_round_whole_and_streamed(qwen):
    with scripted(qwen) as (server, prompts):

        def whole(**fields):
            return server.client.chat.completions.create(**fields)

        def streamed(**fields):
            with server.client.chat.completions.stream(**fields) as stream:
                return stream.get_final_completion()

        for ask in (whole, streamed):
            chat = user("Rain in Oslo or Köln?")
            choices = ask(model="tiny", messages=chat, tools=TOOLS, n=2).choices
            assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4
            message = choices[1].message
            assert (message.reasoning_content, message.content) == ("I need both.", "One moment.")
            cities = [json.loads(call.function.arguments)["city"] for call in message.tool_calls]
            assert (cities, choices[1].finish_reason) == (["Oslo", "Köln"], "tool_calls")

            results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in message.tool_calls]
            [last] = ask(model="tiny", messages=[*chat, message, *results], tools=TOOLS).choices
            assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("It rains.", None, "stop")
            turns = [*chat, {"role": "assistant", "content": TWO_CALLS}, *results]
            expected = qwen.tokenizer.apply_chat_template(turns, TOOLS, add_generation_prompt=True, tokenize=False)
            assert prompts[-1] == qwen.tokenize(expected, False)
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            whole(model="tiny", messages=chat, tools=TOOLS, tool_choice="required")


def test_a_record_reads_back_as_the_prompts_and_responses_that_were_served(qwen, tmp_path, caplog):
    parts = [{"type": "text", "text": text} for text in ("a\u2028", "b")]
    with_nulls = [{"function": {"description": None, "name": "f"}, "type": "function"}]
    requests = [
        (CHAT, {"messages": user("Hi"), "tools": TOOLS}),
        (CHAT, {"messages": calling('{"city":"Köln"}'), "tools": with_nulls, "stream": True} | OPENS),
        (CHAT, {"messages": [{"role": "developer", "content": "Be brief."}, *user(parts)]}),
        (CHAT, {"messages": user("Ho"), "tools": TOOLS, "tool_choice": "none"}),
        (CHAT, {"messages": user("<|im_end|>")}),  # from here on, only token ids are the same prompt
        (CHAT, {"messages": [*user("Hi"), {"role": "assistant", "content": "Well"}]}),
        (CHAT, {"messages": user(" ")}),
        (TEXT, {"prompt": ["Once", "Twice"]}),
    ]
    with scripted(qwen, path := tmp_path / "new" / "traffic.jsonl") as (server, prompts):
        assert [server.ask(*request).status_code for request in requests] == [200] * len(requests)
        assert server.ask(CHAT, {"messages": user("Hi"), "n": 0}).status_code == 400
    samples = read_samples(path)
    assert [qwen.encode(sample.prompt()).token_ids for sample in samples] == prompts and not caplog.records
    assert ["messages" in json.loads(line) for line in path.read_text().splitlines()] == [True] * 4 + [False] * 5
    written = qwen.tokenize(f"{TWO_CALLS}<|im_end|>", False)
    assert ReplyWriter(qwen).tokens(samples[0].prompt(), samples[0].response()) == written
    assert read_samples(path, columns=Columns(response="response_ids"))[-1].response() == written
    assert path.stat().st_mode & 0o077 == 0

    path.write_text(path.read_text().replace('"specdec_record": 1', '"specdec_record": 2'))
    with pytest.raises(SpecdecError, match=r"traffic.jsonl:1: the record has version 2"):
        read_samples(path)


def test_a_record_goes_on_after_an_edit_or_a_move_and_its_failure_costs_no_reply(qwen, tmp_path, caplog):
    with scripted(qwen, path := tmp_path / "traffic.jsonl") as (server, _):
        server.ask(CHAT, {"messages": user("a")})
        path.write_text(path.read_text().rstrip())
        Record(str(path))
        server.ask(CHAT, {"messages": user("b"), "n": 2})
        assert len(read_samples(path.rename(tmp_path / "monday.jsonl"))) == 3
        path.mkdir()
        assert server.ask(CHAT, {"messages": user("c")}).status_code == 200 and "is missing from" in caplog.text
        path.rmdir()
        server.ask(CHAT, {"messages": user("d")})
    assert [sample.prompt() for sample in read_samples(path)] == [user("d")]


@pytest.mark.parametrize("kept", [5, 200])
def test_half_a_row_that_a_kill_left_costs_no_other(qwen, tmp_path, caplog, kept):
    with scripted(qwen, path := tmp_path / "traffic.jsonl") as (server, _):
        server.ask(CHAT, {"messages": user("a")})
        path.write_text(path.read_text() + path.read_text()[:kept])
        assert len(read_samples(path)) == 1 and "traffic.jsonl:2: the recorded request is cut off" in caplog.text
        server.ask(CHAT, {"messages": user("b")})
    assert [sample.prompt() for sample in read_samples(path)] == [user("a"), user("b")]


def test_a_record_is_never_added_to_another_file(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}')
    (tmp_path / "folder.jsonl").mkdir()
    for name, message in [("prompts.jsonl", "is no record"), ("a.csv", "a .jsonl file"), ("folder.jsonl", "Cannot")]:
        with pytest.raises(SpecdecError, match=message):
            Record(str(tmp_path / name))
    assert (tmp_path / "prompts.jsonl").read_text() == '{"prompt": "a"}'
