"""Tells a parser that is stuck from a page that repeats itself.

`specdec.data.loops` is stricter. It only chooses what to train on and to measure, so it may drop a table of contents.
Here a false alarm would cost the user a page.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import accumulate, pairwise

import numpy as np

from specdec.parsing.words import FEWEST_TO_COMPARE, MARKUP, WORD, folded

REPEATS = 4  # of a sentence, or of an element in one place
PHRASE_LETTERS = 40
SENTENCE_WORDS = 3  # different ones; a phrase with fewer is a row of numbers, symbols or ticks
REPEATS_OF_OTHER_PHRASES = 100
RUNAWAY_REPEATS = 120  # no table has so many rows on a page
RUNAWAY_CHARACTERS = 1000  # and no line so many dots

TABLE = r"<(otsl|chart|document_index|table)\b.*?(?:</\1>|\Z)|^[ \t]*\|[^\n]*"  # in DocTags, HTML or Markdown
NOT_PROSE = re.compile(rf"{TABLE}|{MARKUP.pattern}", re.DOTALL | re.MULTILINE)
PLACED_ELEMENT = re.compile(r"<\w+>(?:<loc_\d+>){4}[^<]*")


def loop_start(text: str, on_page: Counter[str]) -> int | None:
    """Where a parser's text starts to repeat itself, if it loops. `on_page` are the words of the text layer."""
    starts = repeated_phrase(text, on_page), repeated_element(text), runaway(text)
    return min((start for start in starts if start is not None), default=None)


def repeated_phrase(text: str, on_page: Counter[str]) -> int | None:
    """Words outside tables that come more often than the text layer has them or, on a scan, back to back."""
    found = list(WORD.finditer(NOT_PROSE.sub(lambda match: " " * len(match[0]), text)))
    words = tuple(folded(match[0]) for match in found)
    letters_before = list(accumulate(map(len, words), initial=0))
    has_text_layer = on_page.total() >= FEWEST_TO_COMPARE
    places: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for first in range(len(words)):
        if (end := bisect_left(letters_before, letters_before[first] + PHRASE_LETTERS)) > len(words):
            break
        seen = places[phrase := words[first:end]]
        seen.append(first)
        if len(seen) < REPEATS or len(seen) < repeats_needed(phrase, on_page):
            continue
        if has_text_layer or len({words[start:stop] for start, stop in pairwise(seen[-REPEATS:])}) == 1:
            return found[seen[1]].start()
    return None


def repeats_needed(phrase: tuple[str, ...], on_page: Counter[str]) -> int:
    distinct = set(phrase)
    is_sentence = sum(word.isalpha() and len(word.encode()) > 1 for word in distinct) >= SENTENCE_WORDS
    # The page has the phrase no more often than its rarest word. One word is passed over, since it may be misread.
    printed = sorted(on_page[word] for word in distinct)[:2][-1]
    return max(REPEATS if is_sentence else REPEATS_OF_OTHER_PHRASES, printed + REPEATS - 1)


def repeated_element(text: str) -> int | None:
    """DocTags that put the same thing in the same box."""
    places = defaultdict(list)
    for match in PLACED_ELEMENT.finditer(text):
        places[match[0]].append(match.start())
    return min((starts[1] for starts in places.values() if len(starts) >= REPEATS), default=None)


def runaway(text: str) -> int | None:
    """Any piece, such as a dot, a cell or a row, that follows itself more often than a page has room for."""
    characters = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    for period in range(1, len(text) // RUNAWAY_REPEATS + 1):
        same = (characters[period:] == characters[:-period]).tobytes()
        length = max(RUNAWAY_CHARACTERS, RUNAWAY_REPEATS * period) - period
        if (start := same.find(b"\1" * length)) >= 0:
            return start + period
    return None
