"""Notices the fields that look like a part of the prompt, and are left out of it."""

import logging
import re

from specdec.data.rows import RowPrompt
from specdec.data.values import filled_fields

# Judged by the last word, so that system_prompt and sql_context count, and prompt_id does not.
PROMPT_LIKE = re.compile(
    r"(?!(num|n|has|is|use|stream|tool)_|.*(answer|response|output|completion|solution|target|label|chosen|rejected))"
    r"(.*_)?"
    r"((prompt|question|instruction|query|problem|input|context|text|content|body|passage|paragraph|document|doc"
    r"|article|story|background|evidence|table|schema|choice|option|message|conversation|dialog|dialogue|tool)s?_?\d*"
    r"|history|system|preamble|enable_thinking|reasoning_effort)|systemprompt"
)
LONG_ENOUGH = 20  # characters, to be no chance match within the prompt

log = logging.getLogger(__name__)


class UnusedFields:
    def __init__(self) -> None:
        self.first_places: dict[str, str] = {}

    def note(self, row: object, prompt: RowPrompt, place: str) -> None:
        if isinstance(prompt.turns[0], int):
            return
        for name, value in filled_fields(row).items():
            if name in prompt.used or name in self.first_places or not PROMPT_LIKE.fullmatch(name):
                continue
            if not _repeats(name, value, prompt):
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
            else:
                fixes.append(f"write {{{name}}} beside {{prompt}} in data.template")
        place = next(iter(self.first_places.values()))
        names = ", ".join(f"'{name}'" for name in self.first_places)
        log.warning("%s: the prompt leaves out %s. If that belongs in it, %s.", place, names, "; ".join(fixes))


def _repeats(name: str, value: object, prompt: RowPrompt) -> bool:
    """Whether the prompt has this text already or, as with Alpaca's `text`, this is the prompt with its answer."""
    if not isinstance(value, str):
        return False
    texts = [turn["content"] for turn in prompt.turns if isinstance(turn["content"], str)]
    if any(value == text or (len(value) >= LONG_ENOUGH and value in text) for text in texts):
        return True
    return name == "text" and all(line in value for text in texts for line in text.splitlines())
