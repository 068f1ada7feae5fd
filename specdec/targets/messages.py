"""OpenAI-style chat messages, made ready for a chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from specdec.errors import require

Message = Mapping[str, Any]

IMAGE_PARTS = ("image", "image_url")
BESIDE_CONTENT = ("tool_calls", "reasoning_content")  # a message with one of these may have no content


@dataclass(frozen=True)
class Chat:
    """A prompt of messages, with what else the target's chat template reads."""

    messages: Sequence[Message]
    tools: Sequence[Any] | None = None  # JSON schemas, or functions with type hints and a docstring
    variables: Mapping[str, Any] = field(default_factory=dict)  # such as enable_thinking

    def __post_init__(self) -> None:
        require(is_list_of(self.messages, Mapping) and self.messages, "A chat needs a list of one or more messages.")
        require(
            self.tools is None
            or (is_list_of(self.tools, object) and all(isinstance(t, dict) or callable(t) for t in self.tools)),
            "A chat's tools must be a list of JSON schemas.",
        )
        require(
            isinstance(self.variables, Mapping) and all(isinstance(name, str) for name in self.variables),
            "A chat's template variables must be a mapping from names to values.",
        )


class Parts(list[dict[str, str]]):
    """A content that was given as a list of texts and images."""

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self if "text" in part)


def is_list_of(value: object, kind: type) -> bool:
    """Strings and bytes are sequences too, but never meant as one."""
    if not isinstance(value, Sequence) or isinstance(value, str | bytes | bytearray | memoryview):
        return False
    return all(issubclass(own, kind) and own is not bool for own in set(map(type, value)))


def image_source(part: Mapping[str, Any]) -> object:
    source = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def normalized(chat: Sequence[Message]) -> tuple[list[dict[str, Any]], list[object]]:
    """The messages as templates expect them, with a placeholder for each image, and the images' sources."""
    messages, images = [], []
    for given in chat:
        # Logs write null for what a message lacks, and templates ask whether the key is there.
        message = {key: value for key, value in given.items() if value is not None}
        require(isinstance(message.get("role"), str), "A chat message has no role: give 'role' and 'content'.")
        content = message.setdefault("content", None)
        if is_list_of(content, Mapping) and all("type" in part for part in content):
            message["content"] = Parts(map(placeholder, content))
            images += [image_source(part) for part in content if part["type"] in IMAGE_PARTS]
        else:
            # A tool's result may be any JSON, which templates write out.
            may_differ = any(key in given for key in BESIDE_CONTENT) if content is None else message["role"] == "tool"
            require(
                isinstance(content, str) or may_differ,
                "A chat message's content must be a string or a list of text and image parts.",
            )
        if calls := message.pop("tool_calls", None):
            require(is_list_of(calls, Mapping), "A message's tool_calls must be a list of objects.")
            message["tool_calls"] = [with_parsed_arguments(call) for call in calls]
        messages.append(message)
    return messages, images


def placeholder(part: Mapping[str, Any]) -> dict[str, str]:
    if part["type"] in IMAGE_PARTS:
        return {"type": "image"}
    is_text = part["type"] == "text" and isinstance(part.get("text"), str)
    require(is_text, f"A message part of type {part['type']!r} is not usable: give text or an image.")
    return {"type": "text", "text": part["text"]}


def with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    return with_arguments(call, parsed)


def with_arguments(call: Mapping[str, Any], change: Callable[[Any], object]) -> Mapping[str, Any]:
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": with_arguments(call["function"], change)}
    return {**call, "arguments": change(call["arguments"])} if "arguments" in call else call


def parsed(arguments: object) -> object:
    """OpenAI's API writes a call's arguments as a string of JSON, and most templates want the object.

    A string that holds none stays as it is: models do write broken JSON, and the chat goes on after it.
    """
    if not isinstance(arguments, str):
        return arguments
    try:
        value = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) else arguments
