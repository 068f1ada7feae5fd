"""All experts' products in one launch, whose size does not depend on the routing.

A program multiplies a tile of one expert's weight by a tile of that expert's tokens, and finds both from the counts. So
an expert without tokens is never read, and programs that are left over end at once. The depth is never split: a pair's
sum has the same order in every batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.formats import Activations, Quantized
from specdec.ops.launch import launcher, wait_for_inputs
from specdec.ops.quantized_linear.kernel import TYPES, Launch, apply_scales, multiply_steps
from specdec.ops.routing import Routing


def choose_launch(tokens_per_expert: float, x: Activations, weight: Tensor | Quantized) -> Launch:
    """A few tokens stream each weight through many small programs, with most of their memory in flight."""
    if x.dtype == torch.float32:
        return Launch(16, 32, 64, 4, 2, 0)
    depth = 128 if isinstance(weight, Quantized) else 64
    expands = isinstance(weight, Quantized) and not (isinstance(x, Quantized) and x.format == "fp8")
    if tokens_per_expert <= 12:
        return Launch(16, 64, depth, 4, 4 if expands else 6, 0)
    return Launch(64, 128, depth, 8, 3 if expands else 4, 0)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["x_scales"])
def expert_linear_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_blocks: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    weight_blocks: tl.tensor,
    weight_tiles: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    TYPE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_inputs()
    tile, experts = tl.program_id(1), tl.arange(0, BLOCK_E)
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), BLOCK_T)
    earlier = tl.cumsum(tiles, 0) <= tile  # the experts whose tiles all come before this one
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return

    # Places and channels beyond the end repeat the last one, so that loads need no mask for them.
    count = tl.load(counts + expert)
    place = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * BLOCK_T + tl.arange(0, BLOCK_T)
    pair = tl.load(pairs + expert * tokens + tl.minimum(place, count - 1))
    x_row = (pair // K if GATED else pair).to(tl.int64)
    PARTS: tl.constexpr = 2 if GATED else 1  # a channel's gate and its value are neighbours in the tile
    within = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    weight_row = ((expert * PARTS + within % PARTS) * CHANNELS + tl.minimum(within // PARTS, CHANNELS - 1)).to(tl.int64)

    STEPS: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    total = multiply_steps(
        x, x_blocks, x_row, weight, weight_blocks, weight_tiles, weight_row, 0, STEPS, DEPTH, TYPE, False, BLOCK_K
    )
    if weight_scales is not None:
        total = apply_scales(total, x_scales, x_blocks, x_row, weight_scales, weight_blocks, weight_row, False)
    values = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(values, [BLOCK_T, BLOCK_C // 2, 2]))
        values = gate * tl.sigmoid(gate) * up
    channel = tl.program_id(0) * (BLOCK_C // PARTS) + tl.arange(0, BLOCK_C // PARTS)
    present = (place < count)[:, None] & (channel < CHANNELS)[None, :]
    tl.store(out + pair.to(tl.int64)[:, None] * CHANNELS + channel[None, :], values, present)


def expert_linear(x: Activations, weight: Tensor | Quantized, routing: Routing, gated: bool) -> Tensor:
    (tokens, k), experts = routing.weights.shape, len(routing.counts)
    rows, depth = weight.shape[0] // experts, weight.shape[1]
    assert x.shape == (tokens if gated else tokens * k, depth)
    inputs = (x.codes, x.row_scales, x.block_scales) if isinstance(x, Quantized) else (x.contiguous(), None, None)
    weights = weight.tensors if isinstance(weight, Quantized) else (weight, None, None, None)
    assert all(part is None or part.is_contiguous() for part in weights)
    launch = choose_launch(tokens * k / experts, x, weight)
    most_woken = min(experts, tokens * k)  # each has a tile, and one more for every full tile after its first pair
    most_tiles = min(
        most_woken + (tokens * k - most_woken) // launch.tokens, experts * triton.cdiv(tokens, launch.tokens)
    )

    out = torch.empty(tokens * k, rows // 2 if gated else rows, dtype=x.dtype, device=routing.pairs.device)
    launcher(expert_linear_kernel, triton.cdiv(rows, launch.channels), most_tiles)(
        *inputs,
        *weights,
        routing.pairs,
        routing.counts,
        out,
        tokens,
        EXPERTS=experts,
        K=k,
        CHANNELS=out.shape[1],
        DEPTH=depth,
        GATED=gated,
        TYPE=TYPES[x.dtype],
        BLOCK_E=triton.next_power_of_2(experts),
        BLOCK_T=launch.tokens,
        BLOCK_C=launch.channels,
        BLOCK_K=launch.depth,
        num_warps=launch.warps,
        num_stages=launch.stages,
    )
    return out
