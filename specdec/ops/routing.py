"""The sizes of a mixture of experts, and which tokens go to which of them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from specdec.errors import require


@dataclass(frozen=True)
class ExpertShape:
    count: int
    per_token: int
    intermediate: int
    normalized: bool = True  # whether the chosen experts' weights are scaled to a sum of 1
    shared: int = 0  # the intermediate size of an expert that takes every token, behind a gate of its own
    dense_layers: frozenset[int] = frozenset()  # which have a plain MLP instead

    def __post_init__(self) -> None:
        require(
            0 < self.per_token <= self.count,
            f"The target's config.json sends a token to {self.per_token} of {self.count} experts: restore it.",
        )


class Routing(NamedTuple):
    """N tokens, each with k of E experts. Token n and its choice j are the pair n * k + j."""

    weights: Tensor  # [N, k] in float32 or wider, the largest first
    pairs: Tensor  # int32 [E, N] each expert's, in rising order; what follows them is undefined
    counts: Tensor  # int32 [E] how many it has. An expert that has any is woken
