"""Drafts from text that a request expects."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.engine.drafts import Draft
from specdec.engine.request import Request
from specdec.engine.state import SlotState
from specdec.hardware import upload
from specdec.ops.step import Window
from specdec.ops.tree import Hint

TRUSTED = -0.35  # the log-probability from which a hint's chain replaces a drafter's
WORTH_A_ROW = -2.0  # and that from which a CPU verifies a guess


class Hints:
    """The device's side of every request's hint, by slot."""

    def __init__(self, state: SlotState, count: int, chain_becomes: Draft) -> None:
        """A step takes up to `count` guesses. One that would verify a chain takes the draft `chain_becomes`."""
        self.state, self.count, self.chain_becomes = state, count, chain_becomes
        self.tokens = torch.zeros_like(state.tokens, dtype=torch.int32)
        self.marks = self.tokens.new_zeros(len(self.tokens), 4)

    def admit(self, slots: Tensor, requests: Sequence[Request]) -> None:
        self.marks[slots] = upload(
            [(len(r.hint), 0, 0, len(r.prompt) - 1) for r in requests], slots.device, torch.int32
        )
        for request in requests:
            if request.hint:
                self.tokens[request.slot, : len(request.hint)] = upload(request.hint, slots.device, torch.int32)

    def branch(self, block: Window, most: int) -> Hint:
        """Up to `most` guesses after each anchor."""
        state, batch, count = self.state, block.batch, min(most, self.count)
        return Hint(*state.ops.lookup(self.tokens, self.marks, state.tokens, batch.slots, batch.starts, count))

    def chain(self, block: Window, drafts: Tensor | None) -> Tensor:
        """Without a tree, a row verifies its hint's guesses in place of its drafts [R, S] if they are likely."""
        hint = self.branch(block, block.batch.width - 1)
        if drafts is None or not drafts.shape[1]:
            # A graph's width is fixed, and costs a GPU little. A CPU pays for every guess.
            likely = (hint.logprobs.cumsum(dim=1) > WORTH_A_ROW).any(dim=0) if hint.tokens.is_cpu else None
            return hint.tokens if likely is None else hint.tokens[:, : int(likely.sum())]
        width = max(drafts.shape[1], hint.tokens.shape[1])
        guesses, drafts = (
            F.pad(x, (0, width - x.shape[1])) if x.shape[1] < width else x for x in (hint.tokens, drafts)
        )
        return torch.where(hint.logprobs[:, :1] > TRUSTED, guesses, drafts)
