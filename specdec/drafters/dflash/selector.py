from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DerivedSelector(nn.Module):
    """DFlash2's selector with codebooks that are linear maps of frozen codes, one for each token.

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
        """The codes are the target's embeddings, centred and normed. It starts by changing no choice."""
        hidden = embedding.shape[1]
        codes = F.rms_norm(embedding.float() - embedding.float().mean(0), (hidden,)).to(embedding.dtype)
        selector = cls(codes, codes, hidden, rank)
        nn.init.zeros_(selector.hidden_projection.weight)
        return selector

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], dtype: torch.dtype) -> Self:
        """The codes are a trained selector's codebooks, and the maps start as the identity."""
        rank, hidden = tensors["hidden_projection.weight"].shape
        predecessors, successors = tensors["predecessor_codebook"] * rank**0.5, tensors["successor_codebook"]
        selector = cls(predecessors.to(dtype), successors.to(dtype), hidden, rank)
        nn.init.eye_(selector.predecessor.weight)
        nn.init.eye_(selector.successor.weight)
        selector.hidden_projection.weight.data.copy_(tensors["hidden_projection.weight"])
        return selector

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What is added to the logits of candidates [N, K], given states [N, H] and the tokens before them [N]."""
        query = self.predecessor(self.predecessor_codes[previous]) * self.scale * self.hidden_projection(hidden)
        products = self.successor_codes[candidates] * (query @ self.successor.weight)[:, None]
        return products.sum(-1, dtype=torch.float32)

    def tensors(self) -> dict[str, Tensor]:
        return {
            "predecessor_codebook": self.predecessor(self.predecessor_codes.float()) * self.scale,
            "successor_codebook": self.successor(self.successor_codes.float()),
            "hidden_projection.weight": self.hidden_projection.weight,
        }


class FreeSelector(nn.Module):
    """DFlash2's selector as published: every entry of both codebooks is a parameter."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(tensors["predecessor_codebook"].detach().clone())
        self.successor_codebook = nn.Parameter(tensors["successor_codebook"].detach().clone())
        self.projection = nn.Parameter(tensors["hidden_projection.weight"].detach().clone())

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        query = F.embedding(previous, self.predecessor_codebook) * F.linear(hidden, self.projection)
        return (F.embedding(candidates, self.successor_codebook) * query[:, None]).sum(-1)

    def tensors(self) -> dict[str, Tensor]:
        return {
            "predecessor_codebook": self.predecessor_codebook,
            "successor_codebook": self.successor_codebook,
            "hidden_projection.weight": self.projection,
        }
