"""The paged cache: the sizes that an engine's caches share, the free pages, and the keys and values in them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.table import Ops

# Padding rows of a batch write here. No request ever owns it.
SCRATCH_PAGE = 0


@dataclass(frozen=True)
class CacheLayout:
    """The sizes that every cache of one engine shares, so that one page table serves them all."""

    slots: int  # the last one is for padding rows
    pages: int
    page_size: int
    pages_per_slot: int
    device: torch.device
    dtype: torch.dtype
    window: int = 1  # the most tokens that a step verifies
    recurrent_cache: str = "replay"  # the kind, for hybrid targets

    @property
    def cells(self) -> int:
        return self.pages * self.page_size


class PagePool:
    def __init__(self, layout: CacheLayout) -> None:
        self.page_size = layout.page_size
        self.free = list(range(layout.pages - 1, SCRATCH_PAGE, -1))

    def take(self, tokens: int) -> list[int] | None:
        """Pages for `tokens` tokens, or None if too few are free."""
        count = -(-tokens // self.page_size)
        return [self.free.pop() for _ in range(count)] if count <= len(self.free) else None

    def give_back(self, pages: list[int]) -> None:
        self.free.extend(reversed(pages))


class KVCache:
    """Paged keys and values, each [cells, kv heads, D] per layer.

    A pass writes past a sequence's length, and commit only moves that length, so nothing is ever undone.
    """

    def __init__(self, layout: CacheLayout, layers: int, kv_heads: int, head_dim: int) -> None:
        self.entries = torch.empty(
            2 * layers, layout.cells, kv_heads, head_dim, device=layout.device, dtype=layout.dtype
        )
        self.keys, self.values = self.entries[:layers].unbind(), self.entries[layers:].unbind()

    def compact(self, ops: Ops, batch: Batch, nodes: Tensor) -> None:
        """After a tree's pass, leave the cache as if the path of nodes [R, P] had been read as a chain."""
        if self.keys:
            ops.compact_pages(self.entries, batch, nodes)

    def commit(self, batch: Batch) -> None:
        """End a decode step. The `accept` op has moved the lengths, and pages need no more."""
