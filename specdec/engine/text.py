import re
from collections.abc import Sequence

from specdec.targets.frontend import EncodedPrompt, Frontend

INCOMPLETE = "\ufffd"  # what a character decodes to while only some of its bytes have come
BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


class TextStream:
    """The text of a growing list of tokens, cut before the first stop string. Decodes only when asked.

    Its lists are replaced and never changed, so a shallow copy goes its own way.
    """

    def __init__(
        self,
        frontend: Frontend,
        stops: Sequence[str],
        prompt: EncodedPrompt | None = None,
        skip_special_tokens: bool = True,
        kept: frozenset[int] = frozenset(),  # special tokens that are printed all the same
    ) -> None:
        self.frontend, self.stops, self.hidden = frontend, stops, frontend.hidden_tokens(skip_special_tokens) - kept
        self.settled = ""  # text that no later token can change
        self.pending = ""  # the text after it, which a later token may still change
        self.pending_ids: list[int] = []
        self.lead: list[int] = []  # the token before the pending ones: a piece's spacing depends on what it follows
        if prompt is not None and not prompt.opens_reply:
            printed = (token for token in reversed(prompt.token_ids) if token not in self.hidden)
            self.lead = next(([token] for token in printed if self.ends_whole(token, frontend.spell([token]))), [])
        self.read = 0  # how many tokens have been taken in
        self.stopped = False
        # Stop strings that name a hidden token, as <|im_start|>user does, each with what is printed of it.
        self.special_stops = {stop: shown for stop in stops if (shown := self.without_hidden(stop)) != stop}

    def advance(self, token_ids: list[int]) -> None:
        """Near a stop string a token at a time, so that the end does not depend on how the tokens were grouped."""
        one_by_one = len(token_ids) - self.read > 1 and self.may_stop(token_ids)
        while self.read < len(token_ids) and not self.stopped:
            fresh = token_ids[self.read : self.read + 1] if one_by_one else token_ids[self.read :]
            self.read += len(fresh)
            self.pending_ids, self.pending = self.extended(fresh)
            if (at := self.find_stop(token_ids)) is not None:
                self.settled, self.pending, self.stopped = (self.settled + self.pending)[:at], "", True
            elif self.pending_ids and self.ends_whole(self.pending_ids[-1], self.pending):
                self.settled, self.lead = self.settled + self.pending, self.pending_ids[-1:]
                self.pending, self.pending_ids = "", []

    def text(self, token_ids: list[int], finished: bool) -> str:
        """Until the end, holds back whatever a later token could change or turn into a stop string."""
        self.advance(token_ids)
        if finished or self.stopped:
            return self.settled + self.pending
        wanted = (*self.stops, *self.special_stops.values())
        starts = (n for stop in wanted for n in range(1, len(stop) + 1) if self.settled.endswith(stop[:n]))
        return self.settled[: len(self.settled) - max(starts, default=0)]

    def extended(self, fresh: list[int]) -> tuple[list[int], str]:
        """The pending tokens with those of `fresh` that are printed, and their text."""
        tokens = self.pending_ids + [token for token in fresh if token not in self.hidden]
        return tokens, self.frontend.spell(self.lead + tokens)[len(self.frontend.spell(self.lead)) :]

    def may_stop(self, token_ids: list[int]) -> bool:
        """Whether a stop string can end among the tokens not yet read. Bytes that decode to U+FFFD may hide one."""
        if not self.stops or self.stopped:
            return False
        _, text = self.extended(token_ids[self.read :])
        return (
            INCOMPLETE in text
            or any(stop in self.settled[-len(stop) :] + text for stop in self.stops)
            or any(not self.hidden.isdisjoint(token_ids[self.earliest_token(stop) :]) for stop in self.special_stops)
        )

    def earliest_token(self, stop: str) -> int:
        """The first token that a stop string ending here could take in, since a token is a byte or more."""
        return max(0, self.read - len(stop.encode()) - 1)

    def find_stop(self, token_ids: list[int]) -> int | None:
        """Where the text is to be cut, if the last token read completes a stop string."""
        text = self.settled + self.pending
        whole = self.settled + self.pending.rstrip(INCOMPLETE)
        found = [whole.find(stop, max(0, len(self.settled) - len(stop))) for stop in self.stops]
        for stop, shown in self.special_stops.items():
            recent = token_ids[self.earliest_token(stop) : self.read]
            start = max(0, len(self.settled) - len(shown))
            possible = shown.strip() in text[start:] and not self.hidden.isdisjoint(recent)  # spares the decoding
            if possible and stop in self.frontend.spell(recent):
                found.append(at if (at := text.rfind(shown, start)) >= 0 else len(text))
        return min((at for at in found if at >= 0), default=None)

    def ends_whole(self, token: int, text: str) -> bool:
        """Whether `text`, which ends with `token`, stays as it is whatever follows.

        SentencePiece's bytes are decoded a run at a time, and one bad byte spoils the run. A token that the
        tokenizer lacks, from the padding of a head, does not end a run.
        """
        if self.frontend.tokenizer is None:
            return True
        piece = self.frontend.tokenizer.convert_ids_to_tokens(token)
        return piece is not None and not BYTE_PIECE.fullmatch(piece) and not text.endswith(INCOMPLETE)

    def without_hidden(self, stop: str) -> str:
        for name in sorted((self.frontend.hidden_names[token] for token in self.hidden), key=len, reverse=True):
            stop = stop.replace(name, "")
        return stop
