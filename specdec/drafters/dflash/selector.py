"""DFlash2's candidate selector. In decoding, the `selector_walk` op computes its scores."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.dflash.config import DFlashConfig
from specdec.layers.linear import Linear


class CandidateSelector(nn.Module):
    """score(b | a) = logit(b) + dot(predecessor[a] * hidden_projection(h), successor[b])"""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.selector_rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.selector_rank))
        self.hidden_projection = Linear(config.shape.hidden, config.selector_rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What is added to the logits of candidates [N, K], given states [N, H] and the tokens before them [N]."""
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return (F.embedding(candidates, self.successor_codebook) * query[:, None]).sum(-1)


def token_codes(embedding: Tensor) -> Tensor:
    """The target's embeddings [V, H], centred and normed."""
    return F.rms_norm(embedding.float() - embedding.float().mean(0), embedding.shape[1:]).to(embedding.dtype)


class DerivedSelector(nn.Module):
    """For training: a selector whose codebooks are linear maps of frozen codes, one for each token.

    The maps have few parameters, serve rare tokens as well as common ones, and multiply out to the usual tables.
    """

    def __init__(self, predecessor_codes: Tensor, successor_codes: Tensor, hidden: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codes, self.successor_codes, self.scale = predecessor_codes, successor_codes, rank**-0.5
        with successor_codes.device:
            self.predecessor = nn.Linear(predecessor_codes.shape[1], rank, bias=False)
            self.successor = nn.Linear(successor_codes.shape[1], rank, bias=False)
            self.hidden_projection = nn.Linear(hidden, rank, bias=False)

    @classmethod
    def new(cls, embedding: Tensor, rank: int) -> Self:
        """It starts by changing no choice."""
        codes = token_codes(embedding)
        selector = cls(codes, codes, embedding.shape[1], rank)
        nn.init.zeros_(selector.hidden_projection.weight)
        return selector

    @classmethod
    def of(cls, trained: CandidateSelector, dtype: torch.dtype) -> Self:
        """The codes are a trained selector's codebooks, and the maps start as the identity."""
        rank, hidden = trained.hidden_projection.weight.shape
        predecessors, successors = trained.predecessor_codebook.data * rank**0.5, trained.successor_codebook.data
        selector = cls(predecessors.to(dtype), successors.to(dtype), hidden, rank)
        nn.init.eye_(selector.predecessor.weight)
        nn.init.eye_(selector.successor.weight)
        selector.hidden_projection.weight.data.copy_(trained.hidden_projection.weight)
        return selector

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        query = self.predecessor(self.predecessor_codes[previous]) * self.scale * self.hidden_projection(hidden)
        products = self.successor_codes[candidates] * (query @ self.successor.weight)[:, None]
        return products.sum(-1, dtype=torch.float32)

    def tensors(self) -> dict[str, Tensor]:
        """Those of the same CandidateSelector."""
        return {
            "predecessor_codebook": self.predecessor(self.predecessor_codes.float()) * self.scale,
            "successor_codebook": self.successor(self.successor_codes.float()),
            "hidden_projection.weight": self.hidden_projection.weight,
        }
