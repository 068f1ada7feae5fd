"""Turns chats and tools in the layouts of OpenAI and ShareGPT into those that chat templates read."""

import json
from collections.abc import Callable
from typing import Any, TypeGuard

from specdec.data.samples import REASONING_FIELDS, Message
from specdec.data.values import field_name, from_json, is_blank, show, text_of
from specdec.errors import SpecdecError
from specdec.targets.messages import IMAGE_PARTS, image_source

CALLERS = ("function_call", "tool_call")  # whose turn is the assistant's calls, as JSON
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(CALLERS, "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
NULL_IS_A_VALUE = ("default", "const")  # in a JSON schema


class JoinedTexts(str):
    """A content of several text parts, on a line each: most chat templates take only strings."""

    parts: list[dict[str, Any]]


def is_chat(value: object) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and all(isinstance(turn, dict) for turn in value)


def read_chat(turns: list[dict[str, Any]]) -> tuple[list[Message], Message | None]:
    """The messages to answer, and the assistant's reply to them if there is one, with its tool calls unchecked."""
    messages: list[Message] = []
    for turn in turns:
        fields = {field_name(key): value for key, value in turn.items() if value is not None}
        speaker = field_name(str(fields.get("role", fields.get("from"))))
        if speaker not in ROLES:
            raise SpecdecError(f"the message {show(turn)} has no known role; use system, user, assistant or tool")
        if speaker not in CALLERS:
            messages.append(_message(ROLES[speaker], fields))
            continue
        if not messages or messages[-1]["role"] != "assistant":  # otherwise the calls go on with that turn
            messages.append({"role": "assistant", "content": ""})
        calls = _as_functions(fields.get("value", fields.get("content")), f"a {speaker} turn")
        messages[-1]["tool_calls"] = _objects(messages[-1].get("tool_calls"), "'tool_calls'") + calls
    reply = None
    while messages and messages[-1]["role"] == "assistant":
        reply = messages.pop()
    return [with_checked_calls(message) for message in messages], reply


def with_checked_calls(message: Message) -> Message:
    """Their arguments stay as they were written, since stored ids and groups are hashes of that."""
    if not message.get("tool_calls"):
        return message
    calls = _objects(message["tool_calls"], "'tool_calls'")
    for function in (call.get("function", call) for call in calls):
        if not isinstance(function, dict) or not function.get("name"):
            raise SpecdecError(f"one of the tool calls, {show(function)}, names no function; give it a 'name'")
    return message | {"tool_calls": calls}


def in_parts(turns: list[Any], takes_parts: Callable[[str], bool]) -> list[Any]:
    """For a template that joins a message's texts in its own way."""

    def is_joined(turn: object) -> bool:
        return isinstance(turn, dict) and isinstance(turn["content"], JoinedTexts) and takes_parts(turn["role"])

    return [turn | {"content": turn["content"].parts} if is_joined(turn) else turn for turn in turns]


def read_tools(value: object, name: str, messages: list[Message], is_sharegpt: bool) -> list[dict[str, Any]]:
    """OpenAI's older `functions`, and ShareGPT's tools, lack the wrapping that templates expect."""
    if is_sharegpt and messages[0]["role"] == "system" and "<tools>" in messages[0]["content"]:
        return []  # Hermes lists them in both places
    tools = (_as_functions if is_sharegpt or name == "functions" else _objects)(value, f"'{name}'")
    return without_nulls(tools)


def without_nulls(schema: Any) -> Any:
    """A data set that is saved as JSON gives each tool the keys of all the others, as nulls."""
    if isinstance(schema, list):
        return [without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: item for key, item in schema.items() if item is not None or key in NULL_IS_A_VALUE}
    return {key: item if key in NULL_IS_A_VALUE else without_nulls(item) for key, item in kept.items()}


def _message(role: str, fields: dict[str, Any]) -> Message:
    rest: Message = {key: fields[key] for key in ("name", "tool_calls", "tool_call_id") if key in fields}
    if fields.get("function_call") and not rest.get("tool_calls"):
        rest["tool_calls"] = _as_functions(fields["function_call"], "'function_call'")
    for key in REASONING_FIELDS:
        if isinstance(reasoning := fields.get(key), str) and reasoning.strip():
            rest |= {"reasoning_content": reasoning, key: reasoning}  # most templates read the first, some their own
            break
    content = fields.get("content", fields.get("value", "" if rest.keys() - {"name", "tool_call_id"} else None))
    if role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)  # what the function returned
    return {"role": role, "content": _content(content), **rest}


def _content(content: Any) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    if not _are_parts(content):
        raise SpecdecError(f"a message's content is {show(content)}; give a string or a list of typed parts")
    parts = [_part(part) for part in content]
    if any(part["type"] != "text" for part in parts):
        return parts
    joined = JoinedTexts("\n".join(part["text"] for part in parts))
    joined.parts = parts
    return joined if len(parts) > 1 else str(joined)


def _are_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "text", "text": text_of(part, "text")}
    if part["type"] in IMAGE_PARTS:
        return {"type": "image", "image": image_source(part)}
    raise SpecdecError(f"a message has a part of type {show(part['type'])}; give text or an image")


def _as_functions(value: object, what: str) -> list[dict[str, Any]]:
    return [item if "function" in item else {"type": "function", "function": item} for item in _objects(value, what)]


def _objects(value: object, what: str) -> list[dict[str, Any]]:
    """One object or a list of them, each perhaps as a string of JSON."""
    if is_blank(parsed := from_json(value)):
        return []
    items = [from_json(item) for item in parsed] if isinstance(parsed, list) else [parsed]
    if not all(isinstance(item, dict) for item in items):
        raise SpecdecError(f"{what} is {show(value)}; make it a JSON list of objects")
    return items
