"""Notices the fields that look like a part of the prompt, and are left out of it."""

import logging
import re
from typing import Any

from specdec.data.values import filled_fields

# Judged by the last word, so that system_prompt and sql_context count, and prompt_id does not.
PROMPT_LIKE = re.compile(
    r"(?!(num|n|has|is|use|stream|tool)_|.*(answer|response|output|completion|solution|target|label|chosen|rejected))"
    r"(.*_)?"
    r"((prompt|question|instruction|query|problem|input|context|text|content|body|passage|paragraph|document|doc"
    r"|article|story|background|evidence|table|schema|choice|option|message|conversation|dialog|dialogue|tool)s?_?\d*"
    r"|history|audios?|videos?|system|preamble|enable_thinking|reasoning_effort)|systemprompt"
)
LONG_ENOUGH = 20  # characters, to be no chance match within the prompt

log = logging.getLogger(__name__)


class UnusedFields:
    def __init__(self) -> None:
        self.first_places: dict[str, str] = {}

    def note(self, row: object, turns: list[Any], used: set[str], place: str) -> None:
        if isinstance(turns[0], int):
            return
        for name, value in filled_fields(row).items():
            if name in used or name in self.first_places or not PROMPT_LIKE.fullmatch(name):
                continue
            if not _repeats(name, value, turns):
                self.first_places[name] = place

    def report(self) -> None:
        if not self.first_places:
            return
        fixes = []
        for name in self.first_places:
            if "system" in name:
                fixes.append(f"rename '{name}' to 'system'")
            elif name in ("enable_thinking", "reasoning_effort"):
                fixes.append(f"move '{name}' into 'chat_template_kwargs'")
            elif name.removesuffix("s").endswith(("audio", "video")):
                fixes.append("use other data, since only text and images are read")
            else:
                fixes.append(f"write {{{name}}} beside {{prompt}} in data.template")
        place = next(iter(self.first_places.values()))
        names = ", ".join(f"'{name}'" for name in self.first_places)
        log.warning("%s: the prompt leaves out %s. If that belongs in it, %s.", place, names, "; ".join(fixes))


def _repeats(name: str, value: object, turns: list[Any]) -> bool:
    """Whether the prompt has this text already or, as with Alpaca's `text`, this is the prompt with its answer."""
    if not isinstance(value, str):
        return False
    texts = [turn["content"] for turn in turns if isinstance(turn["content"], str)]
    if any(value == text or (len(value) >= LONG_ENOUGH and value in text) for text in texts):
        return True
    return name == "text" and bool(texts) and all(line in value for text in texts for line in text.splitlines())
