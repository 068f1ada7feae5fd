"""The paged cache: the sizes that an engine's caches share, the free pages, and the keys and values in them."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import torch
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.formats import FP8
from specdec.ops.table import Ops

# Padding rows of a batch write here. No request ever owns it.
SCRATCH_PAGE = 0
CACHE_FORMATS = ("bf16", "fp8")  # the first stands for the model's own type, as it does for weights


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
    saved_states: int = 0  # how many states of a hybrid target the prefix cache has room for
    exact: bool = False  # whether the target runs on the kernels whose order of summation is fixed
    cache_format: str = "bf16"  # of the keys and values in a `KVCache`; all other state is in `dtype`
    drafter_cache_format: str = "bf16"

    @property
    def cells(self) -> int:
        return self.pages * self.page_size

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.cache_format == "fp8" else self.dtype

    def for_drafter(self) -> "CacheLayout":
        return replace(self, cache_format=self.drafter_cache_format)


class PagePool:
    """A page that has a key can be found by it and shared, until it is free and is taken for something else."""

    def __init__(self, layout: CacheLayout) -> None:
        self.page_size = layout.page_size
        # Those that no request holds, taken from the end: first those without a key, then the least recently used.
        self.free = OrderedDict.fromkeys(range(layout.pages - 1, SCRATCH_PAGE, -1))
        self.holders = [0] * layout.pages
        self.keys: dict[int, bytes] = {}
        self.by_key: dict[bytes, int] = {}

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """Their pages, up to the first that is missing."""
        return [self.by_key[key] for key in takewhile(self.by_key.__contains__, keys)]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self, total: int, shared: Sequence[int] = ()) -> list[int] | None:
        """That many pages, the `shared` ones first, or None if too few are free."""
        count = total - len(shared)
        if count + sum(page in self.free for page in shared) > len(self.free):
            return None
        for page in shared:
            self.free.pop(page, None)
        fresh = [self.free.popitem()[0] for _ in range(count)]
        for page in fresh:
            if page in self.keys:
                del self.by_key[self.keys.pop(page)]
        for page in (pages := [*shared, *fresh]):
            self.holders[page] += 1
        return pages

    def give_back(self, pages: list[int]) -> None:
        """From the end, so that a prompt loses its last pages first: they are of no use without those before."""
        for page in reversed(pages):
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page not in self.keys)

    def name(self, page: int, key: bytes) -> None:
        """Of two pages with the same content, the newer takes the key, since the older would be evicted sooner."""
        if (older := self.by_key.get(key)) is not None:
            del self.keys[older]
            if older in self.free:
                self.free.move_to_end(older)
        self.keys[page], self.by_key[key] = key, page

    def forget_names(self) -> None:
        self.keys.clear()
        self.by_key.clear()


class KVCache:
    """Paged keys and values, each [cells, kv heads, D] per layer.

    A pass writes past a sequence's length, and commit only moves that length, so nothing is ever undone.
    Attention reads a pass's own keys from here too, so in FP8 they are rounded alike in every kind of pass.
    """

    def __init__(self, layout: CacheLayout, layers: int, kv_heads: int, head_dim: int) -> None:
        self.entries = torch.empty(
            2 * layers, layout.cells, kv_heads, head_dim, device=layout.device, dtype=layout.cache_dtype
        )
        self.keys, self.values = self.entries[:layers].unbind(), self.entries[layers:].unbind()

    def compact(self, ops: Ops, batch: Batch, nodes: Tensor) -> None:
        """After a tree's pass, leave the cache as if the path of nodes [R, P] had been read as a chain."""
        if self.keys:
            ops.compact_pages(self.entries, batch, nodes)

    def commit(self, batch: Batch) -> None:
        """End a decode step. The `accept` op has moved the lengths, and pages need no more."""
