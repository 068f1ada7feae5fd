"""Drafts from text that a request expects, as one more drafter around the engine's own."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.interface import Drafter, DraftInput
from specdec.engine.guards import Checked, CheckedProposal
from specdec.engine.request import Request
from specdec.engine.state import SlotState
from specdec.hardware import upload
from specdec.ops.tree import Hint

TRUSTED = -0.35  # the log-probability from which a hint's chain replaces a drafter's
WORTH_A_ROW = -2.0  # and that from which a CPU verifies a guess


class Hinted(Drafter):
    """Proposes what `drafter` does, with up to `hint_tokens` guesses from each slot's hint."""

    def __init__(self, drafter: Checked, state: SlotState, hint_tokens: int) -> None:
        self.drafter, self.block_size, self.ops, self.hint_tokens = drafter, drafter.block_size, state.ops, hint_tokens
        self.tokens = torch.zeros_like(state.tokens, dtype=torch.int32)
        self.marks = self.tokens.new_zeros(len(self.tokens), 4)

    def admit(self, slots: Tensor, requests: Sequence[Request]) -> None:
        self.marks[slots] = upload(
            [(len(r.hint), 0, 0, len(r.prompt) - 1) for r in requests], slots.device, torch.int32
        )
        for request in requests:
            if request.hint:
                self.tokens[request.slot, : len(request.hint)] = upload(request.hint, slots.device, torch.int32)

    def propose(self, request: DraftInput) -> CheckedProposal:
        """A tree gains the hint as a branch. Without one, a row has its hint in place of its drafts if it is likely."""
        proposal = self.drafter.propose(request)
        if proposal is not None and not proposal.is_chain:
            proposal.branch = self.look_up(request, request.tree_nodes - 1)
            return proposal
        guesses, logprobs = self.look_up(request, self.block_size - 1)
        if proposal is None or not proposal.tokens.shape[1]:
            if guesses.is_cpu:  # it pays for every guess; a graph's width is fixed, and costs a GPU little
                guesses = guesses[:, : int((logprobs.cumsum(dim=1) > WORTH_A_ROW).any(dim=0).sum())]
            return CheckedProposal(guesses)
        width = max(proposal.tokens.shape[1], guesses.shape[1])
        guesses, drafts = (
            F.pad(x, (0, width - x.shape[1])) if x.shape[1] < width else x for x in (guesses, proposal.tokens)
        )
        return CheckedProposal(torch.where(logprobs[:, :1] > TRUSTED, guesses, drafts))

    def look_up(self, request: DraftInput, most: int) -> Hint:
        batch, count = request.batch, min(most, self.hint_tokens)
        return Hint(*self.ops.lookup(self.tokens, self.marks, request.tokens, batch.slots, batch.starts, count))
