"""Flash attention within tiles. A program goes through all keys in order, so its sums do not depend on the pass."""

import math

import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs

# A program's queries, the keys of one step, warps and stages. Large heads need more room for each.
SMALL_HEADS, LARGE_HEADS = (64, 64, 4, 3), (64, 32, 4, 2)


@triton.jit
def vision_attention_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    PATCHES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    WIDTH: tl.constexpr = HEADS * DIM
    query, head, tile = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.program_id(1), tl.program_id(2)
    channel = tl.arange(0, BLOCK)[None, :]
    qkv += tile * PATCHES * 3 * WIDTH + head * DIM + channel
    asks = (query[:, None] < PATCHES) & (channel < DIM)
    q = tl.load(qkv + query[:, None] * 3 * WIDTH, asks, 0.0)
    top, total = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, BLOCK], tl.float32)
    for first in range(0, PATCHES, KEYS):
        key = first + tl.arange(0, KEYS)
        present = (key < PATCHES) | (PATCHES % KEYS == 0)  # known when compiling, if the keys come out even
        rows, inside = qkv + key[:, None] * 3 * WIDTH, present[:, None] & ((channel < DIM) | (DIM == BLOCK))
        k, v = tl.load(rows + WIDTH, inside, 0.0), tl.load(rows + 2 * WIDTH, inside, 0.0)
        scores = tl.where(present[None, :], tl.dot(q, k.T, input_precision="ieee"), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None], input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)
    out += (tile * PATCHES + query[:, None]) * WIDTH + head * DIM + channel
    tl.store(out, sums * (1 / total)[:, None], asks)


def vision_attention(qkv: Tensor) -> Tensor:
    tiles, patches, _, heads, dim = qkv.shape
    out, block = qkv.new_empty(tiles * patches, heads * dim), max(16, triton.next_power_of_2(dim))
    queries, keys, warps, stages = SMALL_HEADS if block * qkv.itemsize <= 128 else LARGE_HEADS
    scale, sizes = math.log2(math.e) / math.sqrt(dim), (patches, heads, dim, queries, keys, block)
    launcher(vision_attention_kernel, triton.cdiv(patches, queries), heads, tiles)(
        qkv.contiguous(), out, scale, *sizes, num_warps=warps, num_stages=stages
    )
    return out
