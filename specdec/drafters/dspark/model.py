"""DSpark: DFlash's layers, a bias on each slot's logits from the token before it, and a confidence for each draft."""

from typing import Any

import torch
from torch import Tensor, nn

from specdec.drafters.dflash.model import DFlashModel
from specdec.drafters.dspark.config import DSparkConfig
from specdec.layers.attention import Attend


class OutputTable(nn.Embedding):
    """W2, with a row for each token of the target."""

    def beside_head(self, hidden: Tensor, bias: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """States and rows such that the logits of tokens [V] are states @ [the head's rows, rows].T"""
        return torch.cat([hidden, bias], dim=-1), self(tokens)


class MarkovHead(nn.Module):
    """logits = head(h) + W2 b, where b comes from e = W1[the token before] and, but for `vanilla`, from h."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        hidden, rank = config.shape.hidden, config.markov_rank
        self.kind, self.sample_from_anchor = config.markov_head_type, config.sample_from_anchor
        self.rank = rank
        self.markov_w1: Any = nn.Embedding(config.vocab_size, rank)
        self.markov_w2: Any = OutputTable(config.vocab_size, rank)
        if self.kind == "gated":
            self.gate_proj = nn.Linear(hidden + rank, rank)
        elif self.kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + hidden, 3 * rank)

    def step(self, hidden: Tensor, embedded: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """h [..., H] and e [..., R] to b [..., R] and the next slot's memory. Only `rnn` uses one."""
        if self.kind == "vanilla":
            return embedded, memory
        if self.kind == "gated":
            return embedded * self.gate_proj(torch.cat([hidden, embedded], dim=-1)).sigmoid(), memory
        keep, candidate, out = self.joint_proj(torch.cat([memory, embedded, hidden], dim=-1)).chunk(3, dim=-1)
        return out.tanh(), keep.sigmoid() * memory + (1 - keep.sigmoid()) * candidate.tanh()

    def first_memory(self, slot_states: Tensor, anchors: Tensor) -> Tensor:
        """[N, R] for the first draft. As in speculators, an `rnn` reads the anchor's slot even if it is unused."""
        memory = slot_states.new_zeros(len(anchors), self.rank)
        if self.kind != "rnn" or self.sample_from_anchor:
            return memory
        return self.step(slot_states[:, 0], self.markov_w1(anchors), memory)[1]

    def forward(self, slot_states: Tensor, previous: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """For training: from the true tokens [A, S] before the S drafts, e and what `beside_head` gives."""
        hidden, embedded = slot_states[:, -previous.shape[1] :], self.markov_w1(previous)
        if self.kind == "rnn":
            memory, biases = self.first_memory(slot_states, previous[:, 0]), []
            for slot in range(hidden.shape[1]):
                bias, memory = self.step(hidden[:, slot], embedded[:, slot], memory)
                biases.append(bias)
            bias = torch.stack(biases, dim=1)
        else:  # no slot waits for another
            bias, _ = self.step(hidden, embedded, memory=embedded)
        return embedded, *self.markov_w2.beside_head(hidden, bias, tokens)


class ConfidenceHead(nn.Module):
    """The logit of the chance that a draft is kept, if all before it are."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.with_markov = config.confidence_head_with_markov
        self.proj = nn.Linear(config.shape.hidden + config.markov_rank * self.with_markov, 1)

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        return self.proj(torch.cat([hidden, embedded], dim=-1) if self.with_markov else hidden)[..., 0]


class DSpark(DFlashModel):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__(config)
        self.markov_head = MarkovHead(config)
        self.confidence_head = ConfidenceHead(config) if config.enable_confidence_head else None

    def forward(self, blocks: Tensor, attend: Attend) -> Tensor:
        """The states of all slots, of which the last block_size - 1 draft."""
        return self.slot_states(blocks, attend)
