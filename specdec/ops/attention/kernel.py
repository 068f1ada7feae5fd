"""Flash attention over pages, one kernel for prefill and decode.

A program takes one tile of a row's queries against one kv head. The query heads that share that head are
packed with the tokens, so its keys are read once for all of them. When that leaves too few programs to fill the
GPU, the keys are split among several, and a second kernel combines their results.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.ops.batch import Batch, lineage
from specdec.ops.card import Card, card_of
from specdec.ops.formats import FP8, Activations, InputFormat
from specdec.ops.formats_kernel import channels_per_program, new_output, store_output, warps_for, widened
from specdec.ops.launch import dense_rows, launch_next, launcher, wait_for_inputs
from specdec.ops.quantize.kernel import quantize

MAX_SPLITS = 32
MOST_FUSED_SPLITS = 4  # a token's one program is slower at more than two launches are
CHUNK = 512  # channels that one program combines and rounds to NVFP4
SMALLEST_DOT = 16
UNBOUNDED = 2**30  # further than any key, and still safe to add to an index in int32
LOG2_E = tl.constexpr(math.log2(math.e))  # the softmax runs in base 2


class Launch(NamedTuple):
    queries: int  # per tile
    keys: int  # per tile, at most
    warps: int
    stages: int  # shared between the page lookup and the load that depends on it: 3 fetch one tile ahead, 5 two
    programs: int  # how many fill the GPU
    registers: int | None = None  # per thread; left alone, the compiler takes so many that fewer programs share an SM
    keys_per_split: int = 256  # of the longest sequence; with fewer, combining costs more than splitting saves


@cache
def choose_launch(queries: int, dim: int, element_size: int, card: Card) -> Launch:
    """Settings for rows of up to `queries` packed queries: Hopper's, with tiles halved until they fit the card."""
    launch = tuned_launch(queries, dim, element_size)
    while shared_bytes(launch, dim, element_size, card) > card.shared_bytes:
        if launch.keys > SMALLEST_DOT:
            launch = launch._replace(keys=launch.keys // 2)
        elif launch.queries > SMALLEST_DOT:
            launch = launch._replace(queries=launch.queries // 2, warps=4)
        else:
            raise SpecdecError(f"Attention heads of size {dim} do not fit this GPU: use the backend 'reference'.")
    return launch


def shared_bytes(launch: Launch, dim: int, element_size: int, card: Card) -> int:
    """What Triton sets aside: the queries, their scores, the tiles of keys and values in flight, and a little more."""
    tiles = launch.stages // 2 + card.has_async_products  # such a product holds on to its tile while more arrive
    heads = launch.queries + 2 * tiles * launch.keys
    return (heads * triton.next_power_of_2(dim) + launch.queries * launch.keys) * element_size + 1024


def tuned_launch(queries: int, dim: int, element_size: int) -> Launch:
    """Each distinct tile is a compilation, so they are few."""
    small_heads, large_heads = dim <= 64, dim > 128
    if element_size == 4:  # exact float32 products bypass the tensor cores, and larger tiles would spill
        return Launch(16, 16 if large_heads else 32, 4 if small_heads else 8, 3, 256)
    if queries <= 16 or dim > 256:  # more rows of such heads would fit neither registers nor tensor memory
        return Launch(16, 64, 4, 5, 128 if large_heads else 512, 80 if small_heads else None)
    if queries <= 256:
        if small_heads:
            return Launch(64, 64, 4, 5, 256, 168, keys_per_split=384)
        return Launch(64, 32, 4, 5, 128) if large_heads else Launch(64, 64, 4, 5, 256)
    return Launch(128, 32 if large_heads else 64, 8, 5, 128, 128 if small_heads else None)


def for_fp8_cache(launch: Launch, dim: int, sequences: int) -> Launch:
    """On Hopper, such a step is limited by widening its tiles. `sequences` counts each kv head of each row."""
    if launch.queries == 16 and dim <= 64 and sequences >= launch.programs:  # lone warps pay only on a full GPU
        return launch._replace(keys=32, warps=1, registers=None)
    if launch.queries == 64 and dim == 256:  # at a byte each, twice the keys fit
        return launch._replace(keys=64, stages=7)
    return launch


@triton.jit(
    do_not_specialize=["table_stride", "behind", "ahead", "splits"],
    do_not_specialize_on_alignment=["slots", "starts", "offsets", "page_table"],
)
def attention_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    split_outs: tl.tensor,
    split_log_sums: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    page_table: tl.tensor,
    ancestors: tl.tensor,
    indices: tl.tensor,
    sinks: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    table_stride: int,
    behind: int,
    ahead: int,
    splits: int,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The query at index i sees the keys from i - behind to i + ahead, and in a tree only those of its path."""
    launch_next()
    row, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split = tl.program_id(2)
    # Late queries see the most keys, so they go first and short programs fill in at the end.
    first_query = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_Q
    pages = page_table + tl.load(slots + row) * table_stride
    start = tl.load(starts + row).to(tl.int32)
    offset = tl.load(offsets + row)
    count = (tl.load(offsets + row + 1) - offset).to(tl.int32)
    if first_query >= count * GROUP:
        if tl.program_id(0) + tl.program_id(1) + split == 0:  # the others make room
            wait_for_inputs()
        return

    packed = first_query + tl.arange(0, BLOCK_Q)
    token, head = packed // GROUP, kv_head * GROUP + packed % GROUP
    channel = tl.arange(0, BLOCK_D)[None, :]
    is_query = (token < count)[:, None] & (channel < DIM)

    # Some query of the tile sees the keys in [begin, end), and all of them see those in [common_begin, common_end).
    length = start + count
    earliest = start + first_query // GROUP
    if ancestors is not None:
        earliest = start
    latest = tl.minimum(start + (first_query + BLOCK_Q - 1) // GROUP, length - 1)
    begin, end = tl.maximum(earliest - behind, 0), tl.minimum(latest + ahead + 1, length)
    common_begin, common_end = latest - behind, tl.minimum(earliest + ahead + 1, length)
    if ancestors is not None:
        end, common_end = latest + 1, start
    tiles_per_split = tl.cdiv(tl.cdiv(end, BLOCK_K) - begin // BLOCK_K, splits)
    first_tile = begin // BLOCK_K + split * tiles_per_split
    end_tile = tl.minimum(first_tile + tiles_per_split, tl.cdiv(end, BLOCK_K))

    wait_for_inputs()
    query = tl.load(q + ((offset + token) * q_stride + head * q_head_stride)[:, None] + channel, is_query, 0.0)
    if ancestors is not None:
        path = tl.load(ancestors + offset + token, token < count, 0)
        oldest = tl.load(indices + offset + token, token < count, 0).to(tl.int32) - behind
    in_tile = tl.arange(0, BLOCK_K)
    tile_elements = (in_tile[:, None] * KV_HEADS + kv_head) * DIM + channel
    peak = tl.full([BLOCK_Q], -1e30, tl.float32)  # finite, so that a query with no keys here gives no inf - inf
    total = tl.zeros([BLOCK_Q], tl.float32)
    if sinks is not None:  # a key with a fixed score and a value of 0, which the first split reads
        sink = tl.maximum(tl.load(sinks + head).to(tl.float32) * LOG2_E, peak)
        peak, total = tl.where(split == 0, sink, peak), tl.where(split == 0, 1.0, total)
    weighted = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for tile in range(first_tile, end_tile):
        first_key = tile * BLOCK_K
        cell = tl.load(pages + first_key // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + first_key % PAGE_SIZE
        is_key = (in_tile < length - first_key)[:, None] & (channel < DIM)  # a weight of 0 would not hide a NaN
        key = widened(tl.load(keys + cell * (KV_HEADS * DIM) + tile_elements, is_key, 0.0), query.dtype)
        value = widened(tl.load(values + cell * (KV_HEADS * DIM) + tile_elements, is_key, 0.0), query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if CAP is not None:
            scores = (2 * tl.sigmoid(scores * (2 / CAP)) - 1) * CAP  # tanh, which Triton's interpreter lacks
        if (first_key < common_begin) | (first_key + BLOCK_K > common_end):
            if ancestors is None:
                query_at = (start + token - first_key)[:, None]
                last = tl.minimum(query_at + ahead, length - 1 - first_key)
                visible = (in_tile >= query_at - behind) & (in_tile <= last)
            else:
                node = first_key + in_tile - start
                bit = tl.where(node < count, tl.full([BLOCK_K], 1, tl.int64) << (node & 63).to(tl.int64), 0)
                visible = ((path[:, None] & bit != 0) | (node < 0)) & (in_tile >= (oldest - first_key)[:, None])
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    result = weighted / total[:, None]
    out_head = (offset + token) * (KV_HEADS * GROUP) + head
    if splits == 1:
        tl.store(out + out_head[:, None] * DIM + channel, result, is_query)
    else:
        part = out_head * splits + split
        tl.store(split_outs + part[:, None] * DIM + channel, result, is_query)
        tl.store(split_log_sums + part, peak + tl.log2(total), token < count)


@triton.jit(do_not_specialize=["splits"])
def combine_kernel(
    split_outs: tl.tensor,
    split_log_sums: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    gate_stride: int,
    gate_head_stride: int,
    splits: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    wait_for_inputs()
    out_head = tl.program_id(0).to(tl.int64)
    split, channel = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    part = out_head * splits + split
    log_sums = tl.load(split_log_sums + part, split < splits, -float("inf"))
    results = tl.load(split_outs + part[:, None] * DIM + channel, (split < splits)[:, None] & (channel < DIM), 0.0)
    weights = tl.exp2(log_sums - tl.max(log_sums, 0))
    combined = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    if gate is not None:  # here, since attention_kernel has no registers to spare for it
        gate += out_head // HEADS * gate_stride + out_head % HEADS * gate_head_stride
        combined *= tl.sigmoid(tl.load(gate + channel, channel < DIM, 0.0).to(tl.float32))
    tl.store(out + out_head * DIM + channel, combined, channel < DIM)


@triton.jit(do_not_specialize=["splits"])
def combine_quantized_kernel(
    whole: tl.tensor,
    split_outs: tl.tensor,
    split_log_sums: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    gate_stride: int,
    gate_head_stride: int,
    splits: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    scales: tl.tensor,
    fp4_scale: tl.tensor = None,
) -> None:
    """As combine_kernel, but across a token's heads, which share their scale. With one split the input is `whole`."""
    wait_for_inputs()
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    channel = first + tl.arange(0, BLOCK)
    head, within, present = channel // DIM, channel % DIM, channel < HEADS * DIM
    if splits == 1:
        combined = tl.load(whole + token * (HEADS * DIM) + channel, present, 0.0).to(tl.float32)
    else:
        peak = tl.full([BLOCK], -float("inf"), tl.float32)
        total, combined = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for split in tl.range(splits, loop_unroll_factor=4):
            part = (token * HEADS + head) * splits + split
            log_sum = tl.load(split_log_sums + part, present, 0.0)
            new_peak = tl.maximum(peak, log_sum)
            decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
            combined = combined * decay + weight * tl.load(split_outs + part * DIM + within, present, 0.0)
            peak, total = new_peak, total * decay + weight
        combined /= total
    if gate is not None:
        gates = tl.load(gate + token * gate_stride + head * gate_head_stride + within, present, 0.0)
        combined *= tl.sigmoid(gates.to(tl.float32))
    store_output(combined.to(whole.dtype.element_ty), token, first, HEADS * DIM, out, scales, fp4_scale)


def tree_arguments(batch: Batch, window: int | None) -> tuple[Tensor | None, Tensor | None]:
    """The ancestors and the indices. A sliding window that is shorter than a path drops the furthest ancestors."""
    if (ancestors := batch.ancestors) is None:
        return None, None
    if window is not None and window < batch.width:
        indices, nodes = batch.indices.view_as(ancestors), torch.arange(batch.width, device=ancestors.device)
        near = lineage(ancestors) & (indices[:, :, None] - indices[:, None] < window)
        ancestors = (near.long() << nodes).sum(dim=2)
    return ancestors.contiguous(), batch.indices.contiguous()


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    causal: bool,
    window: int | None,
    gate: Tensor | None = None,
    into: InputFormat | None = None,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Activations:
    assert keys.is_contiguous() and values.is_contiguous(), "the cache is dense"
    assert batch.page_size >= 16 and batch.page_size.bit_count() == 1, "a page holds whole tiles of keys"
    q, page_table = dense_rows(q), dense_rows(batch.page_table)
    tokens, heads, dim = q.shape
    rows, kv_heads = batch.slots.shape[0], keys.shape[1]
    group = heads // kv_heads
    card = card_of(q.device)
    launch = choose_launch(batch.width * group, dim, q.element_size(), card)
    if card.is_hopper and keys.dtype == FP8 and q.element_size() == 2:
        launch = for_fp8_cache(launch, dim, rows * kv_heads)
    block_k = min(launch.keys, batch.page_size)
    block_d = max(SMALLEST_DOT, triton.next_power_of_2(dim))
    query_tiles = triton.cdiv(batch.width * group, launch.queries)
    most_splits = min(page_table.shape[1] * batch.page_size // launch.keys_per_split, MAX_SPLITS)
    splits = max(1, min(launch.programs // (rows * kv_heads * query_tiles), most_splits))
    behind = UNBOUNDED if window is None else min(window - 1, UNBOUNDED)
    scale = scale or dim**-0.5

    out = q.new_empty(tokens, heads * dim)
    parts = tokens * heads * splits if splits > 1 else 0
    split_outs = q.new_empty(parts, dim, dtype=torch.float32)
    split_log_sums = q.new_empty(parts, dtype=torch.float32)
    launcher(attention_kernel, rows * kv_heads, query_tiles, splits)(
        q,
        keys,
        values,
        out,
        split_outs,
        split_log_sums,
        batch.slots.contiguous(),
        batch.starts.contiguous(),
        batch.offsets.contiguous(),
        page_table,
        *tree_arguments(batch, window),
        None if sinks is None else sinks.contiguous(),
        q.stride(0),
        q.stride(1),
        page_table.stride(0),
        behind,
        0 if causal else behind,
        splits,
        SCALE=LOG2_E.value * scale,
        CAP=cap / scale if cap else None,  # of the scores before they are scaled
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PAGE_SIZE=batch.page_size,
        BLOCK_Q=launch.queries,
        BLOCK_K=block_k,
        BLOCK_D=block_d,
        num_warps=launch.warps,
        num_stages=launch.stages,
        maxnreg=launch.registers,
    )
    if into is not None and splits <= MOST_FUSED_SPLITS:
        gate, width = None if gate is None else dense_rows(gate), heads * dim
        rounded, block = new_output(q, tokens, width, into), channels_per_program(width, CHUNK, into)
        row_sizes = *((0, 0) if gate is None else gate.stride()[:2]), splits, heads, dim, block
        launcher(combine_quantized_kernel, tokens, triton.cdiv(width, block))(
            out,
            split_outs,
            split_log_sums,
            gate,
            rounded.pointer,
            *row_sizes,
            **rounded.options,
            num_warps=warps_for(2 * block),
        )
        return rounded.result
    if splits > 1:
        gate = None if gate is None else dense_rows(gate)
        block_s = 4 if splits <= 4 else 16 if splits <= 16 else MAX_SPLITS
        sizes = *((0, 0) if gate is None else gate.stride()[:2]), splits, heads, dim, block_s, block_d
        launcher(combine_kernel, tokens * heads)(
            split_outs, split_log_sums, gate, out, *sizes, num_warps=max(1, block_s * block_d // 1024)
        )
    elif gate is not None:  # a batch that needs no splits is too large to notice these launches
        out *= gate.sigmoid().flatten(1)
    return quantize(out, into)
