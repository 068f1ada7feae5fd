"""data.template: the text of a row's last user message, made from its prompt and its other fields."""

import json
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from specdec.data.values import field_name, is_blank, look_up
from specdec.errors import SpecdecError, require

PROMPT = "{prompt}"
# A name in braces, unless they are a LaTeX command's, as in \boxed{answer}. A typed \n is too short for a command.
PLACE = re.compile(r"\\[A-Za-z]{2,}(?:\{[^{}]*\})+|(?<![{$])\{(?P<name>\w[\w ./()\[\]?#%$-]*)\}")
NO_PLACE = f"data.template has no {PROMPT}, and names no field of the data: write one where each prompt belongs."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Template:
    text: str
    names: tuple[str, ...]  # those in braces that stand for fields; other braces are text

    @classmethod
    def parse(cls, text: str) -> Self:
        names = sorted({place["name"] for place in PLACE.finditer(text) if place["name"]} - {"prompt"})
        require(names or PROMPT in text, NO_PLACE)
        return cls(text, tuple(names))

    @property
    def has_prompt(self) -> bool:
        return PROMPT in self.text

    @property
    def fields(self) -> set[str]:
        """The row's fields that it reads, whole or in part."""
        return {root for name in self.names for root in roots_of(name.removeprefix("row."))}

    def fitted(self, rows: Sequence[object], responses: Collection[str]) -> Self:
        """With only the names that some row has, so that a field which one row lacks is empty there, and not text."""
        found = [name for name in self.names if any(_has(row, name) for row in rows)]
        require(found or self.has_prompt, NO_PLACE)
        names = []
        for name in self.names:
            if name not in found:
                log.warning("No row has a field '%s', so {%s} in data.template stays as it is.", name, name)
            elif self.has_prompt and field_name(name) in responses:  # as in: End with "Answer: {answer}"
                log.warning("{%s} in data.template stays as it is: {row.%s} would put the response in.", name, name)
            else:
                names.append(name)
        return replace(self, names=tuple(names))

    @property
    def bare_text(self) -> str:
        """The template without its own words: only its places."""
        return "\n\n".join([PROMPT] * self.has_prompt + [f"{{{name}}}" for name in self.names])

    def fill(self, row: object, prompt: str = "") -> str:
        def filled(place: re.Match[str]) -> str:
            if place["name"] not in self.names:
                return place[0]
            value = _value(row, place["name"]) if _has(row, place["name"]) else None
            return "" if is_blank(value) else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        return prompt.join(PLACE.sub(filled, piece) for piece in self.text.split(PROMPT))


def roots_of(column: str) -> tuple[str, ...]:
    """The fields that `a.b` may lie in: one of that very name, or `a`."""
    return tuple(dict.fromkeys([field_name(column), field_name(column.partition(".")[0])]))


def _value(row: object, name: str) -> object:
    return look_up(row, name.removeprefix("row."), "data.template")


def _has(row: object, name: str) -> bool:
    try:
        _value(row, name)
    except SpecdecError:
        return False
    return True
