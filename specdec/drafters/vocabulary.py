"""Which tokens the softmax of training is over, and which the drafter then drafts from."""

import math

import numpy as np
import torch
from torch import Tensor

# Matrix kernels are several times slower on a head of odd size.
VOCABULARY_MULTIPLE = 64
SAMPLED_TOKENS = 8192


def seen_tokens(is_seen: np.ndarray) -> list[int]:
    """Tokenizers number their common tokens first, so those fill the list up to a size that suits the kernels."""
    filling = np.flatnonzero(~is_seen)[: -is_seen.sum() % VOCABULARY_MULTIPLE]
    return np.union1d(np.flatnonzero(is_seen), filling).tolist()


class Softmax:
    """The columns of the target's head that a step computes: the seen tokens, and a sample of the others.

    Nothing pushes down the logit of a token that is never among them, and with the full head such tokens then win.
    """

    def __init__(self, full_head: Tensor, seen: list[int] | None, samples: bool) -> None:
        size, device = len(full_head), full_head.device
        self.full_head, self.seen_count = full_head, size if seen is None else len(seen)
        others = np.setdiff1d(np.arange(size), seen) if seen and samples else np.arange(0)
        self.others = torch.from_numpy(np.random.default_rng(0).permutation(others)).to(device)
        own = torch.tensor(seen, device=device) if seen else torch.arange(size, device=device)
        self.column_of_token = torch.zeros(size, dtype=torch.int64, device=device)  # of the seen ones: they are labels
        self.column_of_token[own] = torch.arange(len(own), device=device)
        self.all_tokens = self.token_of_column = torch.cat([own, self.others[:SAMPLED_TOKENS]])
        self.all_rows = self.head = full_head[self.all_tokens] if seen else full_head
        self.all_offsets: Tensor | None = None  # on the logits, so that a sampled token counts for those left out too
        if len(others) > SAMPLED_TOKENS:
            self.all_offsets = self.head.new_zeros(len(self.head))
            self.all_offsets[self.seen_count :] = math.log(len(others) / SAMPLED_TOKENS)
        self.offsets = self.all_offsets

    def keep_to_seen(self) -> None:
        """Until the next `sample`."""
        self.token_of_column, self.head = self.all_tokens[: self.seen_count], self.all_rows[: self.seen_count]
        self.offsets = None

    def sample(self, step: int) -> None:
        """The others take turns. In place, so that a captured step sees the change."""
        self.token_of_column, self.head, self.offsets = self.all_tokens, self.all_rows, self.all_offsets
        if self.offsets is not None:
            turns = torch.arange(step * SAMPLED_TOKENS, (step + 1) * SAMPLED_TOKENS, device=self.head.device)
            tokens = self.others[turns % len(self.others)]
            self.token_of_column[self.seen_count :] = tokens
            self.head[self.seen_count :] = self.full_head[tokens]
