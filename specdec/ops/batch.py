"""The metadata of one forward pass, shared by every layer of the target and the drafter, and what a step gathers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)


@dataclass
class Batch:
    """R rows of new tokens, laid end to end as N tokens. A row belongs to one request.

    A decode step has rows of equal width; a prefill has ragged ones. All tensors are int64 and on the device.
    """

    slots: Tensor  # [R] the request slot of each row
    starts: Tensor  # [R] tokens already cached for the row
    offsets: Tensor  # [R + 1] where each row begins among the N tokens
    width: int  # tokens in the longest row
    indices: Tensor  # [N] each token's index in its sequence
    positions: Tensor  # [N] the target's rotary positions, which images can move; [3, N] for prompts under M-RoPE
    cells: Tensor  # [N] where each token lives in a paged cache: page * page_size + offset
    page_table: Tensor  # [slots, pages per slot]
    page_size: int
    is_prefill: bool = False  # whether every token is sure to be kept
    # [R, T] where the rows are trees, with bit s of [r, t] set where s is t or an ancestor of t, which comes before it.
    # A node's index then follows from its depth, and its cell from its place in the row.
    ancestors: Tensor | None = None
    # Of a prompt's image tokens under DeepStack: their places [n] among the N, and what early layers add [n, levels, H]
    deepstack: tuple[Tensor, Tensor] | None = None

    @cached_property
    def history(self) -> Tensor:
        """[R, L] the cells of each row's whole sequence. Reads the device, so it is for references only.

        Short rows repeat their last cell: what lies beyond it may be NaN, which no mask would hide.
        """
        last = self.starts + self.offsets.diff() - 1
        indices = torch.arange(int(last.max()) + 1, device=last.device).minimum(last[:, None])
        return locate(self.page_table, self.page_size, self.slots[:, None], indices)

    @cached_property
    def path_cells(self) -> Tensor:
        """[R, T, T] in trees, the cells from the anchor down to each node, and after those the row's last cell."""
        assert self.ancestors is not None
        nodes = torch.arange(self.width, device=self.cells.device)
        paths = torch.where(lineage(self.ancestors), nodes, self.width - 1).sort(dim=2).values
        return self.cells.view(-1, self.width).gather(1, paths.flatten(1)).view(paths.shape)


def lineage(ancestors: Tensor) -> Tensor:
    """The bits of ancestors [R, T] as booleans [R, T, T]."""
    return (ancestors[..., None] >> torch.arange(ancestors.shape[1], device=ancestors.device) & 1).bool()


def locate(page_table: Array, page_size: int, slots: Array, indices: Array) -> Array:
    """The cache cells that hold the tokens at `indices` of the sequences in `slots`."""
    return page_table[slots, indices // page_size] * page_size + indices % page_size


def part_of(batch: Batch, starts: Tensor, width: int) -> Batch:
    """`width` tokens from starts [R] on, in the sequences of `batch`."""
    grid = starts[:, None] + torch.arange(width, device=starts.device)
    offsets = torch.arange(0, grid.numel() + 1, width, device=starts.device)
    cells, indices = locate(batch.page_table, batch.page_size, batch.slots[:, None], grid).flatten(), grid.flatten()
    return Batch(batch.slots, starts, offsets, width, indices, indices, cells, batch.page_table, batch.page_size)


class Slots(NamedTuple):
    """What the device knows of each request: by slot, with dense rows."""

    tokens: Tensor  # [slots, L] the sequences
    lengths: Tensor  # [slots] the anchor's index
    shifts: Tensor  # [slots] a rotary position less its index, which is 0 without M-RoPE
    temperature: Tensor  # [slots]
    seeds: Tensor  # [slots]
    page_table: Tensor  # [slots, pages per slot]
    page_size: int
    vocab_size: int


class Draws(NamedTuple):
    """For the token that follows each of N tokens."""

    slots: Tensor
    temperature: Tensor
    seeds: Tensor
    indices: Tensor


class Window(NamedTuple):
    """R requests' anchors, each with the drafts that follow it."""

    batch: Batch
    tokens: Tensor  # [R, T]
    anchors: Tensor  # [R]
    temperature: Tensor  # [R]
    seeds: Tensor  # [R]
    draws: Draws
