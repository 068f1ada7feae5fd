from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specdec.cache.pages import SCRATCH_PAGE, CacheLayout
from specdec.engine.request import Request
from specdec.engine.scheduler import Chunk
from specdec.hardware import upload
from specdec.ops.batch import Batch, Slots, Window, locate
from specdec.ops.tree import Tree
from specdec.sampling.sampler import Sampler
from specdec.targets.vision import MRopeTower


class SlotState:
    """The device's side of every request, by slot. Steps advance it without the host.

    Under M-RoPE, an image takes fewer positions than cache cells. After the prompt, the gap is a constant shift.
    """

    def __init__(self, layout: CacheLayout, vocab_size: int, sampler: Sampler, m_rope: MRopeTower | None) -> None:
        self.layout, self.device, self.ops = layout, layout.device, sampler.ops
        self.m_rope = m_rope
        self.prompt_positions: dict[int, np.ndarray] = {}  # [3, L] by slot, under M-RoPE
        with layout.device:
            self.page_table = torch.full((layout.slots, layout.pages_per_slot), SCRATCH_PAGE)
            self.tokens = torch.zeros(layout.slots, layout.pages_per_slot * layout.page_size, dtype=torch.int64)
            self.counters = torch.zeros(2, layout.slots, dtype=torch.int64)
            self.shifts = torch.zeros(layout.slots, dtype=torch.int64)
            self.stops = torch.zeros(layout.slots, vocab_size, dtype=torch.bool)
        self.lengths, self.budgets = self.counters  # the anchor's index, and the tokens still allowed
        by_slot = self.tokens, self.lengths, self.shifts, sampler.temperature, sampler.seeds, self.page_table
        self.tables = Slots(*by_slot, layout.page_size, vocab_size)

    @property
    def padding_slot(self) -> int:
        """It has no budget and only the scratch page, so its rows change nothing."""
        return self.layout.slots - 1

    def admit(self, slots: Tensor, requests: Sequence[Request]) -> None:
        table = np.full((len(requests), self.layout.pages_per_slot), SCRATCH_PAGE)
        for row, request in zip(table, requests, strict=True):
            row[: len(request.pages)] = request.pages
        self.page_table[slots] = upload(table, self.device)
        # The prompt's last token stands as the anchor, so that the first token is accepted like any other.
        self.counters[:, slots] = upload([(len(r.prompt) - 1, r.budget) for r in requests], self.device).T
        self.stops.index_fill_(0, slots, False)
        stops = [r.slot * self.stops.shape[1] + token for r in requests for token in r.stop_ids]
        self.stops.view(-1).index_fill_(0, upload(stops, self.device), True)
        for request in requests:  # no pass reads these, but penalties and lookups do
            if cached := request.output.cached_tokens:
                self.tokens[request.slot, :cached] = upload(np.array(request.prompt[:cached]), self.device)
        if self.m_rope is not None:
            positions, shifts = zip(*(self.m_rope.positions(r.prompt, [*(r.tiles or ())]) for r in requests))
            self.prompt_positions.update(zip((request.slot for request in requests), positions))
            self.shifts[slots] = upload(shifts, self.device)

    def window(self, slots: Tensor, width: int, drafts: Tensor | None = None) -> Window:
        """A chain of `width` tokens from each slot's anchor on."""
        return self.ops.window(self.tables, slots, width, drafts, None)

    def tree_window(self, slots: Tensor, tree: Tree) -> Window:
        window = self.ops.window(self.tables, slots, tree.depths.shape[1], tree.drafts, tree.depths)
        window.batch.ancestors = tree.ancestors
        return window

    def prompt_batch(self, chunks: Sequence[Chunk]) -> tuple[Batch, Tensor]:
        """The batch and the tokens of `chunks`, which also join their slots' sequences."""
        slots, starts, ends = np.array([(chunk.request.slot, chunk.start, chunk.end) for chunk in chunks]).T
        counts = ends - starts
        offsets = np.append(0, counts.cumsum())
        indices = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts)
        ids = np.concatenate([request.prompt[start:end] for request, start, end in chunks])
        parts = [ids, indices, slots.repeat(counts), slots, starts, offsets]
        uploaded = upload(np.concatenate(parts), self.device).split([len(part) for part in parts])
        tokens, index, owner, *rows = uploaded
        self.tokens[owner, index] = tokens
        pages, width = (self.page_table, self.layout.page_size), int(counts.max())
        cells, positions = locate(*pages, owner, index), index
        if self.m_rope is not None:
            pieces = [self.prompt_positions[request.slot][:, start:end] for request, start, end in chunks]
            positions = upload(np.concatenate(pieces, axis=1), self.device)
        return Batch(rows[0], rows[1], rows[2], width, index, positions, cells, *pages, is_prefill=True), tokens
