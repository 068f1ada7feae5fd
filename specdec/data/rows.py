"""Finds the prompt in one row of a prompt file, whichever of the common layouts it has."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from specdec.data.chats import is_chat, read_chat, read_tools
from specdec.data.samples import Message
from specdec.data.values import field_name, filled_fields, from_json, is_blank, is_token_id, show, text_of
from specdec.errors import SpecdecError
from specdec.storage.images import IMAGE_SUFFIXES

TEXT_FIELDS = ("prompt", "question", "instruction", "text")
LIST_FIELDS = ("messages", "conversations", "input_ids", "token_ids")
PROMPT_FIELDS = TEXT_FIELDS + LIST_FIELDS
CHAT_FIELDS = ("system", "tools", "functions", "chat_template_kwargs")  # they go with any prompt of text
KNOWN_FIELDS = (*PROMPT_FIELDS, *CHAT_FIELDS, "input", "context")
# A list of messages with a user's among them, as JSON or as Python prints it.
CHAT_AS_TEXT = re.compile(
    r"""(?=.*?["'](role|from)["']\s*:\s*["'](user|human)["'])(?=.*?["'](content|value)["']\s*:)\[\s*\{.*\}\s*\]""",
    re.DOTALL,
)
RECORD_FIELD, RECORD_VERSION = "specdec_record", 1  # in each row that the server records
RECORD_START = f'{{"{RECORD_FIELD}"'
SCHEMA_KEY = re.compile(r"""["'](name|type|function)["']\s*:""")


@dataclass
class RowPrompt:
    turns: list[Any]  # messages, or token ids
    tools: list[dict[str, Any]]
    variables: dict[str, Any]  # for the chat template
    used: set[str]  # the fields that it was made of


def prompt_from_row(row: object) -> RowPrompt:
    if not isinstance(row, dict):
        return RowPrompt(_from_value(row), [], {}, set())
    reject_repeated_fields(row)
    fields = filled_fields(row)
    name = _prompt_field(row, fields)
    _reject_loose_images(fields)
    value, used = fields[name], {name, "system", "chat_template_kwargs"}
    if name in LIST_FIELDS and not isinstance(value := from_json(value), list):
        raise SpecdecError(f"'{name}' is {show(value)}; make it a JSON list")
    if isinstance(value, str) and value.startswith("[") and CHAT_AS_TEXT.fullmatch(value):
        raise SpecdecError("the prompt is a chat written as text; call its field 'messages', and write it as JSON")
    if name == "instruction":
        value = "\n\n".join(text_of(fields, part) for part in (name, "input", "context") if part in fields)
        used |= {"input", "context"}
    turns = _from_value(value)
    if "system" in fields:
        turns = _with_system(turns, text_of(fields, "system"))
    if isinstance(turns[0], int):  # token ids go through no chat template
        return RowPrompt(turns, [], {}, used)
    tools = []
    if source := next((key for key in ("tools", "functions") if _has_schemas(fields.get(key))), None):
        tools = read_tools(fields[source], source, turns, is_sharegpt=name == "conversations")
        used.add(source)
    return RowPrompt(turns, tools, _variables(fields), used)


def reject_newer_record(row: object) -> None:
    if isinstance(row, dict) and isinstance(version := row.get(RECORD_FIELD), int) and version > RECORD_VERSION:
        raise SpecdecError(
            f"the record has version {version}, and this specdec reads up to {RECORD_VERSION}; upgrade it"
        )


def reject_repeated_fields(keys: Iterable[str], also: tuple[str, ...] = ()) -> None:
    seen = set()
    for name in map(field_name, keys):
        if name in seen and name in (*KNOWN_FIELDS, *also):
            raise SpecdecError(f"'{name}' appears twice; keep one")
        seen.add(name)


def _reject_loose_images(fields: dict[str, Any]) -> None:
    """Ignored like other fields, they would leave a question about an image without it."""
    for name in fields.keys() & {"image", "images", "image_path", "image_url"}:
        text = json.dumps(fields[name]).lower()
        if any(sign in text for sign in ('"data:image', '"bytes":', *(f'{suffix}"' for suffix in IMAGE_SUFFIXES))):
            raise SpecdecError(f'\'{name}\' is outside the messages; put {{"type": "image", "image": ...}} in one')


def _prompt_field(row: dict[str, Any], fields: dict[str, Any]) -> str:
    names = [name for name in PROMPT_FIELDS if name in fields]
    if not names and any(field_name(key) in PROMPT_FIELDS for key in row):
        raise SpecdecError("the prompt is empty; fill it in or remove the row")
    if not names:
        fix = f"use one of {', '.join(PROMPT_FIELDS)}, or set data.prompt_column="
        raise SpecdecError(f"no prompt among the fields {show(list(row))}; {fix}")
    # Beside another field, `text` is the formatted example with its answer (Alpaca).
    if len(names) > 1 and "text" in names:
        names.remove("text")
    # Chat data sets often repeat the first turn as `prompt` (UltraChat).
    if names == ["prompt", "messages"] and isinstance(turns := from_json(fields["messages"]), list):
        contents = [turn.get("content") for turn in turns if isinstance(turn, dict)]
        names = ["messages"] if fields["prompt"] in contents else names
    if len(names) > 1:
        raise SpecdecError(f"both '{names[0]}' and '{names[1]}' could be the prompt; set data.prompt_column=")
    return names[0]


def _from_value(value: Any) -> list[int] | list[Message]:
    if is_blank(value):
        raise SpecdecError("the prompt is empty; fill it in or remove the row")
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if isinstance(value, list) and all(map(is_token_id, value)):
        return [int(token) for token in value]
    if is_chat(value):
        messages, _ = read_chat(value)
        if not any(message["role"] == "user" and not is_blank(message["content"]) for message in messages):
            raise SpecdecError("the chat has no user message with content; add one or remove the row")
        return messages
    if isinstance(value, list) and all(isinstance(turn, str) for turn in value):
        raise SpecdecError(f"{show(value)} is no prompt but several; choose one, as with data.prompt_column=prompt.0")
    raise SpecdecError(f"{show(value)} is no prompt; give a string, a list of messages or a list of token ids from 0")


def _with_system(prompt: list[Any], system: str) -> list[Message]:
    message = {"role": "system", "content": system}
    if prompt[0] == message:
        return prompt
    if isinstance(prompt[0], int) or prompt[0]["role"] == "system":
        raise SpecdecError("'system' cannot be added to token ids or to another system message; remove it")
    return [message, *prompt]


def _has_schemas(tools: object) -> bool:
    """A label, a list of names or some source code is a field like any other. Broken JSON is not: it is refused."""
    if tools is None:
        return False
    is_structured = str(tools).lstrip().startswith(("[", "{"))
    return is_blank(from_json(tools)) or (is_structured and SCHEMA_KEY.search(str(tools)) is not None)


def _variables(fields: dict[str, Any]) -> dict[str, Any]:
    variables = from_json(fields.get("chat_template_kwargs", {}))
    if not isinstance(variables, dict | None):
        raise SpecdecError(f"'chat_template_kwargs' is {show(variables)}; make it a JSON object")
    return {name: value for name, value in (variables or {}).items() if value is not None}
