"""Causal attention whose sums depend on the query's index alone, and not on the pass that holds it.

Tiles of keys, and splits of them, begin at fixed indices. Each split is summed from nothing, and the splits are folded
first to last: by one program as it goes, or by a second kernel if each split has a program. A hidden key adds exactly
nothing. In a tree, the splits that reach into the window are read node by node, with the path laid out as a chain.
"""

import math
from itertools import count

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.attention.kernel import SMALLEST_DOT, UNBOUNDED, Launch, choose_launch
from specdec.ops.batch import Batch
from specdec.ops.card import Card, card_of
from specdec.ops.formats import Activations, InputFormat
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs
from specdec.ops.quantize.kernel import quantize

NO_PEAK = tl.constexpr(-1e30)  # finite, so that a query with no keys gives no inf - inf
COMBINED_HEADS = 4  # by one program


def first_split_keys(dim: int) -> int:
    return 128 if dim <= 64 else 256


def exact_launch(queries: int, dim: int, element_size: int, card: Card) -> Launch:
    """Tiles in which a query's scores are dealt out to threads alike, since that orders their sum.

    On Hopper those of 64 and of 128 queries are, and smaller ones are not. Other cards get a single tile.
    """
    launch = choose_launch(max(queries, 64) if card.is_hopper else 64, dim, element_size, card)
    return launch if launch.queries == 64 else launch._replace(registers=None)  # too few for a second set of sums


@triton.jit
def split_start(split: tl.tensor, SPLIT_KEYS: tl.constexpr) -> tl.tensor:
    """Splits double in length after every eight, so that a long sequence has few."""
    return (((8 + split % 8) << (split // 8)) - 8) * SPLIT_KEYS


@triton.jit
def split_of(key: tl.tensor, SPLIT_KEYS: tl.constexpr) -> tl.tensor:
    """A float's exponent counts the doublings, and the next three bits the splits since."""
    return ((key // SPLIT_KEYS + 8).to(tl.float32).to(tl.int32, bitcast=True) >> 20) - 8 * 130


@triton.jit
def no_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each query: its largest score, the total of its weights, and its weighted values."""
    return tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def fold(
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_weighted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sums so far, with those of the next split. If either is `no_sums`, the other comes back unrounded."""
    new_peak = tl.maximum(peak, next_peak)
    decay, share = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    weighted = tl.fma(weighted, decay[:, None], next_weighted * share[:, None])
    return new_peak, tl.fma(total, decay, next_total * share), weighted


@triton.jit
def finish(total: tl.tensor, weighted: tl.tensor, gate: tl.tensor, gate_at: tl.tensor, present: tl.tensor) -> tl.tensor:
    result = weighted * tl.div_rn(1.0, tl.maximum(total, 1e-30))[:, None]
    if gate is not None:
        result *= tl.sigmoid(tl.load(gate + gate_at, present, 0.0).to(tl.float32))
    return result


@triton.jit(
    do_not_specialize=["table_stride", "behind", "splits", "tree_width"],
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
    path_cells: tl.tensor,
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
    tree_width: int,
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
    """With `split_peaks`, a program takes one split and `out` its weighted values. Without, it takes them all.

    With `path_cells`, each node of a tree is a row, for the splits that a launch without them leaves out.
    """
    wait_for_inputs()
    row, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    first_query, split = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_Q, tl.program_id(2)
    if path_cells is None:
        start = tl.load(starts + row).to(tl.int32)
        offset = tl.load(offsets + row)
        length = start + (tl.load(offsets + row + 1) - offset).to(tl.int32)
        idle = (tree_width > 0) & (split >= split_of(start, SPLIT_KEYS))
    else:
        offset, row = row.to(tl.int64), row // tree_width
        start, cached = tl.load(indices + offset).to(tl.int32), tl.load(starts + row).to(tl.int32)
        length, idle = start + 1, False
        split += split_of(cached, SPLIT_KEYS)
    pages = page_table + tl.load(slots + row) * table_stride

    # The tile's queries have indices from `earliest` to `latest`, and see keys in [begin, end).
    earliest = start + tl.where(tree_width > 0, 0, first_query // GROUP)
    latest = tl.minimum(start + (first_query + BLOCK_Q - 1) // GROUP, length - 1)
    begin, end = tl.maximum(earliest - behind, split_start(split, SPLIT_KEYS)), latest + 1
    if split_peaks is not None:
        end = tl.minimum(end, split_start(split + 1, SPLIT_KEYS))
    if (first_query >= (length - start) * GROUP) | (split_start(split, SPLIT_KEYS) > latest) | idle:
        return

    packed = first_query + tl.arange(0, BLOCK_Q)
    token, head, present = offset + packed // GROUP, kv_head * GROUP + packed % GROUP, packed // GROUP < length - start
    channel, in_tile = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_K)
    is_query = present[:, None] & (channel < DIM)
    query = tl.load(q + (token * q_stride + head * q_head_stride)[:, None] + channel, is_query, 0.0)
    index = tl.load(indices + token, present, 0).to(tl.int32)

    peak, total, weighted = no_sums(BLOCK_Q, BLOCK_D)
    folded_peak, folded_total, folded = no_sums(BLOCK_Q, BLOCK_D)
    # At least one tile, even if it is hidden: for a loop that may be skipped, the assembler serializes the products.
    end_tile = tl.cdiv(end, BLOCK_K)
    for tile in range(tl.minimum(begin // BLOCK_K, end_tile - 1), end_tile):
        first_key = tile * BLOCK_K
        if split_peaks is None:  # noqa: SIM102 (this test is made when compiling, and the next when running)
            if first_key == split_start(split_of(first_key, SPLIT_KEYS), SPLIT_KEYS):
                folded_peak, folded_total, folded = fold(folded_peak, folded_total, folded, peak, total, weighted)
                peak, total, weighted = no_sums(BLOCK_Q, BLOCK_D)

        cell = tl.load(pages + first_key // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + first_key % PAGE_SIZE
        written, cells = in_tile < length - first_key, in_tile
        if path_cells is not None:
            depth = first_key + in_tile - cached
            on_path = tl.load(path_cells + offset * tree_width + depth, (depth >= 0) & written, 0)
            cells = tl.where(depth < 0, in_tile, on_path - cell)
        elements = (cells[:, None] * KV_HEADS + kv_head) * DIM + channel
        is_key = written[:, None] & (channel < DIM)  # a weight of 0 would not hide a NaN
        key = tl.load(keys + cell * (KV_HEADS * DIM) + elements, is_key, 0.0).to(query.dtype)
        value = tl.load(values + cell * (KV_HEADS * DIM) + elements, is_key, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if (first_key < latest - behind) | (first_key + BLOCK_K > earliest + 1):
            query_at = (index - first_key)[:, None]
            scores = tl.where((in_tile <= query_at) & (in_tile >= query_at - behind), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(tl.fma(scores, SCALE, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        total = tl.fma(total, decay, tl.sum(weights, 1))
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak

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
) -> None:
    wait_for_inputs()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    out_head, channel = token * HEADS + head, tl.arange(0, BLOCK_D)[None, :]
    reached = split_of(tl.load(indices + token).to(tl.int32), SPLIT_KEYS) + 1
    peak, total, weighted = no_sums(BLOCK_H, BLOCK_D)
    for first in range(0, reached, 8):
        for step in tl.static_range(8):  # so that their loads are under way together
            part, written = out_head * splits + first + step, (head < HEADS) & (first + step < reached)
            next_peak = tl.load(split_peaks + part, written, NO_PEAK)
            next_total = tl.load(split_totals + part, written, 0.0)
            next_weighted = tl.load(split_outs + part[:, None] * DIM + channel, written[:, None] & (channel < DIM), 0.0)
            peak, total, weighted = fold(peak, total, weighted, next_peak, next_total, next_weighted)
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
    q, page_table, indices = dense_rows(q), dense_rows(batch.page_table), batch.indices.contiguous()
    gate = None if gate is None else dense_rows(gate)
    gate_strides = (0, 0) if gate is None else gate.stride()[:2]
    tokens, heads, dim = q.shape
    rows, kv_heads, is_tree = len(batch.slots), keys.shape[1], batch.ancestors is not None
    group, block_d, split_keys = (
        heads // kv_heads,
        max(SMALLEST_DOT, triton.next_power_of_2(dim)),
        first_split_keys(dim),
    )
    capacity = page_table.shape[1] * batch.page_size
    splits = next(split for split in count(1) if split_start.fn(split, split_keys) >= capacity)

    def run(rows: int, width: int, programs: int, *own: Tensor | None) -> None:
        """`own` are the kernel's arguments from `gate` to `path_cells`."""
        launch = exact_launch(width * group, dim, q.element_size(), card_of(q.device))
        assert batch.page_size % launch.keys == split_keys % launch.keys == 0, "pages and splits hold whole tiles"
        grid = rows * kv_heads, triton.cdiv(width * group, launch.queries), programs
        launcher(exact_attention_kernel, *grid, fuses=False)(
            *(q, keys, values, *own),
            *(batch.slots.contiguous(), batch.starts.contiguous(), batch.offsets.contiguous(), indices, page_table),
            *(*q.stride()[:2], *gate_strides, page_table.stride(0)),
            UNBOUNDED if window is None else min(window - 1, UNBOUNDED),
            splits,
            batch.width if is_tree else 0,
            SCALE=math.log2(math.e) / math.sqrt(dim),  # the softmax runs in base 2
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            PAGE_SIZE=batch.page_size,
            SPLIT_KEYS=split_keys,
            BLOCK_Q=launch.queries,
            BLOCK_K=launch.keys,
            BLOCK_D=block_d,
            num_warps=launch.warps,
            num_stages=launch.stages,
            maxnreg=launch.registers if programs > 1 else None,
        )

    out = q.new_empty(tokens, heads * dim)
    launch = exact_launch(batch.width * group, dim, q.element_size(), card_of(q.device))
    if not is_tree and fills_the_gpu(rows * kv_heads * triton.cdiv(batch.width * group, launch.queries), launch):
        run(rows, batch.width, 1, gate, out, None, None, None)
        return quantize(out, into)

    parts = [q.new_empty(tokens * heads * splits, size, dtype=torch.float32) for size in (dim, 1, 1)]
    run(rows, batch.width, splits, None, *parts, None)
    if is_tree:
        run(tokens, 1, 1 + triton.cdiv(batch.width - 1, split_keys), None, *parts, batch.path_cells)
    launcher(exact_combine_kernel, tokens, triton.cdiv(heads, COMBINED_HEADS), fuses=False)(
        *parts, indices, gate, out, *gate_strides, splits, heads, dim, split_keys, COMBINED_HEADS, block_d
    )
    return quantize(out, into)


def fills_the_gpu(programs: int, launch: Launch) -> bool:
    return 2 * programs > launch.programs
