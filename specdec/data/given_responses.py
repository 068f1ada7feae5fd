"""Finds the response that a row gives to its prompt."""

from typing import Any

from specdec.data.chats import is_chat, read_chat, with_checked_calls
from specdec.data.rows import LIST_FIELDS, PROMPT_FIELDS
from specdec.data.samples import Message, Response
from specdec.data.values import field_name, filled_fields, from_json, is_blank, is_token_id, look_up, show, text_of
from specdec.errors import SpecdecError
from specdec.targets.messages import with_parsed_arguments

RESPONSE_FIELDS = ("output", "response", "completion", "answer")


def response_from_row(row: object) -> Response | None:
    """Of a row whose prompt has been read."""
    fields = row.items() if isinstance(row, dict) else [("prompt", row)]
    filled = [(field_name(key), value) for key, value in fields if not is_blank(value)]
    for name, value in filled:
        turns = from_json(value) if name in LIST_FIELDS else value
        if name in PROMPT_FIELDS and is_chat(turns) and (reply := _reply(turns)) is not None:
            return reply
    given = [(name, value) for name, value in filled if name in RESPONSE_FIELDS]
    # Beside another field, `answer` is the bare result that the response is graded by.
    given = [(name, value) for name, value in given if name != "answer"] or given
    if other := next((name for name, value in given if value != given[0][1]), None):
        raise SpecdecError(f"both '{given[0][0]}' and '{other}' could be the response; set data.response_column=")
    return response_from_value(given[0][1]) if given else None


def response_from_value(value: Any) -> Response | None:
    if is_blank(value):
        return None
    if isinstance(value, str):
        return value
    if type(value) in (int, float):
        return str(value)  # as a table would give it
    if isinstance(value, list) and all(map(is_token_id, value)):
        return [int(token) for token in value]
    if is_chat(value):
        return _reply(value)
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        return _reply([value])
    if isinstance(value, dict) and "choices" in value:  # OpenAI's chat completion, as logs keep it
        return response_from_value(look_up(value, "choices.0.message", "data.response_column"))
    raise SpecdecError(f"{show(value)} is no response; give a string, an assistant message or a list of token ids")


def with_reasoning(response: Response | None, row: object) -> Response | None:
    """Data that was distilled from a reasoning model has `reasoning_content` beside the response."""
    if not isinstance(response, str) or "reasoning_content" not in (fields := filled_fields(row)):
        return response
    return {"role": "assistant", "content": response, "reasoning_content": text_of(fields, "reasoning_content")}


def _reply(turns: list[dict[str, Any]]) -> str | Message | None:
    """The whole message only where it is more than text."""
    if (reply := read_chat(turns)[1]) is None:
        return None
    if not isinstance(reply["content"], str):
        raise SpecdecError("the response has images; give it as the text that the target would write")
    if reply.get("tool_calls"):
        calls = [with_parsed_arguments(call) for call in with_checked_calls(reply)["tool_calls"]]
        if any(isinstance(call.get("function", call).get("arguments"), str) for call in calls):
            raise SpecdecError("the response calls a tool with arguments that are no JSON object; repair them")
        return reply | {"tool_calls": calls}
    if "reasoning_content" in reply:
        return reply
    return None if is_blank(reply["content"]) else reply["content"]
