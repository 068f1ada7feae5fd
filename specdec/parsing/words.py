"""The words of a page, for comparing one reading of it with another."""

import re
import unicodedata
from collections import Counter

UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese, each character counts as a word
WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
MARKUP = re.compile(r"</?[A-Za-z_][\w+#]*>|\\[A-Za-z]+")  # tags, and LaTeX's commands
FEWEST_TO_COMPARE = 20  # a text layer with fewer words may be a stamp on a scan


def count_words(text: str) -> Counter[str]:
    return Counter(WORD.findall(unicodedata.normalize("NFKC", MARKUP.sub(" ", text)).casefold()))


def word_f1(first: Counter[str], second: Counter[str]) -> float:
    """The harmonic mean of the shares of each one's words that the other has too, in any order."""
    return 2 * (first & second).total() / max(1, first.total() + second.total())
