"""The words of a page, for comparing one reading of it with another."""

import re
import unicodedata
from collections import Counter

UNSPACED = "\u3005\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u9fff"  # the letters of Chinese and Japanese
SPACED_WORD = rf"[^\W_{UNSPACED}]+"
WORD = re.compile(rf"[{UNSPACED}]|{SPACED_WORD}")
# Any two Japanese pages share about half of their characters, but few pairs. A line may end within a pair.
WORD_OR_PAIR = re.compile(rf"([{UNSPACED}])(?=\s*([{UNSPACED}])|)|({SPACED_WORD})")
RIGHT_TO_LEFT = re.compile("[\u05d0-\u05ea\u0621-\u064a\u066e-\u06d3]+")  # Hebrew and Arabic letters
LOOKALIKES = str.maketrans("\u06cc\u06a9\u06be", "\u064a\u0643\u0647")  # parsers write Persian forms in Arabic
MARKUP = re.compile(r"</?[A-Za-z_][\w+#]*>|\\[A-Za-z]+")  # tags, and LaTeX's commands
FEWEST_TO_COMPARE = 20  # a text layer with fewer words may be a stamp on a scan


def folded(text: str) -> str:
    """Without letter case, or the direction of a right-to-left word, which text layers often have backwards."""
    plain = unicodedata.normalize("NFKC", text).casefold().translate(LOOKALIKES)
    return RIGHT_TO_LEFT.sub(lambda word: min(word[0], word[0][::-1]), plain)


def count_words(text: str) -> Counter[str]:
    """In Chinese and Japanese, each character counts as one."""
    return Counter(WORD.findall(folded(MARKUP.sub(" ", text))))


def word_f1(first: str, second: str) -> float:
    """The harmonic mean of the shares of each one's words that the other has too, in any order."""
    own, other = (Counter(WORD_OR_PAIR.findall(folded(MARKUP.sub(" ", text)))) for text in (first, second))
    return 2 * (own & other).total() / max(1, own.total() + other.total())
