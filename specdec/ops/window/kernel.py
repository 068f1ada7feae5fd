import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.batch import Batch, Draws, Slots, Window
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs


@triton.jit(
    do_not_specialize=["width", "drafts_stride", "tokens_stride", "table_stride", "page_size", "vocab_size"],
    do_not_specialize_on_alignment=["slots", "drafts", "depths", "lengths", "slot_temperature", "slot_seeds"],
)
def window_kernel(
    slots: tl.tensor,
    drafts: tl.tensor,
    depths: tl.tensor,
    sequences: tl.tensor,
    lengths: tl.tensor,
    shifts: tl.tensor,
    slot_temperature: tl.tensor,
    slot_seeds: tl.tensor,
    page_table: tl.tensor,
    page_size: int,
    vocab_size: int,
    tokens_stride: int,
    table_stride: int,
    drafts_stride: int,
    width: int,
    starts: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    tokens: tl.tensor,
    anchors: tl.tensor,
    row_temperature: tl.tensor,
    row_seeds: tl.tensor,
    draw_slots: tl.tensor,
    draw_temperature: tl.tensor,
    draw_seeds: tl.tensor,
    draw_indices: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs(LAUNCHES_NEXT=False)
    row, step = tl.program_id(0), tl.arange(0, BLOCK)
    token, present = row * width + step, step < width
    slot = tl.load(slots + row)
    start, shift = tl.load(lengths + slot), tl.load(shifts + slot)
    temperature, seed = tl.load(slot_temperature + slot), tl.load(slot_seeds + slot)
    anchor, place = tl.load(sequences + slot * tokens_stride + start), start.to(tl.int32) + step
    page = tl.load(page_table + slot * table_stride + place // page_size, present, 0)
    index = start + (step if depths is None else tl.load(depths + token, present, 0))
    draft = tl.zeros([BLOCK], tl.int64)
    if drafts is not None:
        draft = tl.load(drafts + row * drafts_stride + step - 1, present & (step > 0), 0)

    tl.store(starts + row, start)
    tl.store(offsets, 0, row == 0)
    tl.store(offsets + row + 1, (row + 1) * width)
    tl.store(anchors + row, anchor)
    tl.store(row_temperature + row, temperature)
    tl.store(row_seeds + row, seed)
    tl.store(indices + token, index, present)
    tl.store(positions + token, index + shift, present)
    tl.store(cells + token, page * page_size + place % page_size, present)
    tl.store(tokens + token, tl.where(step == 0, anchor, tl.minimum(tl.maximum(draft, 0), vocab_size - 1)), present)
    tl.store(draw_slots + token, slot, present)
    tl.store(draw_temperature + token, temperature, present)
    tl.store(draw_seeds + token, seed, present)
    tl.store(draw_indices + token, index + 1, present)


def window(state: Slots, slots: Tensor, width: int, drafts: Tensor | None, depths: Tensor | None) -> Window:
    slots, rows, count = slots.contiguous(), len(slots), len(slots) * width
    integers, floats = slots.new_empty, state.temperature.new_empty
    starts, offsets, places = integers(rows), integers(rows + 1), (integers(count), integers(count), integers(count))
    by_row = integers(rows, width), integers(rows), floats(rows), integers(rows)
    draws = Draws(integers(count), floats(count), integers(count), integers(count))
    drafts = None if drafts is None or width == 1 else dense_rows(drafts)
    launcher(window_kernel, rows)(
        slots,
        drafts,
        None if depths is None else depths.contiguous(),
        *state,
        state.tokens.stride(0),
        state.page_table.stride(0),
        0 if drafts is None else drafts.stride(0),
        width,
        starts,
        offsets,
        *places,
        *by_row,
        *draws,
        max(64, triton.next_power_of_2(width)),
        num_warps=2,
    )
    return Window(Batch(slots, starts, offsets, width, *places, state.page_table, state.page_size), *by_row, draws)
