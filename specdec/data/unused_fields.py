"""Notices the fields that look like a part of the prompt, and are left out of it."""

import logging
import re
from functools import lru_cache
from typing import Any

from specdec.data.values import field_name, is_blank

# A field is judged by the last word of its name, so that system_prompt and sql_context count, and prompt_id does not.
PROMPT_LIKE = re.compile(
    r"""(.*_)?
    (   (prompt|question|instruction|query|problem|input|context|ctx|text|content|body|passage|paragraph|document|doc
        |article|story|background|evidence|table|schema|choice|option|message|conversation|dialog|dialogue|tool)
        s?_?(\d*|(?<=_)[a-e])  # as in contexts, input2 and option_a
    |   history|audios?|videos?|system|preamble|enable_thinking|reasoning_effort|starter_code
    )|systemprompt|code""",
    re.VERBOSE,
)
# Counts, flags and what belongs to the response.
NOT_PROMPT_LIKE = re.compile(
    r"^(num|n|has|is|use|stream|tool)_|answer|response|output|completion|solution|target|label|chosen|rejected"
    r"|reasoning_content"
)
LONG_ENOUGH = 20  # characters, to be no chance match within the prompt

log = logging.getLogger(__name__)


class UnusedFields:
    def __init__(self) -> None:
        self.first_places: dict[str, str] = {}

    def note(self, row: object, turns: list[Any], used: set[str], place: str) -> None:
        if not isinstance(row, dict) or isinstance(turns[0], int):
            return
        for key, value in row.items():
            name = field_name(key)
            if name in used or name in self.first_places or not _is_prompt_like(key):
                continue
            if not is_blank(value) and not _repeats(name, value, turns):
                self.first_places[name] = place

    def report(self) -> None:
        if not self.first_places:
            return
        fixes = []
        for name in self.first_places:
            if name.startswith("sys") or "system" in name:
                fixes.append(f"rename '{name}' to 'system'")
            elif name == "extra_body":
                fixes.append("move its 'chat_template_kwargs' up into the row")
            elif name in ("enable_thinking", "reasoning_effort"):
                fixes.append(f"move '{name}' into 'chat_template_kwargs'")
            elif name.removesuffix("s").endswith(("audio", "video")):
                fixes.append("use other data, since only text and images are read")
            else:
                fixes.append(f"write {{{name}}} beside {{prompt}} in data.template")
        place = next(iter(self.first_places.values()))
        names = ", ".join(f"'{name}'" for name in self.first_places)
        log.warning("%s: the prompt leaves out %s. If that belongs in it, %s.", place, names, "; ".join(fixes))


@lru_cache(4096)
def _is_prompt_like(key: str) -> bool:
    name = field_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key))  # userInput has two words
    return PROMPT_LIKE.fullmatch(name) is not None and NOT_PROMPT_LIKE.search(name) is None


def _repeats(name: str, value: object, turns: list[Any]) -> bool:
    """Whether the prompt has this text already or, as with Alpaca's `text`, this is the prompt with its answer."""
    if not isinstance(value, str):
        return False
    texts = [turn["content"] for turn in turns if isinstance(turn["content"], str)]
    if any(value == text or (len(value) >= LONG_ENOUGH and value in text) for text in texts):
        return True
    return name == "text" and bool(texts) and _has_in_order(value, "\n".join(texts).splitlines())


def _has_in_order(text: str, lines: list[str]) -> bool:
    end = 0
    for line in lines:
        if (start := text.find(line, end)) < 0:
            return False
        end = start + len(line)
    return True
