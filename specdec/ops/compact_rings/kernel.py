"""A program takes one head of the ring, and as large a share of the convolution's channels."""

import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.compact_pages.kernel import move_entries
from specdec.ops.launch import launcher, wait_for_inputs


@triton.jit(do_not_specialize=["slot_count", "width", "longest"], do_not_specialize_on_alignment=["slots"])
def compact_rings_kernel(
    keys: tl.tensor,
    updates: tl.tensor,
    totals: tl.tensor,
    histories: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    nodes: tl.tensor,
    slot_count: int,
    width: int,
    longest: int,
    SIZE: tl.constexpr,
    HISTORY: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, head, step = tl.program_id(0), tl.program_id(2), tl.arange(0, BLOCK_P)
    node = tl.load(nodes + row * longest + step, step < longest, 0).to(tl.int32) - row * width
    start, state = tl.load(starts + row).to(tl.int32), tl.program_id(1).to(tl.int64) * slot_count + tl.load(slots + row)
    source, place = start + tl.where(step < longest, node, step), start + step
    if tl.max(source - place, 0) > 0:
        sources, places, dim = source % SIZE, place % SIZE, tl.arange(0, BLOCK_D)
        move_entries(updates + (state * HEADS + head) * (SIZE * V), sources, places, dim, V)
        move_entries(totals + (state * HEADS + head) * SIZE, sources, places, tl.arange(0, 1), 1)
        if head < KEY_HEADS:
            move_entries(keys + (state * KEY_HEADS + head) * (SIZE * K), sources, places, dim, K)
        channel = head * BLOCK_C + tl.arange(0, BLOCK_C)
        move_entries(histories + state * (HISTORY * CHANNELS), source % HISTORY, place % HISTORY, channel, CHANNELS)


def compact_rings(
    keys: Tensor, updates: Tensor, totals: Tensor, histories: Tensor, batch: Batch, nodes: Tensor
) -> None:
    rings = keys, updates, totals, histories
    assert all(ring.is_contiguous() for ring in rings), "the rings are dense"
    (layers, slots, key_heads, size, key_dim), (heads, _, value_dim) = keys.shape, updates.shape[2:]
    (rows, longest), (history, channels) = nodes.shape, histories.shape[2:]
    extents = max(16, longest), max(key_dim, value_dim), triton.cdiv(channels, heads)
    launcher(compact_rings_kernel, rows, layers, heads)(
        *rings,
        batch.slots,
        batch.starts,
        nodes.contiguous(),
        *(slots, batch.width, longest),
        *(size, history, key_heads, heads, key_dim, value_dim, channels),
        *map(triton.next_power_of_2, extents),
    )
