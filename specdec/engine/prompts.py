"""The inputs of a pass over prompts. The host works them all out, so that one copy takes them to the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from specdec.engine.scheduler import Chunk
from specdec.engine.state import SlotState
from specdec.hardware import upload_together
from specdec.ops.batch import Batch, locate


class Prompts(NamedTuple):
    batch: Batch
    tokens: Tensor  # [N]
    ending_slots: Tensor  # [E] of the prompts that end in this pass
    last_tokens: Tensor  # [E] where they end among the N


class Span(NamedTuple):
    """A row of the batch: some tokens of a slot's sequence."""

    slot: int
    start: int
    end: int


def spans_of(chunks: Sequence[Chunk]) -> list[Span]:
    return [Span(request.slot, start, end) for request, start, end in chunks]


def lay_out(state: SlotState, chunks: Sequence[Chunk], spans: Sequence[Span], endings: int) -> list[np.ndarray]:
    """What `prompts_from` takes. The tokens of `chunks` come first; any other spans and endings are padding."""
    slots, starts, ends = np.array(spans).T
    counts = ends - starts
    offsets = np.append(0, counts.cumsum())
    indices = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts)
    cells = locate(state.host_page_table, state.layout.page_size, slots.repeat(counts), indices)

    tokens, positions = np.zeros_like(indices), np.tile(indices, 1 if state.m_rope is None else (3, 1))
    ending_slots, last_tokens, offset = np.full(endings, state.padding_slot), np.zeros(endings, np.int64), 0
    for row, chunk in enumerate(chunks):
        request, start, end = chunk
        own = slice(offset, offset := offset + end - start)
        tokens[own] = request.prompt[start:end]
        if state.m_rope is not None:
            positions[:, own] = state.prompt_positions[request.slot][:, start:end]
        if chunk.is_last:  # such chunks are in front
            ending_slots[row], last_tokens[row] = request.slot, offset - 1
    return [tokens, indices, positions, cells, slots, starts, offsets, ending_slots, last_tokens]


def prompts_from(state: SlotState, parts: Sequence[Tensor], width: int) -> Prompts:
    tokens, indices, positions, cells, slots, starts, offsets, ending_slots, last_tokens = parts
    pages = state.page_table, state.layout.page_size
    batch = Batch(slots, starts, offsets, width, indices, positions, cells, *pages, is_prefill=True)
    return Prompts(batch, tokens, ending_slots, last_tokens)


def upload_prompts(state: SlotState, chunks: Sequence[Chunk]) -> Prompts:
    """Without padding."""
    arrays = lay_out(state, chunks, spans_of(chunks), endings=sum(chunk.is_last for chunk in chunks))
    return prompts_from(state, upload_together(arrays, state.device), max(end - start for _, start, end in chunks))
