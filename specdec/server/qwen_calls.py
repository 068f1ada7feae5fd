"""Tool calls as the Qwen families write them, and those that took their formats over, such as Hermes and Granite 4.

    <tool_call>{"name": "weather", "arguments": {"days": 2}}</tool_call>                              up to Qwen3
    <tool_call><function=weather><parameter=days>2</parameter></function></tool_call>      Qwen3-Coder and Qwen3.5

transformers' parsers would take half a call for a whole one, and strip the indentation from an argument.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from specdec.targets.messages import parsed

OPENING = "<tool_call>"
CLOSING = re.compile(r"\s*(</tool_call>|\Z)")  # a client may have made it a stop string
SPACE = re.compile(r"\s*")
FUNCTION, END_OF_FUNCTION = re.compile(r"<function=([^>\n]+)>"), re.compile(r"\s*</function>")
PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's templates print these values
DECODER = json.JSONDecoder(strict=False)  # models put real line breaks in strings

Tools = Sequence[Mapping[str, Any]]


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object

    @classmethod
    def of(cls, function: object) -> Self:
        """Raises a ValueError for what is no name with arguments."""
        if not isinstance(function, dict) or not function.keys() <= {"name", "arguments", "id", "type"}:
            raise ValueError
        name, arguments = function.get("name"), parsed(function.get("arguments") or {})
        if not (isinstance(name, str) and name and isinstance(arguments, dict)):
            raise ValueError
        return cls(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def read_calls(text: str, tools: Tools) -> tuple[list[Call], str]:
    """The calls, and the text around them. From a call that is broken or cut off, all is text."""
    calls, around, end = [], "", 0
    while (start := text.find(OPENING, end)) >= 0:
        try:
            call, after = read_call(text, start + len(OPENING), tools)
        except (ValueError, RecursionError):
            break
        calls.append(call)
        around, end = around + text[end:start], after
    return calls, around + text[end:]


def read_call(text: str, start: int, tools: Tools) -> tuple[Call, int]:
    start = expect(SPACE, text, start).end()
    if opened := FUNCTION.match(text, start):
        name, arguments, end = opened[1], {}, opened.end()
        while parameter := PARAMETER.match(text, end):
            key, value = parameter.groups()
            arguments[key], end = typed(value, schema_of(tools, name, key)), parameter.end()
        function, end = {"name": name, "arguments": arguments}, expect(END_OF_FUNCTION, text, end).end()
    else:
        function, end = DECODER.raw_decode(text, start)
    return Call.of(function), expect(CLOSING, text, end).end()


def expect(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if (found := pattern.match(text, start)) is None:
        raise ValueError
    return found


def schema_of(tools: Tools, name: str, key: str) -> object:
    schema: object = next((tool["function"] for tool in tools if tool["function"]["name"] == name), None)
    for step in ("parameters", "properties", key):
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema


def typed(text: str, schema: object) -> object:
    """A parameter is written without quotes, so only its schema tells the number 7 from the string."""
    as_json, types = PYTHON_WORDS.get(text.strip(), text), types_in(schema)
    if "string" in types and not (as_json == "null" and "null" in types):
        return text
    try:
        return DECODER.decode(as_json)
    except ValueError:
        return text


def types_in(schema: object) -> list[object]:
    if not isinstance(schema, dict):
        return ["string"]  # for a parameter that the tool lacks
    types, options = schema.get("type"), schema.get("anyOf", schema.get("oneOf"))
    if isinstance(options, list):
        return [kind for option in options for kind in types_in(option)]
    return types if isinstance(types, list) else [types]
