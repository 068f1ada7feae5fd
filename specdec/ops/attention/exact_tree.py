"""The end of exact attention in a tree: the tiles that reach into the window, which differ from node to node."""

import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.attention.sums import NO_PEAK, add_tile, finish, fold_splits, no_sums, split_of, split_start
from specdec.ops.batch import Batch
from specdec.ops.launch import launch_next, launcher, wait_for_inputs
from specdec.ops.tree import MAX_NODES


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["ancestors", "indices", "cells"])
def path_cells_kernel(
    ancestors: tl.tensor, indices: tl.tensor, cells: tl.tensor, paths: tl.tensor, width: int, BLOCK: tl.constexpr
) -> None:
    wait_for_inputs(LAUNCHES_NEXT=False)
    token, node = tl.program_id(0), tl.arange(0, BLOCK)
    anchor = token // width * width
    on_path = (node < width) & (tl.load(ancestors + token) >> node.to(tl.int64) & 1 != 0)
    depth = tl.load(indices + anchor + node, on_path, -1) - tl.load(indices + anchor)
    at_depth = tl.max(tl.where(depth[None, :] == node[:, None], node[None, :], -1), 1)
    cell = tl.load(cells + anchor + tl.where(at_depth < 0, width - 1, at_depth))
    tl.store(paths + token * width + node, cell, node < width)


def path_cells(batch: Batch) -> Tensor:
    """As `Batch.path_cells`."""
    assert batch.ancestors is not None
    paths = batch.cells.new_empty(*batch.ancestors.shape, batch.width)
    by_token = batch.ancestors.contiguous(), batch.indices.contiguous(), batch.cells.contiguous()
    launcher(path_cells_kernel, batch.ancestors.numel())(*by_token, paths, batch.width, MAX_NODES)
    return paths


@triton.jit(do_not_specialize=["behind", "splits", "width"], do_not_specialize_on_alignment=["starts", "indices"])
def exact_node_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    split_outs: tl.tensor,
    split_peaks: tl.tensor,
    split_totals: tl.tensor,
    paths: tl.tensor,
    starts: tl.tensor,
    indices: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    gate_stride: int,
    gate_head_stride: int,
    behind: int,
    splits: int,
    width: int,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """A program takes one node and kv head. It goes on from the sums of the whole tiles before the window, with the
    node's path laid out as a chain, and then folds the splits."""
    launch_next()
    token, kv_head = tl.program_id(0).to(tl.int64) // KV_HEADS, tl.program_id(0) % KV_HEADS
    cached, index = tl.load(starts + token // width).to(tl.int32), tl.load(indices + token).to(tl.int32)
    in_group = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    channel, in_tile = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_K)
    head, present = kv_head * GROUP + in_group, in_group < GROUP
    is_query, parts = present[:, None] & (channel < DIM), (token * (KV_HEADS * GROUP) + head) * splits
    begin, split = cached // BLOCK_K * BLOCK_K, split_of(cached, SPLIT_KEYS)
    begun = present & (begin > split_start(split, SPLIT_KEYS))
    # The first tile's cached keys share the anchor's page. Keys past the node repeat its own, and are hidden.
    depth = tl.minimum(begin + in_tile, index) - cached
    cells = tl.load(paths + token * width + tl.maximum(depth, 0)) + tl.minimum(depth, 0)

    wait_for_inputs()
    elements = (cells[:, None] * KV_HEADS + kv_head) * DIM + channel
    key, value = tl.load(keys + elements, channel < DIM, 0.0), tl.load(values + elements, channel < DIM, 0.0)
    query = tl.load(q + (token * q_stride + head * q_head_stride)[:, None] + channel, is_query, 0.0)
    peak, total = (
        tl.load(split_peaks + parts + split, begun, NO_PEAK),
        tl.load(split_totals + parts + split, begun, 0.0),
    )
    weighted = tl.load(split_outs + (parts + split)[:, None] * DIM + channel, begun[:, None] & (channel < DIM), 0.0)
    for first_key in range(begin, index + 1, BLOCK_K):
        if first_key > begin:
            cells = tl.load(paths + token * width + tl.minimum(first_key + in_tile, index) - cached)
            elements = (cells[:, None] * KV_HEADS + kv_head) * DIM + channel
            key, value = tl.load(keys + elements, channel < DIM, 0.0), tl.load(values + elements, channel < DIM, 0.0)
        if first_key == split_start(split + 1, SPLIT_KEYS):
            peak, total, weighted = no_sums(BLOCK_Q, BLOCK_D)
            split += 1
        peak, total, weighted = add_tile(
            peak, total, weighted, query, key, value, True, index - first_key, behind, SCALE
        )
        tl.store(split_outs + (parts + split)[:, None] * DIM + channel, weighted, is_query)
        tl.store(split_peaks + parts + split, peak, present)
        tl.store(split_totals + parts + split, total, present)

    tl.debug_barrier()  # other threads read those sums back, in a tile without the empty rows
    folding = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_H)
    own, is_out = kv_head * GROUP + tl.minimum(folding, GROUP - 1), (folding < GROUP)[:, None] & (channel < DIM)
    out_head = token * (KV_HEADS * GROUP) + own
    _, folded_total, folded = fold_splits(
        split_outs, split_peaks, split_totals, out_head * splits, split + 1, DIM, BLOCK_D, AT_ONCE
    )
    gate_at = (token * gate_stride + own * gate_head_stride)[:, None] + channel
    tl.store(out + out_head[:, None] * DIM + channel, finish(folded_total, folded, gate, gate_at, is_out), is_out)
