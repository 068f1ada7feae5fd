"""Splits what a model writes into reasoning, content and tool calls, alike however the text arrives.

transformers' parser finds the reasoning and the content as they come. From the first tool call on, the text is held
until the output has ended: only then is it known whether that is a call, or text that looks like the start of one.
"""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from transformers.utils.chat_parsing import ResponseParser

from specdec.data.samples import REASONING_FIELDS
from specdec.errors import first_line
from specdec.server import qwen_calls
from specdec.server.qwen_calls import Call, Tools
from specdec.targets.frontend import EncodedPrompt, Frontend
from specdec.targets.replies import END_THINK, THINK

log = logging.getLogger(__name__)

Json = dict[str, Any]

CALLS = "tool_calls"
DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
PREFIX_TOKENS = 64  # of a prompt's end, which holds the start of the assistant's turn


@dataclass
class Written:
    """An assistant's message, or a piece of one."""

    content: str
    reasoning: str = ""
    calls: Sequence[Json] = ()  # in OpenAI's format

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def message(self) -> Json:
        content = None if self.calls and not self.content else self.content
        others = {"reasoning_content": self.reasoning, "tool_calls": list(self.calls)}
        return {"role": "assistant", "content": content} | {key: value for key, value in others.items() if value}

    def delta(self) -> Json:
        calls = [{"index": index} | call for index, call in enumerate(self.calls)]
        fields = {"reasoning_content": self.reasoning, "content": self.content, "tool_calls": calls}
        return {key: value for key, value in fields.items() if value}


class ResponseFormat:
    """How a model marks the parts of a reply: by its tokenizer's `response_template`, or else as Qwen does."""

    def __init__(self, frontend: Frontend, chat_template: str) -> None:
        self.frontend, self.own = frontend, own_template(frontend)
        self.template = self.own or qwen_template(chat_template)
        self.has_calls = not self.template["fields"].get(CALLS, {}).keys().isdisjoint({"open", "open_pattern"})

    def plan(self, prompt: EncodedPrompt, tools: Tools, parallel: bool, reasoning: bool) -> "Plan | None":
        """None if all of the reply is content."""
        unwanted = {*(() if tools else [CALLS]), *(() if reasoning else REASONING_FIELDS)}
        fields = {name: as_text(name, own) for name, own in self.template["fields"].items() if name not in unwanted}
        if not (tools or reasoning) or not any(field.keys() & DELIMITERS for field in fields.values()):
            return None
        marks = json.dumps([self.template["fields"][name] for name in fields], ensure_ascii=False).replace("\\", "")
        named = {token for token, name in self.frontend.hidden_names.items() if name in marks}
        prefix = self.frontend.spell(prompt.token_ids[-PREFIX_TOKENS:])
        printed = frozenset(named - self.frontend.eos_token_ids)
        return Plan(self.template | {"fields": fields}, prefix, printed, self.own, tools, parallel)


@dataclass
class Plan:
    """How the replies to one request are read."""

    template: Json  # whose fields are all text
    prefix: str  # a prompt may itself open the reasoning
    printed: frozenset[int]  # special tokens that the parser must see
    own: Json | None  # the model's template, for its calls
    tools: Tools
    parallel: bool  # whether a reply may have several calls


class MessageParser:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.parser = plan, ResponseParser(plan.template, prefix=plan.prefix)
        self.content = self.reasoning = self.held = ""
        self.fed = 0  # characters
        self.has_reasoned = False
        self.final: Written | None = None

    def read(self, text: str, finished: bool, cut: bool) -> Written:
        """`text` is all that has been written. Each result starts with the one before.

        `cut` is whether a limit or a stop string ended the text, and not the model.
        """
        if self.final is not None:
            return self.final
        self.take(self.parser.feed(text[self.fed :]))
        self.fed = len(text)
        if not finished:  # white space is dropped if a call follows it
            return Written(self.content.rstrip(), self.reasoning.strip())
        self.take(self.parser.finalize()[1])
        calls = [
            {"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            for call in self.read_held(cut)[: None if self.plan.parallel else 1]
        ]
        self.final = Written(self.content.rstrip() if calls else self.content, self.reasoning.strip(), calls)
        return self.final

    def take(self, events: Iterable[Json]) -> None:
        for event in events:
            if event["field"] == CALLS:
                self.held += "".join(event.get("value", ()))
            elif event["field"] in REASONING_FIELDS:
                self.reasoning, self.has_reasoned = self.reasoning + event.get("text", ""), True
            elif self.has_reasoned and not self.content:  # the blank line after the reasoning belongs to neither
                self.content = event.get("text", "").lstrip("\n")
            else:
                self.content += event.get("text", "")

    def read_held(self, cut: bool) -> list[Call]:
        """What is no call goes to the content."""
        own, tools = self.plan.own, self.plan.tools
        if own is None:
            calls, rest = qwen_calls.read_calls(self.held, tools)
            self.content += rest
            return calls
        if self.held and not cut:  # the model's template would take half a call for a whole one
            try:
                parser = ResponseParser(own, prefix="", tools=[dict(tool) for tool in tools])
                events = parser.feed(self.held) + parser.finalize()[1]
                values = [event["value"] for event in events if event["field"] == CALLS and "value" in event]
                found = [call for value in values for call in (value if isinstance(value, list) else [value])]
                calls = [Call.of(call.get("function", call) if isinstance(call, dict) else call) for call in found]
            except (ValueError, KeyError, RecursionError):
                pass
            else:
                self.take(event for event in events if event["field"] != CALLS)
                return calls
        self.content += self.held
        return []


def own_template(frontend: Frontend) -> Json | None:
    if template := frontend.tokenizer.response_template:
        try:
            ResponseParser(template, prefix="")
        except ValueError as error:
            log.warning("The tokenizer's response_template is not used: %s", first_line(error))
            return None
    return template or None


def qwen_template(chat_template: str) -> Json:
    """With the parts that the chat template knows. GLM's has the same tags around another format, and no JSON."""
    fields: Json = {"content": {}}
    if THINK in chat_template or END_THINK in chat_template:
        fields["thinking"] = {"open_pattern": rf"\A\s*{THINK}", "close": END_THINK}
    if qwen_calls.OPENING in chat_template and re.search(r'<function=|"arguments\\*"', chat_template):
        fields[CALLS] = {"open": qwen_calls.OPENING}
    # Of the prompt, only a block that it leaves open belongs to the reply.
    return {"start_anchor_pattern": rf"\A.*?(?={THINK}\s*\Z|\Z)", "fields": fields}


def as_text(name: str, field: Json) -> Json:
    """A field that no text can fail. That of the calls never closes, and its value is its opening and all after."""
    if name != CALLS:
        return {key: field[key] for key in DELIMITERS if key in field} | {"transform": "{content}"}
    literals = [field["open"]] if isinstance(field.get("open"), str) else field.get("open", ())
    opening = field.get("open_pattern") or "|".join(map(re.escape, literals))
    return {
        "open_pattern": f"(?P<opening>{opening})",
        "content_args": {"strip": False},
        "transform": ["{opening}", "{content}"],
    }
