"""The arithmetic of exact attention, which all of its kernels share.

Sums are three tensors: each query's largest score, the total of its weights, and its weighted values.
"""

import triton
import triton.language as tl

from specdec.ops.formats_kernel import widened

NO_PEAK = tl.constexpr(-1e30)  # finite, so that a query with no keys gives no inf - inf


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
    return tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def add_tile(
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    hides: tl.tensor,
    query_at: tl.tensor,
    behind: int,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """If the tile `hides` any key, a query sees those from query_at - behind to query_at, counted from its first."""
    key, value = widened(key, query.dtype), widened(value, query.dtype)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee")
    if hides:
        in_tile = tl.arange(0, key.shape[0])
        scores = tl.where((in_tile <= query_at) & (in_tile >= query_at - behind), scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(tl.fma(scores, SCALE, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    total = tl.fma(total, decay, tl.sum(weights, 1))
    weighted = tl.dot(weights.to(query.dtype), value, weighted * decay[:, None], input_precision="ieee")
    return new_peak, total, weighted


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
def fold_splits(
    split_outs: tl.tensor,
    split_peaks: tl.tensor,
    split_totals: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each of `parts`, the sums of `count` stored splits from there on.

    The loads of AT_ONCE splits are under way together. They have no masks, since a thread has few predicates.
    """
    channel = tl.arange(0, BLOCK_D)[None, :]
    peak, total, weighted = no_sums(parts.shape[0], BLOCK_D)
    for first in range(0, count, AT_ONCE):
        loaded = ()
        for step in tl.static_range(AT_ONCE):
            part = parts + tl.minimum(first + step, count - 1)
            outs = tl.load(split_outs + part[:, None] * DIM + channel, channel < DIM, 0.0)
            loaded += ((tl.load(split_peaks + part), tl.load(split_totals + part), outs),)  # type: ignore[assignment]
        for step in tl.static_range(AT_ONCE):
            next_peak, next_total, next_weighted = loaded[step]  # type: ignore[misc,var-annotated]
            next_peak = tl.where(first + step < count, next_peak, -float("inf"))
            peak, total, weighted = fold(peak, total, weighted, next_peak, next_total, next_weighted)
    return peak, total, weighted


@triton.jit
def finish(total: tl.tensor, weighted: tl.tensor, gate: tl.tensor, gate_at: tl.tensor, present: tl.tensor) -> tl.tensor:
    result = weighted * tl.div_rn(1.0, tl.maximum(total, 1e-30))[:, None]
    if gate is not None:
        result *= tl.sigmoid(tl.load(gate + gate_at, present, 0.0).to(tl.float32))
    return result


def splits_at_once(heads: int, block_d: int, warps: int) -> int:
    """As many as fit a thread's registers, and no more than 4,096 keys have."""
    return max(1, min(12, 96 // (heads * block_d // (32 * warps) + 4)))
