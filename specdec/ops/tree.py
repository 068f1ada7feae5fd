"""A window in the shape of a tree. Node 0 is the anchor, and a node comes after its ancestors."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_NODES = 64  # a node's ancestors are the bits of one int64
MAX_CANDIDATES = 255  # an option, the hint's included, is a byte
MAX_GUESSES = 1024  # of a drafter's own tree, which one program holds in its registers
RAREST = -64.0  # a guess of lower log-probability never becomes a node


class Growth(NamedTuple):
    """How a drafter's scores become the chance that the target picks a candidate. It cannot change the output."""

    temperature: float = 1.15  # divides the scores; more makes trees wider and shallower
    miss: float = 0.01  # taken from the log-probabilities at every place, for the tokens that are no candidate


class Hint(NamedTuple):
    """A chain of guesses from another source than the drafter."""

    tokens: Tensor  # [R, H] int64
    logprobs: Tensor  # [R, H] float32, each given the ones before it; -inf ends a row's hint


class DraftTree(NamedTuple):
    """M guesses that a drafter grew itself, in any order. The anchor is not among them."""

    tokens: Tensor  # [R, M] int64
    parents: Tensor  # [R, M] int64, the index of the guess that each follows, or -1 after the anchor
    scores: Tensor  # [R, M] the log-probability of the whole path to each

    def with_branch(self, hint: Hint) -> "DraftTree":
        """The hint's chain as further guesses."""
        (rows, length), count = hint.tokens.shape, self.tokens.shape[1]
        parents = torch.arange(count - 1, count - 1 + length, device=hint.tokens.device)
        parents[:1].fill_(-1)
        branch = hint.tokens, parents.expand(rows, -1), hint.logprobs.cumsum(dim=1)
        return DraftTree(*(torch.cat(pair, dim=1) for pair in zip(self, branch, strict=True)))


class Tree(NamedTuple):
    """Likelier nodes come first, so the first n are the tree of n nodes. All tensors are int64.

    Where the guesses run out, the remaining nodes have the parent -1 and the depth 1, and lie on no path.
    """

    drafts: Tensor  # [R, T - 1] the tokens of the nodes from 1 on
    parents: Tensor  # [R, T]; the anchor is its own
    depths: Tensor  # [R, T]
    ancestors: Tensor  # [R, T] with bit s of [r, t] set where s is t or an ancestor of t
    longest: int  # the most nodes that a path can have


class Path(NamedTuple):
    """The way down a tree that the target's picks took, as a chain of P = `longest` tokens."""

    nodes: Tensor  # [R, P] among the batch's R * T tokens; past the path's end, place p holds the row's node p
    tokens: Tensor  # [R, P] of the nodes; after the last comes its likeliest child's, and otherwise -1
    picked: Tensor  # [R, P] the target's token after each node
    summary: Tensor  # [R, 2] the path's nodes as bits, and the tokens that the drafter's chain is known to keep


def levels_of(places: int, hint: Hint | None, nodes: int) -> int:
    """The greatest depth that a tree can have, if the drafter guesses at that many places."""
    return min(nodes - 1, max(places, hint.tokens.shape[1] if hint else 0))
