"""For training: the Markov head's tables as linear maps of the target's embeddings and head.

They have few parameters, serve rare tokens as well as common ones, and multiply out to the usual tables. Each is added
to a trained drafter's table, if there is one, and then starts at nothing.
"""

import torch
from torch import Tensor, nn

from specdec.drafters.dflash.selector import token_codes


class DerivedInput(nn.Module):
    """W1[token] is a linear map of the token's embedding, centred and normed."""

    def __init__(self, embedding: Tensor, rank: int, trained: Tensor | None) -> None:
        super().__init__()
        self.codes, self.trained = token_codes(embedding), trained
        self.from_code = nn.Linear(embedding.shape[1], rank, bias=False)
        if trained is not None:
            nn.init.zeros_(self.from_code.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.from_code(self.codes[tokens].float())
        return rows if self.trained is None else rows + self.trained[tokens]

    def table(self) -> Tensor:
        return self(torch.arange(len(self.codes), device=self.codes.device))


class DerivedOutput(nn.Module):
    """W2 = head @ M, so W2 b = head(M b): the bias joins the state, and costs the loss nothing. It starts at 0."""

    def __init__(self, head: Tensor, rank: int, trained: Tensor | None) -> None:
        super().__init__()
        self.head, self.trained = head, trained
        self.to_state = nn.Linear(rank, head.shape[1], bias=False)
        nn.init.zeros_(self.to_state.weight)

    def beside_head(self, hidden: Tensor, bias: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        states = hidden + self.to_state(bias)
        return (states, None) if self.trained is None else (torch.cat([states, bias], dim=-1), self.trained[tokens])

    def table(self) -> Tensor:
        table = self.head.float() @ self.to_state.weight
        return table if self.trained is None else table + self.trained
