"""Which prompts fit the context, and how long the longest is, from as little tokenizing as will tell."""

import json
from collections.abc import Sequence
from contextlib import suppress

from specdec.data.bad_rows import BadRows
from specdec.data.samples import Sample, TextSample
from specdec.errors import SpecdecError
from specdec.targets.frontend import Frontend

ALWAYS_ENCODED = 1000  # the first rows, in about half a second
BYTES_PER_TOKEN = 4  # of usual text; this only decides which rows are looked at first


class PromptLengths:
    """A chat has at most one token for each byte, plus those that the template adds.

    It adds the same to all chats of one form, so one encoded chat bounds the length of the others.
    """

    def __init__(self, frontend: Frontend, limit: int) -> None:
        self.frontend, self.limit = frontend, limit
        self.exact: dict[str, int] = {}  # by sample id
        self.at_most: dict[str, int] = {}

    def fitting(self, samples: Sequence[Sample], bad_rows: BadRows) -> list[Sample]:
        """The samples that can be decoded. One that is too long, or that the template refuses, is a bad row."""
        texts = [sample for sample in samples if isinstance(sample, TextSample)]
        rest = sorted(texts[ALWAYS_ENCODED:], key=self._urgency)
        shortest: dict[object, int] = {}  # by form
        for number, sample in enumerate(texts[:ALWAYS_ENCODED] + rest):
            form = _form(sample)
            bound = shortest.get(form, self.limit) + len(sample.prompt_json)
            if number >= ALWAYS_ENCODED and form is not None and bound < self.limit:
                self.at_most[sample.id] = bound
                continue
            try:
                self.at_most[sample.id] = length = self.measure(sample)
            except SpecdecError as error:
                bad_rows.add(str(error))
                continue
            shortest[form] = min(length, shortest.get(form, length))
        return [sample for sample in samples if sample.id in self.at_most]

    def _urgency(self, sample: TextSample) -> int:
        """Rows that are probably too long come first, and then those that may be."""
        size = len(sample.prompt_json)
        return 0 if size >= BYTES_PER_TOKEN * self.limit else 1 if size >= self.limit else 2

    def longest(self, samples: Sequence[Sample]) -> int:
        """Of samples that were found to fit."""
        longest = 0
        for sample in sorted(samples, key=lambda sample: -self.at_most[sample.id]):
            if self.at_most[sample.id] <= longest:
                break
            with suppress(SpecdecError):  # the template refuses its text, which is reported when the stage reaches it
                longest = max(longest, self.measure(sample))
        return longest

    def measure(self, sample: Sample) -> int:
        if sample.id not in self.exact:
            try:
                self.exact[sample.id] = len(self.frontend.encode(sample.prompt()).token_ids)
            except SpecdecError as error:
                raise SpecdecError(f"{sample.name}: {error}") from None
        if (length := self.exact[sample.id]) >= self.limit:
            fault = f"{sample.name} has {length} tokens, and the context is {self.limit}"
            raise SpecdecError(f"{fault}: shorten or remove it.")
        return length


def _form(sample: TextSample) -> object:
    """All but the words of a chat of plain text. None for token ids, and for chats with images or tool calls."""
    turns = json.loads(sample.prompt_json)
    if not all(isinstance(turn, dict) and isinstance(turn["content"], str) for turn in turns):
        return None
    if any("tool_calls" in turn for turn in turns):
        return None
    return sample.extras_json, *((turn["role"], bool(turn["content"].strip()), *turn) for turn in turns)
