from collections.abc import Sequence
from functools import partial

from specdec.targets.frontend import EncodedPrompt, Frontend

INCOMPLETE = "\ufffd"  # what a character decodes to while only some of its bytes have come


class TextStream:
    """The text of a growing list of tokens, cut before the first stop string. Decodes only when asked."""

    def __init__(
        self,
        frontend: Frontend,
        stops: Sequence[str],
        prompt: EncodedPrompt | None = None,
        skip_special_tokens: bool = True,
    ) -> None:
        self.decode, self.stops = partial(frontend.decode, skip_special_tokens=skip_special_tokens), stops
        self.settled = ""  # the text of the first `decoded` tokens
        self.pending = ""  # the text of the rest, which ends in an incomplete character
        self.decoded = 0
        self.lead: list[int] = []  # tokens just before the rest: a piece's spacing depends on what it follows
        if prompt is not None and not prompt.opens_reply:
            self.lead = prompt.token_ids[-1:]
        self.stopped = False

    def advance(self, token_ids: list[int]) -> None:
        if self.stopped or len(token_ids) == self.decoded:
            return
        decode, fresh = self.decode, token_ids[self.decoded :]
        self.pending = decode(self.lead + fresh)[len(decode(self.lead)) :]
        text = self.settled + self.pending.rstrip(INCOMPLETE)
        found = [at for stop in self.stops if (at := text.find(stop, max(0, len(self.settled) - len(stop)))) >= 0]
        if found:
            self.settled, self.pending, self.stopped = text[: min(found)], "", True
        elif self.pending and not self.pending.endswith(INCOMPLETE):
            self.settled, self.pending, self.decoded, self.lead = text, "", len(token_ids), fresh

    def text(self, token_ids: list[int], finished: bool) -> str:
        """Until the end, holds back whatever a later token could change or turn into a stop string."""
        self.advance(token_ids)
        if finished or self.stopped:
            return self.settled + self.pending
        starts = (n for stop in self.stops for n in range(1, len(stop)) if self.settled.endswith(stop[:n]))
        return self.settled[: len(self.settled) - max(starts, default=0)]
