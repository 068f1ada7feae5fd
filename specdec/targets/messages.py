"""OpenAI-style chat messages, made ready for a chat template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from specdec.errors import SpecdecError, require
from specdec.storage.images import open_image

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


def is_list_of(value: object, kind: type) -> bool:
    """Strings and bytes are sequences too, but never meant as one."""
    if not isinstance(value, Sequence) or isinstance(value, str | bytes | bytearray | memoryview):
        return False
    return all(isinstance(item, kind) and not isinstance(item, bool) for item in value)


def image_source(part: Mapping[str, Any]) -> object:
    source = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def separate_images(chat: Sequence[Message], keep_parts: bool) -> tuple[list[dict[str, Any]], list[Image]]:
    """The messages with a placeholder for each image, and the images.

    Templates of image models want each content as a list of parts (`keep_parts`), those of text models as a string.
    """
    messages, images = [], []
    for given in chat:
        # Logs write null for what a message lacks, and templates ask whether the key is there.
        message = {key: value for key, value in given.items() if value is not None}
        require(isinstance(message.get("role"), str), "A chat message has no role: give 'role' and 'content'.")
        content: Any = message.get("content", "" if any(key in given for key in BESIDE_CONTENT) else None)
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        require(
            is_list_of(content, Mapping), "A chat message's content must be a string or a list of text and image parts."
        )
        parts = []
        for part in content:
            if part.get("type") == "text" and isinstance(part.get("text"), str):
                parts.append({"type": "text", "text": part["text"]})
            elif part.get("type") in IMAGE_PARTS:
                images.append(open_image(image_source(part)))
                parts.append({"type": "image"})
            else:
                raise SpecdecError(f"A message part of type {part.get('type')!r} is not usable: give text or an image.")
        if calls := message.pop("tool_calls", None):
            require(is_list_of(calls, Mapping), "A message's tool_calls must be a list of objects.")
            message["tool_calls"] = [with_parsed_arguments(call) for call in calls]
        messages.append({**message, "content": parts if keep_parts else "\n".join(p.get("text", "") for p in parts)})
    return messages, images


def with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's API writes a call's arguments as a string of JSON, and templates want the object."""
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": with_parsed_arguments(call["function"])}
    if not isinstance(text := call.get("arguments"), str):
        return call
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    require(isinstance(arguments, dict), f"A tool call's arguments are {text!r:.80}: give a JSON object.")
    return {**call, "arguments": arguments}
