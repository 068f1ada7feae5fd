import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs


@triton.jit(
    do_not_specialize=["width", "tokens_stride", "stops_stride"],
    do_not_specialize_on_alignment=["window", "picked", "slots", "tokens", "lengths", "budgets", "stops"],
)
def accept_kernel(
    window: tl.tensor,
    picked: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    budgets: tl.tensor,
    stops: tl.tensor,
    out: tl.tensor,
    width: int,
    tokens_stride: int,
    stops_stride: int,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    picks = tl.load(picked + row * width + column, column < width, 0)
    drafts = tl.load(window + row * width + column + 1, column + 1 < width, -1)  # the last pick has none to agree with
    length, budget = tl.load(lengths + slot), tl.load(budgets + slot)
    stopping = tl.load(stops + slot * stops_stride + picks, column < width, 0) != 0

    kept = tl.minimum(1 + tl.min(tl.where((drafts != picks) | stopping, column, BLOCK), 0), budget)
    is_last = column == kept - 1
    stopped = tl.max((is_last & stopping).to(tl.int32), 0) > 0
    refused = tl.max(tl.where(is_last & (drafts != picks), drafts, -1), 0)

    tl.debug_barrier()  # every thread reads the length and the budget before one of them overwrites both
    tl.store(tokens + slot * tokens_stride + length + 1 + column, picks, column < kept)
    tl.store(lengths + slot, length + kept, kept > 0)
    tl.store(budgets + slot, tl.where(stopped, 0, budget - kept), kept > 0)
    out += row * (width + 2)
    tl.store(out, kept)
    tl.store(out + 1, refused)
    tl.store(out + 2 + column, picks, column < width)


def accept(
    window: Tensor, picked: Tensor, slots: Tensor, tokens: Tensor, lengths: Tensor, budgets: Tensor, stops: Tensor
) -> Tensor:
    assert tokens.stride(1) == stops.stride(1) == 1, "the state of the slots has dense rows"
    assert lengths.is_contiguous() and budgets.is_contiguous(), "the state of the slots is updated in place"
    rows, width = window.shape
    out = picked.new_empty(rows, width + 2)
    launcher(accept_kernel, rows)(
        window.contiguous(),
        picked.contiguous(),
        slots.contiguous(),
        tokens,
        lengths,
        budgets,
        stops,
        out,
        width,
        tokens.stride(0),
        stops.stride(0),
        max(32, triton.next_power_of_2(width)),
        num_warps=1,
    )
    return out
