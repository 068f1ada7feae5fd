"""The `Attend`s of decoding, for rows that follow the context in the cache: one after another, or as a tree."""

from dataclasses import replace

import torch
from torch import Tensor

from specdec.cache.pages import KVCache
from specdec.layers.attention import Attention, PagedAttention
from specdec.layers.rotary import Rotary
from specdec.ops.batch import Batch, locate
from specdec.ops.table import Ops


def chain_attention(ops: Ops, cache: KVCache, rotary: Rotary, batch: Batch, rounds: int) -> list[PagedAttention]:
    """One for each round, of one row a request. The first is that of the position before `batch` starts."""
    slots, pages = batch.slots, (batch.page_table, batch.page_size)
    indices = (batch.starts - 1).clamp(min=0) + torch.arange(rounds, device=slots.device)[:, None]  # [rounds, R]
    cells, rotations = locate(*pages, slots, indices), rotary(indices.flatten(), ops).unflatten(0, indices.shape)
    offsets = torch.arange(len(slots) + 1, device=slots.device)
    return [
        PagedAttention(ops, cache, Batch(slots, at, offsets, 1, at, at, cell, *pages), rotation)
        for at, cell, rotation in zip(indices, cells, rotations, strict=True)
    ]


class BeamAttention:
    """The anchor's row and then each depth's beam take one cell after another. A row sees only its ancestors."""

    def __init__(self, ops: Ops, cache: KVCache, rotary: Rotary, batch: Batch, depth: int, width: int) -> None:
        self.ops, self.cache, self.batch = ops, cache, replace(batch, starts=(batch.starts - 1).clamp(min=0))
        row, first = torch.arange(1 + width * (depth - 1), device=batch.starts.device), self.batch.starts[:, None]
        self.cells = locate(batch.page_table, batch.page_size, batch.slots[:, None], first + row)  # [R, all rows]
        self.indices, self.bits = first + (row + width - 1) // width, 1 << row
        self.rotation = rotary(self.indices.flatten(), ops).unflatten(0, self.indices.shape)
        self.ancestors, self.beam = torch.ones_like(first), slice(0, 1)  # [R, rows so far], and the newest of them
        self.queries: dict[int, Tensor] = {}  # by layer, [R, rows so far, heads, D]

    def deepen(self, parents: Tensor) -> None:
        """The next beam follows parents [R, width] of the present one."""
        inherited = self.ancestors[:, self.beam].gather(1, parents)
        self.beam = slice(self.beam.stop, self.beam.stop + parents.shape[1])
        self.ancestors = torch.cat([self.ancestors, inherited | self.bits[self.beam]], dim=1)

    def __call__(self, layer: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (requests, rows), index = self.ancestors.shape, layer.index
        beam = replace(self.batch, cells=self.cells[:, self.beam].flatten())
        q = PagedAttention(self.ops, self.cache, beam, self.rotation[:, self.beam].flatten(0, 1)).write(layer, q, k, v)
        # The op masks by ancestors only among its own queries, so it gets those of earlier depths again.
        q = q.unflatten(0, (requests, -1))
        self.queries[index] = q = torch.cat([self.queries[index], q], dim=1) if index in self.queries else q
        offsets, indices = torch.arange(0, requests * rows + 1, rows, device=q.device), self.indices[:, :rows].flatten()
        tree = replace(self.batch, offsets=offsets, width=rows, indices=indices, ancestors=self.ancestors)
        keys, values = self.cache.keys[index], self.cache.values[index]
        out = self.ops.attention(q.flatten(0, 1), keys, values, tree, layer.causal, layer.window)
        return out.unflatten(0, (requests, rows))[:, self.beam].flatten(0, 1)
