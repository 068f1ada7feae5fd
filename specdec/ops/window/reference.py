import torch
from torch import Tensor

from specdec.ops.batch import Batch, Draws, Slots, Window, locate


def window(state: Slots, slots: Tensor, width: int, drafts: Tensor | None, depths: Tensor | None) -> Window:
    """`width` tokens from the anchor on for each of slots [R]: the anchor, then drafts [R, width - 1] or zeros.

    Token t is stored t cells after the anchor, and comes depths[r, t] places after it; without `depths`, t places.
    A draft outside the vocabulary is clamped into it, which makes it only one more wrong guess.
    """
    starts, steps = state.lengths[slots], torch.arange(width, device=slots.device)
    indices = (starts[:, None] + (steps if depths is None else depths)).flatten()
    cells = locate(state.page_table, state.page_size, slots[:, None], starts[:, None] + steps).flatten()
    offsets, each = torch.arange(len(slots) + 1, device=slots.device) * width, slots.repeat_interleave(width)
    positions = indices + state.shifts[each]
    batch = Batch(slots, starts, offsets, width, indices, positions, cells, state.page_table, state.page_size)

    anchors = state.tokens[slots, starts]
    drafts = slots.new_zeros(len(slots), width - 1) if drafts is None else drafts.clamp(0, state.vocab_size - 1)
    tokens = torch.cat([anchors[:, None], drafts], dim=1)
    draws = Draws(each, state.temperature[each], state.seeds[each], indices + 1)
    return Window(batch, tokens, anchors, state.temperature[slots], state.seeds[slots], draws)
