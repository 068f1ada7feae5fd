"""Which tokens the softmax of training is over, and which the drafter then drafts from."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specdec.errors import require
from specdec.storage.files import check_version, read_json, write_json

VOCABULARY_FILE = "draft_vocabulary.json"
FORMAT_VERSION = 1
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

    own_head: Tensor | None = None  # a drafter's for these columns, if it does not draft through the target's

    def __init__(self, full_head: Tensor, seen: list[int] | None, samples: bool) -> None:
        size, device = len(full_head), full_head.device
        self.full_head, self.seen_count = full_head, size if seen is None else len(seen)
        others = np.setdiff1d(np.arange(size), seen) if seen and samples else np.arange(0)
        self.others = torch.from_numpy(np.random.default_rng(0).permutation(others)).to(device)
        own = torch.tensor(seen, device=device) if seen else torch.arange(size, device=device)
        self.column_of_token = torch.zeros(size, dtype=torch.int64, device=device)  # of the seen ones: they are labels
        self.column_of_token[own] = torch.arange(len(own), device=device)
        self.token_of_column = torch.cat([own, self.others[:SAMPLED_TOKENS]])
        self.rows = full_head[self.token_of_column] if seen else full_head
        self.columns = len(self.rows)  # those in use
        self.shifts: Tensor | None = None  # of the logits, so that a sampled token counts for those left out too
        if len(others) > SAMPLED_TOKENS:
            self.shifts = self.rows.new_zeros(len(self.rows))
            self.shifts[self.seen_count :] = math.log(len(others) / SAMPLED_TOKENS)

    @property
    def head(self) -> Tensor:
        return self.rows[: self.columns]

    @property
    def offsets(self) -> Tensor | None:
        return self.shifts if self.columns > self.seen_count else None

    def keep_to_seen(self) -> None:
        """Until the next `sample`."""
        self.columns = self.seen_count

    def sample(self, step: int) -> None:
        """The others take turns. In place, so that a captured step sees the change."""
        self.columns = len(self.rows)
        if self.shifts is not None:
            turns = torch.arange(step * SAMPLED_TOKENS, (step + 1) * SAMPLED_TOKENS, device=self.rows.device)
            tokens = self.others[turns % len(self.others)]
            self.token_of_column[self.seen_count :] = tokens
            self.rows[self.seen_count :] = self.full_head[tokens]


def read_vocabulary(folder: Path, size: int) -> list[int] | None:
    if not (path := folder / VOCABULARY_FILE).exists():
        return None
    content = read_json(path)
    check_version(content, FORMAT_VERSION, path)
    ids = content.get("token_ids")
    valid = isinstance(ids, list) and ids and all(isinstance(token, int) and 0 <= token < size for token in ids)
    require(valid, f"{path} must list token_ids below {size}: delete it to draft from the whole vocabulary.")
    return ids


def write_vocabulary(folder: Path, ids: list[int] | None) -> None:
    if ids is None:
        (folder / VOCABULARY_FILE).unlink(missing_ok=True)
    else:
        write_json(folder / VOCABULARY_FILE, {"format_version": FORMAT_VERSION, "token_ids": ids})
