"""The attempts at a page, what is wrong with each, and which text the page gets in the end."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TypedDict

from specdec.errors import SpecdecError
from specdec.parsing.doctags import plain_text
from specdec.parsing.loops import loop_start
from specdec.parsing.words import FEWEST_TO_COMPARE, count_words, word_f1

FIRST_VIEW = "whole"
AGREEMENT = 0.8  # the word F1 from which two attempts count as the same reading
FAULTS = {
    "loop": "the parser looped",
    "length": "the parser ran out of tokens",
    "malformed": "the parser's DocTags were malformed",
    "mismatch": "the parser's words differed from the text layer",
    "invented": "the parser wrote more than is printed",
}


class Attempt(TypedDict):
    view: str  # FIRST_VIEW, or the name of a retry
    fault: str | None  # one of FAULTS
    f1: float | None  # of its words against the text layer's, if that has enough
    tokens: int
    text: str


@dataclass
class ParsedPage:
    """A row of parse.jsonl."""

    id: str  # the sample's
    name: str
    source: str  # of `text`: parsed, retried, doubtful, text_layer, blank or incomplete
    text: str
    text_layer: str
    attempts: list[Attempt]  # none if the page could not be shown to the parser

    @property
    def is_text_layer(self) -> bool:
        return self.source in ("text_layer", "blank")

    def note(self) -> str | None:
        """What a reader of the document should know of the page."""
        if self.source == "parsed":
            return None
        fault = FAULTS[str(self.attempts[0]["fault"])] if self.attempts else "the parser could not be given it"
        if self.source == "retried":
            return f"was parsed on a retry ({self.attempts[-1]['view']}), since {fault}"
        return {
            "doubtful": "is doubtful: two attempts agree with each other, but not with the text layer",
            "text_layer": f"is from the text layer, since {fault}",
            "blank": "is blank or nearly so, and what the parser made up for it is left out",
            "incomplete": f"is incomplete, since {fault} and there is no text layer",
        }[self.source]


class Attempts:
    """Those at one page, until one can be trusted."""

    def __init__(self, text_layer: str, min_f1: float) -> None:
        self.text_layer, self.on_page, self.min_f1 = text_layer, count_words(text_layer), min_f1
        self.can_compare = self.on_page.total() >= FEWEST_TO_COMPARE
        self.room: int | None = None  # for characters, on a page that is nearly blank
        self.made: list[Attempt] = []
        self.mismatched: list[tuple[str, str]] = []  # their texts, with and without markup
        self.trusted: tuple[str, str] | None = None  # the source and the text

    def loops(self, text: str) -> bool:
        return loop_start(text, self.on_page) is not None

    def add(self, view: str, text: str, tokens: int, fault: str | None) -> None:
        """`fault` is what decoding showed: a loop, or the end of the tokens."""
        try:
            words = plain_text(text)
        except SpecdecError:
            words, fault = "", fault or "malformed"
        f1 = word_f1(words, self.text_layer) if self.can_compare else None
        if self.room is not None and len("".join(words.split())) > self.room:
            fault, self.trusted = "invented", ("blank", self.text_layer)
        if fault is None and f1 is not None and f1 < self.min_f1:
            fault = "mismatch"
            # Text layers can be wrong too. Two attempts that read the same have not made it up.
            for earlier, its_words in self.mismatched:
                if word_f1(words, its_words) >= AGREEMENT:
                    self.trusted = "doubtful", earlier
            if not self.leaves_much_out(text, words):
                self.mismatched.append((text, words))
        if fault is None:
            self.trusted = "retried" if self.made else "parsed", text
        self.made.append(Attempt(view=view, fault=fault, f1=f1, tokens=tokens, text=text))

    def leaves_much_out(self, text: str, words: str) -> bool:
        """As when a table comes out empty. A picture's labels are rightly left out."""
        own, printed = (len("".join(counted.elements())) for counted in (count_words(words), self.on_page))
        return own < printed / 2 and "<picture>" not in text

    def result(self, id: str, name: str) -> ParsedPage:
        source, text = self.trusted or self.last_resort()
        return ParsedPage(id, name, source, text, self.text_layer, self.made)

    def last_resort(self) -> tuple[str, str]:
        if self.on_page:
            return "text_layer", self.text_layer
        distinct_words = {}
        for attempt in self.made:
            before_loop = attempt["text"][: loop_start(attempt["text"], self.on_page)]
            with suppress(SpecdecError):
                distinct_words[before_loop] = len(count_words(plain_text(before_loop)))
        return "incomplete", max(distinct_words, key=distinct_words.__getitem__, default="")
