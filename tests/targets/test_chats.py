"""Chats against transformers' apply_chat_template, and given replies against what the target would write."""

import json
from random import Random

import pytest
from tiny_text import END, KINDS, LIKE_QWEN3, LIKE_QWEN3_5, frontend_of, save_text_files

from specdec import SpecdecError
from specdec.data.reading import read_samples
from specdec.targets.messages import Chat
from specdec.targets.replies import ReplyWriter
from specdec.training.given import GivenResponses

QUESTION = {"role": "user", "content": "Paris?"}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
ARGUMENTS = {"city": "Köln", "days": 2}
OFF = {"enable_thinking": False}
TURNS = "{% for message in messages %}{{ message.role }}:BODY<|im_end|>{% endfor %}"
OPENING = "{{ 'assistant:' if add_generation_prompt }}"


@pytest.fixture(scope="module", params=KINDS[:2])
def folder(request, tmp_path_factory):
    return save_text_files(tmp_path_factory.mktemp("text"), request.param)


def calls(arguments):
    return [{"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def rendered(frontend, messages, **arguments):
    return frontend.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **arguments)["input_ids"]


def random_chat(random, reads_parts):
    """As OpenAI logs it, and as transformers wants it."""
    logged, clean = [], []
    for role in ["user", *random.choices(["user", "assistant", "tool"], k=random.randrange(5))]:
        texts = random.choices(["a b", " café", "😀\n", "{{ x }}"], k=random.randint(1, 2))
        own = {"role": role, "content": parts(*texts) if len(texts) > 1 else texts[0]}
        same = own | ({} if reads_parts else {"content": "\n".join(texts)})
        if role == "assistant" and random.random() < 0.5:
            own["reasoning_content"] = same["reasoning_content"] = "why"
        if role == "assistant" and random.random() < 0.5:
            own |= {"content": None, "tool_calls": calls(json.dumps(ARGUMENTS))}
            same |= {"content": "", "tool_calls": calls(ARGUMENTS)}
        logged.append({"tool_calls": None, "name": None} | own)
        clean.append(same)
    return logged, clean


@pytest.mark.parametrize("template", [LIKE_QWEN3, LIKE_QWEN3_5], ids=["qwen3", "qwen3.5"])
def test_any_chat_is_rendered_as_transformers_does(folder, template):
    frontend, random = frontend_of(folder, template), Random(0)
    for _ in range(60):
        logged, clean = random_chat(random, reads_parts=template == LIKE_QWEN3_5)
        tools, variables = random.choice([None, [TOOL]]), random.choice([{}, OFF, {"enable_thinking": True}])
        expected = rendered(frontend, clean, tools=tools, **variables)
        assert frontend.encode(Chat(logged, tools, variables)).token_ids == expected
        assert frontend.encode_chat(clean, tools=tools, **variables).token_ids == expected


def test_a_template_gets_a_call_in_the_one_form_that_it_reads(folder):
    """As DeepSeek-V3's, which shows a call only beside a content of None, and adds its arguments to a string."""
    body = "{{ 'call ' + message.tool_calls[0].function.name + message.tool_calls[0].function.arguments"
    frontend = frontend_of(folder, TURNS.replace("BODY", body + " if message.content is none else message.content }}"))
    chat = [QUESTION, {"role": "assistant", "content": None, "tool_calls": calls('{"city": "Köln"}')}]
    other = [QUESTION, {"role": "assistant", "tool_calls": calls({"city": "Köln"})}]
    assert frontend.encode(chat).token_ids == frontend.encode(other).token_ids == rendered(frontend, chat)


@pytest.mark.parametrize("arguments", ['{"city": "Kö', "[1]"])
def test_broken_arguments_reach_a_template_that_writes_them_as_they_are(folder, arguments):
    chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls(arguments)}, QUESTION]
    verbatim = LIKE_QWEN3.replace("arguments | tojson", "arguments")
    for template in (verbatim, FORGETFUL):  # the second writes no calls at all
        frontend = frontend_of(folder, template)
        assert frontend.encode(chat).token_ids == rendered(frontend, chat)
    with pytest.raises(SpecdecError, match="give a JSON object"):
        frontend_of(folder, LIKE_QWEN3_5).encode(chat)


def test_tools_choose_the_named_template_and_may_be_functions(tmp_path):
    def weather(city: str):
        """Says what it is like.

        Args:
            city: Where.
        """

    body = "{{ message.content | tojson }}"
    named = {"default": LIKE_QWEN3, "tool_use": "{{ tools | tojson }}" + TURNS.replace("BODY", body)}
    frontend = frontend_of(save_text_files(tmp_path, "byte-level"), named | {"rag": "{{ documents[0].text }}"})
    chat = [QUESTION, {"role": "tool", "content": {"degrees": 22}}]
    assert frontend.encode(Chat(chat, [weather])).token_ids == rendered(frontend, chat, tools=[weather])
    assert frontend.encode([QUESTION]).token_ids == rendered(frontend, [QUESTION])
    variables = {"chat_template": "rag", "documents": [{"text": "a b"}]}
    assert frontend.decode(frontend.encode(Chat([QUESTION], None, variables)).token_ids) == "a b"


def test_what_a_template_does_not_read_is_named_once(folder, caplog):
    frontend = frontend_of(folder, TURNS.replace("BODY", "{{ message.content }}"))
    for _ in range(2):
        frontend.encode(Chat([QUESTION], [TOOL], {"enable_thinkng": False}))
    assert [record.args for record in caplog.records] == [("enable_thinkng",), ("tools",)]


def test_faulty_prompts_are_refused(folder):
    frontend = frontend_of(folder, LIKE_QWEN3)
    for make, words in [
        *((lambda prompt=prompt: prompt, "A prompt must be") for prompt in (b"hi", bytearray(2), [True], QUESTION, 3)),
        (lambda: Chat(QUESTION), "list of one or more messages"),
        (lambda: Chat([QUESTION], TOOL), "list of JSON schemas"),
        (lambda: Chat([QUESTION], None, {"tokenize": True}), "tokenize is no variable"),
        (lambda: Chat([QUESTION], None, {"chat_template": "{{ 1 }}"}), "name one of default"),
        (lambda: [{"role": "assistant", "tool_calls": calls('{"city')}], "give a JSON object"),
        (lambda: [{"role": "user"}], "content must be"),
    ]:
        with pytest.raises(SpecdecError, match=words):
            frontend.encode(make())


REASONED = {"role": "assistant", "content": "a b", "reasoning_content": "the user"}
CALLING = REASONED | {"content": None, "tool_calls": calls('{"city": "Paris"}')}
# As DeepSeek-R1's, which shows no reasoning in a finished turn.
FORGETFUL = TURNS.replace("BODY", "{{ message.content.split('</think>')[-1] }}")
# As Qwen3.8's, which looks for no reasoning in the content, and as gpt-oss's, which calls it `thinking`.
FIELD_ONLY = TURNS.replace(
    "BODY", "{% if message.role == 'assistant' %}<think>{{ message.FIELD }}</think>{% endif %}{{ message.content }}"
)


@pytest.mark.parametrize(
    ("template", "variables", "cases"),
    [
        (
            LIKE_QWEN3,
            {},
            [
                (REASONED, "<think>\nthe user\n</think>\n\na b"),
                ("<think>\nthe user\n</think>\n\na b", "<think>\nthe user\n</think>\n\na b"),
                (f"a b{END}", "<think>\n\n</think>\n\na b"),
                (CALLING, '<think>\nthe user\n</think>\n\n<tool_call>weather {"city": "Paris"}</tool_call>'),
            ],
        ),
        (LIKE_QWEN3, OFF, [(REASONED, "a b"), ("a b", "a b"), ("<think>the user</think>\n\na b", "a b")]),
        (
            LIKE_QWEN3_5,
            {},
            [
                (REASONED, "the user\n</think>\n\na b"),
                ("a b", "\n</think>\n\na b"),
                (CALLING, "the user\n</think>\n\n<tool_call>weather city=Paris;</tool_call>"),
            ],
        ),
        (LIKE_QWEN3_5, OFF, [(REASONED, "a b"), (CALLING, "<tool_call>weather city=Paris;</tool_call>")]),
        (FORGETFUL + OPENING.replace(":'", ":<think>\n'"), {}, [(REASONED, "the user\n</think>\n\na b")]),
        (FORGETFUL + OPENING, {}, [("<think>c</think>a b", "<think>c</think>a b"), (REASONED, "a b")]),
        (TURNS.replace("BODY", "{{ message.content | upper }}") + OPENING, {}, [("a b", "a b")]),
        *(
            (
                FIELD_ONLY.replace("FIELD", field) + OPENING.replace(":'", ":<think>'"),
                {},
                [(REASONED, "the user</think>a b"), ("<think>the user</think>\n\na b", "the user</think>a b")],
            )
            for field in ("reasoning_content", "thinking")
        ),
    ],
    ids=["qwen3", "qwen3 off", "qwen3.5", "qwen3.5 off", "opened", "unopened", "altered", "field only", "thinking"],
)
def test_a_given_reply_is_what_the_target_would_write_after_its_prompt(folder, template, variables, cases):
    frontend = frontend_of(folder, template)
    writer, chat = ReplyWriter(frontend), Chat([QUESTION, REASONED, QUESTION], None, variables)
    prompt = frontend.encode(chat).token_ids
    for reply, expected in cases:
        assert frontend.spell(prompt + writer.tokens(chat, reply)) == frontend.spell(prompt) + expected + END
    dropped = sum(isinstance(reply, dict) and "the user" not in expected for reply, expected in cases)
    assert writer.without_reasoning == dropped


def test_rows_with_reasoning_and_tools_are_supervised_whole(folder, tmp_path):
    rows = [
        {"messages": [QUESTION, CALLING], "tools": [TOOL]},
        {"messages": [QUESTION, REASONED], "chat_template_kwargs": OFF},
    ]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    frontend = frontend_of(folder, LIKE_QWEN3_5)
    responses = GivenResponses(read_samples(path, ""), frontend, 1000).values()
    expected = [f"the user\n</think>\n\n<tool_call>weather city=Paris;</tool_call>{END}", f"a b{END}"]
    assert [frontend.spell(response.token_ids) for response in responses] == expected


def test_tool_calls_that_the_template_leaves_out_are_refused(folder):
    with pytest.raises(SpecdecError, match="does not write this response's tool calls"):
        ReplyWriter(frontend_of(folder, FORGETFUL + OPENING)).tokens([QUESTION], CALLING)
