"""The names and values of a row's fields, however the file wrote them."""

import json
import math
from functools import lru_cache
from typing import Any

from specdec.errors import SpecdecError, require

AS_UNICODE = json.JSONEncoder(ensure_ascii=False)


@lru_cache(4096)
def field_name(key: str) -> str:
    """`Input IDs` and `input_ids` name the same field."""
    return "_".join(key.casefold().replace("-", " ").split())


def filled_fields(row: object) -> dict[str, Any]:
    """A row that is only a prompt has none."""
    fields = row.items() if isinstance(row, dict) else ()
    return {field_name(key): value for key, value in fields if not is_blank(value)}


def look_up(row: object, column: str, key: str) -> object:
    """`turns.0` is the first item of `turns`, unless a field has that very name. `key` is where the user gave it."""
    if not isinstance(row, dict):
        raise SpecdecError(f"the row has no fields, so none is '{column}'; set {key}=null")
    value: Any = row
    for name in [column] if field_name(column) in map(field_name, row) else column.split("."):
        value = from_json(value)
        fields = enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
        found = [item for field, item in fields if field_name(str(field)) == field_name(name)]
        if not found:
            among = show(list(value) if isinstance(value, dict) else value)
            raise SpecdecError(f"there is no '{name}' in {among}; check {key}=")
        require(len(found) == 1, f"'{name}' appears twice; keep one")
        value = found[0]
    return value


def from_json(value: Any) -> Any:
    """Where a list or an object is due, tables hold it as a string. Other text is left for the caller to refuse."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def text_of(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    if not isinstance(value, str):
        raise SpecdecError(f"'{name}' is {show(value)}; make it a string")
    return value


def require_unicode(value: object, what: str) -> None:
    try:
        AS_UNICODE.encode(value).encode()
    except UnicodeEncodeError:
        fault = "half of a \\u surrogate pair, or a byte that is no character in UTF-8"
        raise SpecdecError(f"the {what} has {fault}; remove it") from None


def is_token_id(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0  # data frames write 7 as 7.0


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))  # a data frame's empty cell


def show(value: object, limit: int = 80) -> str:
    text = json.dumps(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
