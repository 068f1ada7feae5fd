"""Guesses that are looked up, in a request's hint or in its own tokens, and how they join the drafter's."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.interface import DraftInput
from specdec.engine.guards import CheckedProposal
from specdec.engine.request import Request
from specdec.engine.state import SlotState
from specdec.hardware import upload
from specdec.ops.table import Ops
from specdec.ops.tree import Hint

TRUSTED = -0.45  # the log-probability from which a chain that was looked up replaces a drafter's
WORTH_A_ROW = -2.0  # and that from which a CPU verifies a guess

Source = Callable[[DraftInput, int], Hint]  # a chain of at most so many guesses for each row


class Hints:
    """A source of up to `hint_tokens` guesses from each slot's hint."""

    def __init__(self, state: SlotState, hint_tokens: int) -> None:
        self.ops, self.hint_tokens = state.ops, hint_tokens
        self.tokens = torch.zeros_like(state.tokens, dtype=torch.int32)
        self.marks = self.tokens.new_zeros(len(self.tokens), 4)

    def admit(self, slots: Tensor, requests: Sequence[Request]) -> None:
        self.marks[slots] = upload(
            [(len(r.hint), 0, 0, len(r.prompt) - 1) for r in requests], slots.device, torch.int32
        )
        for request in requests:
            if request.hint:
                self.tokens[request.slot, : len(request.hint)] = upload(request.hint, slots.device, torch.int32)

    def __call__(self, request: DraftInput, most: int) -> Hint:
        batch, count = request.batch, min(most, self.hint_tokens)
        return Hint(*self.ops.lookup(self.tokens, self.marks, request.tokens, batch.slots, batch.starts, count))


def own_tokens(ops: Ops) -> Source:
    """A source of guesses from the prompt and the output so far."""
    return lambda request, most: Hint(*ops.look_back(request.tokens, request.batch.slots, request.batch.starts, most))


def with_lookups(proposal: CheckedProposal | None, request: DraftInput, sources: Sequence[Source]) -> CheckedProposal:
    """A tree gains the guesses as a branch. In a chain, a row has them in place of its drafts if they are likely."""
    places = request.batch.width - 1
    if proposal is not None and not proposal.is_chain:
        proposal.branch = found = likeliest(sources, request, max(places, request.tree_nodes - 1))
        # The automatic choice learns from a tree what a step with the chain would have kept.
        proposal.tokens = replace_if_trusted(proposal.tokens, found.tokens[:, :places], found.logprobs)
        return proposal
    guesses, logprobs = likeliest(sources, request, places)
    if proposal is not None and proposal.tokens.shape[1]:
        return CheckedProposal(replace_if_trusted(proposal.tokens, guesses, logprobs))
    if guesses.is_cpu:  # it pays for every guess; a graph's width is fixed, and costs a GPU little
        guesses = guesses[:, : int((logprobs.cumsum(dim=1) > WORTH_A_ROW).any(dim=0).sum())]
    return CheckedProposal(guesses)


def likeliest(sources: Sequence[Source], request: DraftInput, most: int) -> Hint:
    """For each row, the chain of the source that is surest of its first guess."""
    best, *others = (source(request, most) for source in sources)
    for other in others:
        better = other.logprobs[:, :1] > best.logprobs[:, :1]
        best = Hint(
            either(better, other.tokens, best.tokens), either(better, other.logprobs, best.logprobs, -torch.inf)
        )
    return best


def replace_if_trusted(drafts: Tensor, guesses: Tensor, logprobs: Tensor) -> Tensor:
    return either(logprobs[:, :1] > TRUSTED, guesses, drafts)


def either(takes_first: Tensor, first: Tensor, second: Tensor, padding: float = 0) -> Tensor:
    """Row by row, as takes_first [R, 1] says. The narrower of the two is padded."""
    width = max(first.shape[1], second.shape[1])
    first, second = (
        F.pad(x, (0, width - x.shape[1]), value=padding) if x.shape[1] < width else x for x in (first, second)
    )
    return torch.where(takes_first, first, second)
