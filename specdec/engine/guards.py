"""A drafter may be a user's code. It is handed copies, and its shapes are checked before a kernel trusts them."""

import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specdec.drafters.interface import Drafter, DraftInput, Proposal
from specdec.engine.state import SlotState
from specdec.errors import SpecdecError, require
from specdec.ops.batch import Batch
from specdec.ops.tree import MAX_CANDIDATES, MAX_GUESSES, DraftTree, Hint

log = logging.getLogger(__name__)


@dataclass
class CheckedProposal(Proposal):
    """On the engine's device. It has a tree, or candidates with pair scores, only if the step is to verify a tree."""

    branch: Hint | None = None  # further guesses for that tree

    @property
    def is_chain(self) -> bool:
        return self.tree is None and self.candidates is None


class Checked(Drafter):
    def __init__(
        self, drafter: Drafter, name: str, needs_trees: bool, revise: Callable[[Proposal, DraftInput], Proposal] | None
    ) -> None:
        """An engine that was not asked for trees must not fail over scores that no tree takes."""
        self.drafter, self.block_size, self.name, self.needs_trees = drafter, drafter.block_size, name, needs_trees
        self.lacks_scores = False  # once it has answered the wish for a tree with a chain
        self.revise = revise  # for a proposal with checked tokens

    def propose(self, request: DraftInput) -> CheckedProposal | None:
        if (proposal := self.drafter.propose(request)) is None:
            return None
        is_proposal = isinstance(getattr(proposal, "tokens", None), Tensor)
        require(is_proposal, f"The drafter's {type(proposal).__name__} holds no tokens: give a Proposal of a tensor.")
        drafts, rows, width = proposal.tokens, len(request.anchors), request.batch.width
        require(
            drafts.ndim == 2 and len(drafts) == rows and drafts.shape[1] < width and drafts.dtype == torch.int64,
            f"The drafter proposed {drafts.dtype} {list(drafts.shape)}: give int64 [{rows}, at most {width - 1}].",
        )
        if self.revise is not None and drafts.shape[1]:
            proposal = self.revise(proposal, request)
        checked = CheckedProposal(proposal.tokens.to(request.anchors.device))
        if request.tree_nodes:
            with nullcontext() if self.needs_trees else suppress(SpecdecError):
                if proposal.tree is not None:
                    checked.tree = checked_tree(proposal.tree, rows, request.anchors.device)
                else:
                    checked.candidates, checked.pair_scores = checked_scores(proposal, request.anchors.device)
            if checked.is_chain and drafts.shape[1] and not self.lacks_scores:
                self.lacks_scores = True
                if self.needs_trees:
                    log.warning("%s gives no tree and no scores, so it drafts chains", self.name)
        return checked


def checked_scores(proposal: Proposal, device: torch.device) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The candidates [R, S, K] and their scores [R, S, K, K] after each one before, if there are any."""
    if proposal.candidates is None or not proposal.candidates.numel():
        return None, None
    candidates, places, pairs = proposal.candidates, list(proposal.tokens.shape), proposal.pair_scores is not None
    k, scores = candidates.shape[-1], proposal.pair_scores if pairs else proposal.scores
    require(
        list(candidates.shape) == [*places, k] and k <= MAX_CANDIDATES and candidates.dtype == torch.int64,
        f"The drafter's candidates are {candidates.dtype} {list(candidates.shape)}: "
        f"give int64 [{places[0]}, {places[1]}, at most {MAX_CANDIDATES}].",
    )
    if scores is None:
        return None, None
    wanted = [*places, k, k] if pairs else [*places, k]
    require(
        list(scores.shape) == wanted and scores.is_floating_point(),
        f"The drafter's scores are {scores.dtype} {list(scores.shape)}: give floats of {wanted}.",
    )
    scores = scores.to(device)
    return candidates.to(device), scores if pairs else scores[:, :, None].expand(-1, -1, k, -1)


def checked_tree(tree: DraftTree, rows: int, device: torch.device) -> DraftTree:
    tokens, parents, scores = tree
    count = tokens.shape[-1] if tokens.ndim else 0
    require(
        tokens.shape == parents.shape == scores.shape == (rows, count)
        and 0 < count <= MAX_GUESSES
        and tokens.dtype == parents.dtype == torch.int64
        and scores.is_floating_point(),
        f"The drafter's tree has {', '.join(f'{x.dtype} {list(x.shape)}' for x in tree)}: "
        f"give int64 tokens, int64 parents and float scores, all [{rows}, 1 to {MAX_GUESSES}].",
    )
    return DraftTree(*(x.to(device) for x in tree))


def isolated(drafter: Drafter, state: SlotState) -> Drafter:
    """Our own drafters write to nothing that they are handed, and are spared the copies."""
    return drafter if type(drafter).__module__.startswith("specdec.") else Isolated(drafter, state)


class Isolated(Drafter):
    def __init__(self, drafter: Drafter, state: SlotState) -> None:
        self.drafter, self.state = drafter, state
        self.block_size, self.feature_layers = drafter.block_size, tuple(drafter.feature_layers)
        # A drafter may hold on to these two between calls, so they are renewed in place.
        self.tokens, self.page_table = torch.zeros_like(state.tokens), torch.zeros_like(state.page_table)

    def reset(self, slot: int) -> None:
        self.drafter.reset(slot)

    def propose(self, request: DraftInput) -> Proposal | None:
        self.renew_tables()
        by_row = {name: getattr(request, name).clone() for name in ("anchors", "temperature", "seeds")}
        return self.drafter.propose(replace(request, batch=self.copy(request.batch), tokens=self.tokens[:], **by_row))

    def observe(self, batch: Batch, tokens: Tensor, features: Tensor) -> None:
        self.renew_tables()
        self.drafter.observe(self.copy(batch), tokens.clone(), features.clone())

    def commit(self, batch: Batch, kept: Tensor) -> None:
        self.drafter.commit(self.copy(batch), kept.clone())

    def renew_tables(self) -> None:
        self.tokens.copy_(self.state.tokens)
        self.page_table.copy_(self.state.page_table)

    def copy(self, batch: Batch) -> Batch:
        """A table is handed out as a view, whose shape is the drafter's to change."""
        names = ("slots", "starts", "offsets", "indices", "positions", "cells")
        return replace(batch, page_table=self.page_table[:], **{name: getattr(batch, name).clone() for name in names})
