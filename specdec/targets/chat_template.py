"""A target's chat template, which transformers renders."""

import inspect
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specdec.errors import SpecdecError, first_line, require
from specdec.targets.messages import Chat, Message, Parts, with_arguments

log = logging.getLogger(__name__)

# The arguments of apply_chat_template that concern the template, and not how its text is tokenized or returned.
FOR_THE_TEMPLATE = {"tools", "documents", "chat_template"}
ROLES = ("system", "user", "assistant", "tool")
QUESTION: Message = {"role": "user", "content": "?"}


@dataclass(frozen=True)
class Expectations:
    """OpenAI's format can say one thing in several ways, and a template may fail on, drop or misprint all but one."""

    roles_with_parts: frozenset[str]  # whose content may be a list
    no_content: str | None  # beside tool calls
    arguments_as_text: bool
    arguments_only_as_object: bool  # it would fail on a string, quote it or drop it

    def arguments(self, given: object) -> object:
        """A call's arguments as the template takes them. They are a string only if that holds no JSON object."""
        if not isinstance(given, str):
            return json.dumps(given, ensure_ascii=False) if self.arguments_as_text else given
        require(not self.arguments_only_as_object, f"A tool call's arguments are {given!r:.80}: give a JSON object.")
        return given


class ChatTemplate:
    def __init__(self, tokenizer: Any, only_parts: bool) -> None:
        """Templates of image models may read each content only as a list of parts (`only_parts`)."""
        self.tokenizer, self.only_parts = tokenizer, only_parts
        stored = tokenizer.chat_template
        self.sources: dict[str, str] = stored if isinstance(stored, dict) else {"default": stored}
        self.expectations = {source: probe(tokenizer, source) for source in self.sources.values()}
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self.reserved = {"self", "messages", "conversations", *arguments} - FOR_THE_TEMPLATE
        self.unread: set[str] = set()  # variables that a warning has named

    def render(self, messages: Sequence[Message], chat: Chat, add_generation_prompt: bool = True) -> str:
        """`messages` come from `normalized`, and go with the tools and variables of `chat`."""
        variables = {**chat.variables} | ({} if chat.tools is None else {"tools": list(chat.tools)})
        self.check(variables)
        try:
            source = self.tokenizer.get_chat_template(variables.pop("chat_template", None), variables.get("tools"))
            shaped = [self.shaped(message, self.expectations[source]) for message in messages]
            return self.tokenizer.apply_chat_template(
                shaped, chat_template=source, add_generation_prompt=add_generation_prompt, tokenize=False, **variables
            )
        except SpecdecError:
            raise
        except Exception as error:  # a template is a program, which may fail in any way on what it does not expect
            raise SpecdecError(f"The target's chat template refuses these messages: {first_line(error)}") from error

    def takes_parts(self, role: str) -> bool:
        """Whether a template may join a message's texts itself, with nothing between them."""
        return self.only_parts or any(role in expected.roles_with_parts for expected in self.expectations.values())

    def check(self, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            require(name not in self.reserved, f"{name} is no variable of a chat template: leave it out.")
            if name == "chat_template":
                known = isinstance(value, str) and value in self.sources
                require(known, f"chat_template is {value!r:.80}: name one of {', '.join(self.sources)}.")
            elif name not in self.unread and not any(name in source for source in self.sources.values()):
                self.unread.add(name)
                log.warning("The target's chat template does not read `%s`, so the prompt is as without it.", name)

    def shaped(self, message: Message, expected: Expectations) -> Message:
        content, calls = message["content"], message.get("tool_calls")
        if content is None:
            content = expected.no_content if calls and not self.only_parts else ""
        if self.only_parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        elif isinstance(content, Parts) and not self.only_parts and message["role"] not in expected.roles_with_parts:
            content = content.text
        if not calls:
            return {**message, "content": content}
        return {**message, "content": content, "tool_calls": [with_arguments(c, expected.arguments) for c in calls]}


def probe(tokenizer: Any, source: str) -> Expectations:
    """Finds what a template expects by rendering a few made-up chats."""

    def rendered(*messages: Message) -> str:
        try:
            return tokenizer.apply_chat_template(list(messages), chat_template=source, tokenize=False)
        except Exception:  # as in `render`
            return ""

    def reads_parts(role: str) -> bool:
        words = ("FIRSTPART", "LASTPART")
        message: Message = {"role": role, "content": [{"type": "text", "text": word} for word in words]}
        chats = {"system": [message, QUESTION], "user": [message]}
        text = rendered(*chats.get(role, [QUESTION, message]))
        return all(word in text and f"'{word}'" not in text and f'"{word}"' not in text for word in words)

    def rendered_call(content: str | None, arguments: object) -> str:
        call = {"id": "123456789", "type": "function", "function": {"name": "CALLED", "arguments": arguments}}
        return rendered(QUESTION, {"role": "assistant", "content": content, "tool_calls": [call]})

    def reads_call(content: str | None, as_text: bool) -> bool:
        text = rendered_call(content, '{"a": "b"}' if as_text else {"a": "b"})
        return "CALLED" in text and (content is not None or ("None" not in text and "null" not in text))

    ways = [(None, False), ("", False), (None, True), ("", True)]
    no_content, as_text = next((way for way in ways if reads_call(*way)), ("", False))
    broken = '{"a": "'
    only_as_object = reads_call(no_content, as_text) and broken not in rendered_call(no_content, broken)
    return Expectations(frozenset(filter(reads_parts, ROLES)), no_content, as_text, only_as_object)
