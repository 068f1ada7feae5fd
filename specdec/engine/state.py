from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specdec.cache.pages import SCRATCH_PAGE, CacheLayout
from specdec.engine.request import Request
from specdec.hardware import upload, upload_together
from specdec.ops.batch import Slots, Window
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
        self.host_page_table = np.full((layout.slots, layout.pages_per_slot), SCRATCH_PAGE)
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

    def admit(self, requests: Sequence[Request]) -> Tensor:
        """Returns their slots. One upload serves all, since each costs the host as much as several launches."""
        length, vocab_size = self.tokens.shape[1], self.stops.shape[1]
        arrays = [
            *self.page_rows(requests),
            # The prompt's last token stands as the anchor, so that the first token is accepted like any other.
            np.array([(len(r.prompt) - 1, r.budget) for r in requests]).T,
            np.array([r.slot * vocab_size + token for r in requests for token in r.stop_ids], np.int64),
            np.concatenate([r.slot * length + np.arange(len(r.prompt)) for r in requests]),
            np.concatenate([request.prompt for request in requests]),
        ]
        slots, pages, counters, stops, places, prompts = upload_together(arrays, self.device)
        self.page_table.index_copy_(0, slots, pages)
        self.counters.index_copy_(1, slots, counters)
        self.stops.index_fill_(0, slots, False)
        self.stops.view(-1).index_fill_(0, stops, True)
        self.tokens.view(-1).index_copy_(0, places, prompts)
        if self.m_rope is not None:
            positions, shifts = zip(*(self.m_rope.positions(r.prompt, [*(r.tiles or ())]) for r in requests))
            self.prompt_positions.update(zip((request.slot for request in requests), positions))
            self.shifts[slots] = upload(shifts, self.device)
        return slots

    def extend_pages(self, requests: Sequence[Request]) -> None:
        self.page_table.index_copy_(0, *upload_together(self.page_rows(requests), self.device))

    def page_rows(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """Their slots, and those rows of the host's page table, which it brings up to date."""
        for request in requests:
            self.host_page_table[request.slot] = SCRATCH_PAGE
            self.host_page_table[request.slot, : len(request.pages)] = request.pages
        slots = np.array([request.slot for request in requests])
        return [slots, self.host_page_table[slots]]

    def window(self, slots: Tensor, width: int, drafts: Tensor | None = None) -> Window:
        """A chain of `width` tokens from each slot's anchor on."""
        return self.ops.window(self.tables, slots, width, drafts, None)

    def tree_window(self, slots: Tensor, tree: Tree) -> Window:
        window = self.ops.window(self.tables, slots, tree.depths.shape[1], tree.drafts, tree.depths)
        window.batch.ancestors = tree.ancestors
        return window
