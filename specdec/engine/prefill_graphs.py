"""The target's pass over short prompts as CUDA graphs, since launching its kernels takes longer than running them."""

from dataclasses import replace

import torch
from torch import Tensor

from specdec.cache.pages import SCRATCH_PAGE
from specdec.engine.launchers import GraphLauncher
from specdec.engine.state import SlotState
from specdec.ops.batch import Batch

SIZES = (64, 128, 256, 384, 512, 768, 1024, 1536)  # in tokens; a larger pass keeps the GPU busy without a graph
MOST_ROWS = 8


class PaddedBatch:
    """A batch at fixed addresses. Spare rows are empty, and a last row in the padding slot has the spare tokens."""

    def __init__(self, state: SlotState, rows: int, size: int) -> None:
        self.padding_slot, page_size = state.padding_slot, state.layout.page_size
        with state.device:
            slots, indices = torch.full((rows + 1,), self.padding_slot), torch.zeros(size, dtype=torch.int64)
            offsets = torch.tensor([0] * (rows + 1) + [size])
            self.scratch_cells = SCRATCH_PAGE * page_size + torch.arange(size) % page_size
        positions = indices.clone() if state.m_rope is None else indices.repeat(3, 1)
        by_token = indices, positions, self.scratch_cells.clone()
        self.batch = Batch(slots, slots * 0, offsets, size, *by_token, state.page_table, page_size, is_prefill=True)

    def fill(self, real: Batch) -> None:
        batch, rows, tokens = self.batch, len(real.slots), len(real.indices)
        batch.slots.fill_(self.padding_slot)[:rows] = real.slots
        batch.starts.zero_()[:rows] = real.starts
        batch.offsets[:-1].fill_(tokens)[: rows + 1] = real.offsets
        batch.indices[:tokens], batch.positions[..., :tokens] = real.indices, real.positions
        batch.cells[:tokens], batch.cells[tokens:] = real.cells, self.scratch_cells[: batch.width - tokens]


class PrefillGraphs:
    """One for each size, and for one request or several. Only the decoder is captured, so no drafter sees padding."""

    def __init__(self, launcher: GraphLauncher, prefill_tokens: int) -> None:
        self.launcher, self.runner = launcher, launcher.runner
        state, hidden = self.runner.state, self.runner.decoder.config.shape.hidden
        # The padding row is a sequence too, and must fit a slot's table of pages.
        fitting = [size for size in SIZES if size <= state.tokens.shape[1]]
        self.sizes = fitting[: 1 + sum(size < prefill_tokens for size in fitting)]
        self.row_counts = sorted({1, min(launcher.max_batch, MOST_ROWS)})
        self.graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, PaddedBatch]] = {}
        # All graphs share these. Results of their own would stay allocated side by side.
        widths = hidden, hidden, hidden * len(self.runner.drafter.feature_layers)
        self.embeddings, self.hidden, self.features = (
            torch.zeros(max(self.sizes, default=0), width, device=state.device, dtype=state.layout.dtype)
            for width in widths
        )

    def __call__(self, embeddings: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """As `Runner.run_target`. The results are valid until the next call."""
        tokens = len(embeddings)
        rows = next((rows for rows in self.row_counts if rows >= len(batch.slots)), None)
        size = next((size for size in self.sizes if size >= tokens), None)
        if rows is None or size is None or batch.deepstack is not None:
            return self.runner.run_target(embeddings, batch)
        graph, padded = self.graph(rows, size)
        padded.fill(batch)
        self.embeddings[:tokens] = embeddings
        graph.replay()
        return self.hidden[:tokens], self.features[:tokens]

    def prepare(self) -> None:
        for size in reversed(self.sizes):  # the largest first, so that the others fit in its memory
            for rows in self.row_counts:
                self.graph(rows, size)

    def graph(self, rows: int, size: int) -> tuple[torch.cuda.CUDAGraph, PaddedBatch]:
        if (rows, size) not in self.graphs:
            padded = PaddedBatch(self.runner.state, rows, size)  # all padding, so the capture's runs change nothing

            def run() -> None:
                results = self.runner.run_target(self.embeddings[:size], replace(padded.batch))
                self.hidden[:size], self.features[:size] = results

            self.graphs[rows, size] = self.launcher.capture(run)[0], padded
        return self.graphs[rows, size]
