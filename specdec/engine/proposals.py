"""A proposal may come from a user's code, so its shapes are checked before a kernel trusts them."""

import torch
from torch import Tensor

from specdec.drafters.interface import Proposal
from specdec.errors import require
from specdec.ops.step import Window
from specdec.ops.tree import MAX_CANDIDATES, MAX_GUESSES, DraftTree


def checked_drafts(proposal: Proposal, block: Window) -> Tensor:
    drafts, (rows, width) = proposal.tokens, block.tokens.shape
    require(
        drafts.ndim == 2 and len(drafts) == rows and drafts.shape[1] < width and drafts.dtype == torch.int64,
        f"The drafter proposed {drafts.dtype} {list(drafts.shape)}: give int64 [{rows}, at most {width - 1}].",
    )
    return drafts.to(block.tokens.device)


def checked_scores(proposal: Proposal, block: Window) -> tuple[Tensor, Tensor] | tuple[None, None]:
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
    scores = scores.to(block.tokens.device)
    return candidates.to(scores.device), scores if pairs else scores[:, :, None].expand(-1, -1, k, -1)


def checked_tree(tree: DraftTree, block: Window) -> DraftTree:
    tokens, parents, scores = tree
    rows, count = len(block.anchors), tokens.shape[-1] if tokens.ndim else 0
    require(
        tokens.shape == parents.shape == scores.shape == (rows, count)
        and 0 < count <= MAX_GUESSES
        and tokens.dtype == parents.dtype == torch.int64
        and scores.is_floating_point(),
        f"The drafter's tree has {', '.join(f'{x.dtype} {list(x.shape)}' for x in tree)}: "
        f"give int64 tokens, int64 parents and float scores, all [{rows}, 1 to {MAX_GUESSES}].",
    )
    return DraftTree(*(x.to(block.tokens.device) for x in tree))
