"""Causal attention whose sums depend on the query's index alone, and not on the pass that holds it.

Tiles of keys, and splits of them, begin at fixed indices. Each split is summed from nothing, and the splits are folded
first to last: by one program as it goes, or by a second kernel if each split has a program. A hidden key adds exactly
nothing. In a tree, the second kernel first reads the tiles that reach into the window.
"""

import math
from itertools import count

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.attention.exact_tree import exact_node_kernel, path_cells
from specdec.ops.attention.kernel import SMALLEST_DOT, UNBOUNDED, Launch, choose_launch
from specdec.ops.attention.sums import (
    add_tile,
    finish,
    fold,
    fold_splits,
    no_sums,
    split_of,
    split_start,
    splits_at_once,
)
from specdec.ops.batch import Batch
from specdec.ops.card import Card, card_of
from specdec.ops.formats import Activations, InputFormat
from specdec.ops.launch import dense_rows, launch_next, launcher, wait_for_inputs
from specdec.ops.quantize.kernel import quantize

COMBINED_CHANNELS = 128  # by one warp
MOST_REGISTERS = 255
COMBINE_REGISTERS = 128  # left alone, the assembler takes so few that the splits' loads wait for each other


def first_split_keys(dim: int) -> int:
    return 256 if dim <= 64 else 512


def exact_launch(queries: int, dim: int, element_size: int, card: Card) -> Launch:
    """Tiles in which a query's scores are dealt out to threads alike, since that orders their sum.

    On Hopper those of 64 and of 128 queries are, and smaller ones are not. Other cards get a single tile.
    """
    return choose_launch(max(queries, 64) if card.is_hopper else 64, dim, element_size, card)


@triton.jit(
    do_not_specialize=["table_stride", "behind", "splits", "is_tree"],
    do_not_specialize_on_alignment=["slots", "starts", "offsets", "indices", "page_table"],
)
def exact_attention_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    split_peaks: tl.tensor,
    split_totals: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    page_table: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    gate_stride: int,
    gate_head_stride: int,
    table_stride: int,
    behind: int,
    splits: int,
    is_tree: int,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """With `split_peaks`, a program takes one split and `out` its weighted values. Without, it takes them all."""
    launch_next()
    row, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    first_query, split = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_Q, tl.program_id(2)
    start = tl.load(starts + row).to(tl.int32)
    offset = tl.load(offsets + row)
    length = start + (tl.load(offsets + row + 1) - offset).to(tl.int32)
    pages = page_table + tl.load(slots + row) * table_stride

    # The tile's queries have indices from `earliest` to `latest`, and see keys in [begin, end).
    earliest = start + first_query // GROUP
    latest = tl.minimum(start + (first_query + BLOCK_Q - 1) // GROUP, length - 1)
    end = latest + 1
    if split_peaks is not None:
        earliest, end = tl.where(is_tree > 0, start, earliest), tl.where(is_tree > 0, start // BLOCK_K * BLOCK_K, end)
        end = tl.minimum(end, split_start(split + 1, SPLIT_KEYS))
    begin = tl.maximum(earliest - behind, split_start(split, SPLIT_KEYS))
    if (first_query >= (length - start) * GROUP) | (split_start(split, SPLIT_KEYS) >= end):
        if tl.program_id(0) + tl.program_id(1) + split == 0:  # the others make room
            wait_for_inputs()
        return

    packed = first_query + tl.arange(0, BLOCK_Q)
    token, head, present = offset + packed // GROUP, kv_head * GROUP + packed % GROUP, packed // GROUP < length - start
    channel, in_tile = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_K)
    is_query, index = present[:, None] & (channel < DIM), start + packed // GROUP
    if split_peaks is not None:
        index = tl.load(indices + token, present, 0).to(tl.int32)
    wait_for_inputs()
    query = tl.load(q + (token * q_stride + head * q_head_stride)[:, None] + channel, is_query, 0.0)

    peak, total, weighted = no_sums(BLOCK_Q, BLOCK_D)
    folded_peak, folded_total, folded = no_sums(BLOCK_Q, BLOCK_D)
    next_split = split_of(begin, SPLIT_KEYS) + 1
    split_end, end_tile = split_start(next_split, SPLIT_KEYS), tl.cdiv(end, BLOCK_K)
    elements = (in_tile[:, None] * KV_HEADS + kv_head) * DIM + channel
    # At least one tile, even if it is hidden: for a loop that may be skipped, the assembler serializes the products.
    for tile in range(tl.minimum(begin // BLOCK_K, end_tile - 1), end_tile):
        first_key = tile * BLOCK_K
        if split_peaks is None:  # noqa: SIM102 (this test is made when compiling, and the next when running)
            if first_key == split_end:
                folded_peak, folded_total, folded = fold(folded_peak, folded_total, folded, peak, total, weighted)
                peak, total, weighted = no_sums(BLOCK_Q, BLOCK_D)
                next_split += 1
                split_end = split_start(next_split, SPLIT_KEYS)

        cell = tl.load(pages + first_key // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + first_key % PAGE_SIZE
        is_key = (in_tile < length - first_key)[:, None] & (channel < DIM)  # a weight of 0 would not hide a NaN
        key = tl.load(keys + cell * (KV_HEADS * DIM) + elements, is_key, 0.0)
        value = tl.load(values + cell * (KV_HEADS * DIM) + elements, is_key, 0.0)
        hides, query_at = (first_key < latest - behind) | (first_key + BLOCK_K > earliest + 1), index - first_key
        peak, total, weighted = add_tile(
            peak, total, weighted, query, key, value, hides, query_at[:, None], behind, SCALE
        )

    out_head = token * (KV_HEADS * GROUP) + head
    if split_peaks is None:
        _, total, weighted = fold(folded_peak, folded_total, folded, peak, total, weighted)
        gate_at = (token * gate_stride + head * gate_head_stride)[:, None] + channel
        tl.store(out + out_head[:, None] * DIM + channel, finish(total, weighted, gate, gate_at, is_query), is_query)
    else:
        part = out_head * splits + split
        tl.store(out + part[:, None] * DIM + channel, weighted, is_query)
        tl.store(split_peaks + part, peak, present)
        tl.store(split_totals + part, total, present)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["indices"])
def exact_combine_kernel(
    split_outs: tl.tensor,
    split_peaks: tl.tensor,
    split_totals: tl.tensor,
    indices: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    gate_stride: int,
    gate_head_stride: int,
    splits: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    launch_next()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    out_head, channel = token * HEADS + tl.minimum(head, HEADS - 1), tl.arange(0, BLOCK_D)[None, :]
    reached = split_of(tl.load(indices + token).to(tl.int32), SPLIT_KEYS) + 1
    wait_for_inputs()
    _, total, weighted = fold_splits(
        split_outs, split_peaks, split_totals, out_head * splits, reached, DIM, BLOCK_D, AT_ONCE
    )
    present = (head < HEADS)[:, None] & (channel < DIM)
    gate_at = (token * gate_stride + head * gate_head_stride)[:, None] + channel
    tl.store(out + out_head[:, None] * DIM + channel, finish(total, weighted, gate, gate_at, present), present)


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    causal: bool,
    window: int | None,
    gate: Tensor | None = None,
    into: InputFormat | None = None,
) -> Activations:
    assert causal and keys.is_contiguous() and values.is_contiguous(), "a target's attention, over a dense cache"
    q, page_table, gate = dense_rows(q), dense_rows(batch.page_table), None if gate is None else dense_rows(gate)
    slots, starts, offsets, indices = (
        x.contiguous() for x in (batch.slots, batch.starts, batch.offsets, batch.indices)
    )
    (tokens, heads, dim), kv_heads, is_tree = q.shape, keys.shape[1], batch.ancestors is not None
    group, block_d, card = heads // kv_heads, max(SMALLEST_DOT, triton.next_power_of_2(dim)), card_of(q.device)
    gate_strides = (0, 0) if gate is None else gate.stride()[:2]
    behind = UNBOUNDED if window is None else min(window - 1, UNBOUNDED)
    capacity, split_keys = page_table.shape[1] * batch.page_size, first_split_keys(dim)
    splits = next(split for split in count(1) if split_start.fn(split, split_keys) >= capacity)
    launch = exact_launch(batch.width * group, dim, q.element_size(), card)
    assert batch.page_size % launch.keys == split_keys % launch.keys == 0, "pages and splits hold whole tiles"
    scale = math.log2(math.e) / math.sqrt(dim)  # the softmax runs in base 2
    grid = len(slots) * kv_heads, triton.cdiv(batch.width * group, launch.queries)

    def read_tiles(programs: int, *results: Tensor | None) -> None:
        launcher(exact_attention_kernel, *grid, programs, fuses=False)(
            *(q, keys, values, *results, slots, starts, offsets, indices, page_table),
            *(*q.stride()[:2], *gate_strides, page_table.stride(0), behind, splits, int(is_tree)),
            *(scale, kv_heads, group, dim, batch.page_size, split_keys, launch.queries, launch.keys, block_d),
            num_warps=launch.warps,
            num_stages=launch.stages,
            maxnreg=launch.registers,
        )

    out = q.new_empty(tokens, heads * dim)
    if not is_tree and needs_no_splits(math.prod(grid), batch.width * group, dim, launch):
        read_tiles(1, gate, out, None, None)
        return quantize(out, into)

    if is_tree and "path_cells" not in vars(batch):  # once for all layers, and in one launch where PyTorch takes eight
        batch.path_cells = path_cells(batch)
    stored = [q.new_empty(tokens * heads * splits, size, dtype=torch.float32) for size in (dim, 1, 1)]
    read_tiles(splits, None, *stored)
    if is_tree:
        node = exact_launch(1, dim, q.element_size(), card)
        block_h = min(node.queries, triton.next_power_of_2(group))
        launcher(exact_node_kernel, tokens * kv_heads, triton.cdiv(group, node.queries), fuses=False)(
            *(q, keys, values, gate, out, *stored, batch.path_cells, starts, indices),
            *(*q.stride()[:2], *gate_strides, behind, splits, batch.width),
            *(scale, kv_heads, group, dim, split_keys, node.queries, node.keys, block_d, block_h),
            splits_at_once(block_h, block_d, node.warps),
            num_warps=node.warps,
            num_stages=1,
            maxnreg=node.registers or MOST_REGISTERS,
        )
    else:
        block_h, warps = max(1, COMBINED_CHANNELS // block_d), max(1, block_d // COMBINED_CHANNELS)
        launcher(exact_combine_kernel, tokens, triton.cdiv(heads, block_h), fuses=False)(
            *(*stored, indices, gate, out, *gate_strides, splits, heads, dim, split_keys, block_h, block_d),
            splits_at_once(block_h, block_d, warps),
            num_warps=warps,
            maxnreg=COMBINE_REGISTERS,
        )
    return quantize(out, into)


def needs_no_splits(programs: int, queries: int, dim: int, launch: Launch) -> bool:
    """Whether programs should fold their own splits. The more queries a row has, the more it costs to store them."""
    if dim > 128 and queries <= 256:  # a second set of sums would spill
        return False
    return programs >= launch.programs if queries <= 16 else 2 * programs > launch.programs
