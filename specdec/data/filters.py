"""Which of the prompts that a target writes are worth keeping. Each check takes time in proportion to one prompt."""

import re
from collections.abc import Iterable

WORD = re.compile(r"\w+")
LEAST_WORDS_TO_VARY = 12  # in a shorter prompt, one other word makes another request
RUN_LENGTH, LEAST_SHARE_OF_NEW_RUNS = 4, 0.5


class SeenPrompts:
    """Finds a prompt with the words of an earlier one, in any order and case. A long one may differ in one word."""

    def __init__(self, prompts: Iterable[str]) -> None:
        self.keys = {key for prompt in prompts for key in keys_of(prompt)}

    def add(self, prompt: str) -> None:
        self.keys |= keys_of(prompt)

    def __contains__(self, prompt: str) -> bool:
        return not self.keys.isdisjoint(keys_of(prompt))


def keys_of(prompt: str) -> set[int]:
    """A set of words is known by the sum of their hashes, so leaving one out is a subtraction."""
    hashes = [hash(word) for word in set(WORD.findall(prompt.casefold()))]
    total = sum(hashes)
    return {total, *(total - one for one in hashes if len(hashes) >= LEAST_WORDS_TO_VARY)}


def repeats_itself(text: str) -> bool:
    """Whether most of its runs of words have come before."""
    words = text.split()
    runs = list(zip(*(words[start:] for start in range(RUN_LENGTH))))
    return len(set(runs)) < LEAST_SHARE_OF_NEW_RUNS * len(runs)
