"""One GEMM for FP8 and NVFP4 weights, with every scale applied before the result is written.

It computes the transpose of the product. The weight is then the left operand, whose tiles are at least 64 tall and may
come from registers, and the tokens are the right one, which may be as narrow as 16. Where a layer has too few tiles to
fill the GPU, their depth is split, and the last program to finish a tile adds up its parts in a fixed order.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.card import Card, card_of
from specdec.ops.formats import TILE, Activations, Quantized
from specdec.ops.formats_kernel import FP4_SHRINK, expand_fp4, fragment_order, widened
from specdec.ops.launch import launcher, wait_for_inputs

MAX_SPLITS = 8
MAX_SPLIT_TILES = 4096
FP4_STAGE_BYTES = 36 * 1024  # both operands' codes and scales; every stage but the last is in shared memory
TILE_DEPTH = tl.constexpr(TILE)
TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class Launch(NamedTuple):
    tokens: int  # per tile, as the next two
    channels: int
    depth: int
    warps: int
    stages: int
    programs: int  # how many fill the GPU; the depth is split to get there


def choose_launch(rows: int, channels: int, operands: str, card: Card) -> Launch:
    """`operands` is what the tensor cores multiply: fp8, fp4, or the expanded values in 16 or 32 bits."""
    if operands == "fp4":  # block-scaled instructions take tiles of 128 by 128, whose sums would make four warps spill
        return Launch(128, 128, 256, 8, min(4, 1 + card.shared_bytes // FP4_STAGE_BYTES), card.processors)
    if operands == "32":
        return Launch(16, 32, 64, 4, 2, 264)
    if rows <= 16:
        return Launch(16, 64, 128, 4, 6, 396) if operands == "fp8" else Launch(16, 64, 128, 4, 4, 528)
    if rows <= 64 or (rows <= 256 and channels < 8192):
        return Launch(64, 64, 128, 4, 4 if operands == "fp8" else 3, 264)
    return Launch(128, 128, 128 if operands == "fp8" else 64, 8, 3, 132)


@triton.jit
def load_tile(rows: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The step's COUNT columns of the rows that begin at `rows` [R, 1], with zeros from WIDTH on."""
    column = step * COUNT + tl.arange(0, COUNT)[None, :]
    return tl.load(rows + column) if WIDTH % COUNT == 0 else tl.load(rows + column, column < WIDTH, 0.0)


@triton.jit
def load_fp4(
    codes: tl.tensor,
    blocks: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Codes and block scales. Tensor cores take the codes as bytes, and `expand_fp4` as 32-bit words."""
    PER_ITEM: tl.constexpr = 2 if NATIVE else 8
    items = codes if NATIVE else codes.to(tl.pointer_type(tl.uint32))
    tile = load_tile(items + rows * (DEPTH // PER_ITEM), step, DEPTH // PER_ITEM, BLOCK_K // PER_ITEM)
    return tile, load_tile(blocks + rows * (DEPTH // 16), step, DEPTH // 16, BLOCK_K // 16)


@triton.jit
def multiply_steps(
    x: tl.tensor,
    x_blocks: tl.tensor,
    x_row: tl.tensor,
    weight: tl.tensor,
    weight_blocks: tl.tensor,
    weight_tiles: tl.tensor,
    weight_row: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
    TYPE: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[weight rows, x rows] their products over some steps of the depth, without the scales of whole rows."""
    x_at, weight_at = x_row[:, None], weight_row[:, None]
    total = tl.zeros([weight_row.shape[0], x_row.shape[0]], tl.float32)
    for step in range(first, end):
        if x_blocks is None:
            right = load_tile(x + x_at * DEPTH, step, DEPTH, BLOCK_K)
        else:
            right, right_blocks = load_fp4(x, x_blocks, x_at, step, DEPTH, BLOCK_K, NATIVE)
        if weight_blocks is None:
            left = load_tile(weight + weight_at * DEPTH, step, DEPTH, BLOCK_K)
            if left.dtype != right.dtype:
                left = widened(left, TYPE)
        else:
            left, left_blocks = load_fp4(weight, weight_blocks, weight_at, step, DEPTH, BLOCK_K, NATIVE)
        if NATIVE:
            total = tl.dot_scaled(left, left_blocks, "e2m1", tl.trans(right), right_blocks, "e2m1", total)
        elif weight_tiles is not None:
            tl.static_assert(TILE_DEPTH % BLOCK_K == 0, "a step lies within one tile")
            TILES: tl.constexpr = (DEPTH + TILE_DEPTH - 1) // TILE_DEPTH
            scales = tl.load(weight_tiles + weight_row * TILES + step * BLOCK_K // TILE_DEPTH)
            total += tl.dot(left, tl.trans(right), input_precision="ieee") * scales[:, None]
        else:
            if weight_blocks is not None:
                left = expand_fp4(left, left_blocks, TYPE)
                right = fragment_order(right) if x_blocks is None else expand_fp4(right, right_blocks, TYPE)
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    return total


@triton.jit
def apply_scales(
    total: tl.tensor,
    x_scales: tl.tensor,
    x_blocks: tl.tensor,
    x_row: tl.tensor,
    weight_scales: tl.tensor,
    weight_blocks: tl.tensor,
    weight_row: tl.tensor,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Those that `multiply_steps` leaves out."""
    channel_scales = tl.load(weight_scales + weight_row)
    if weight_blocks is not None and not NATIVE:
        channel_scales *= FP4_SHRINK if x_blocks is None else FP4_SHRINK * FP4_SHRINK
    total *= channel_scales[:, None]
    if x_blocks is not None:
        total *= tl.load(x_scales)
    elif x_scales is not None:
        total *= tl.load(x_scales + x_row)[None, :]
    return total


@triton.jit(do_not_specialize=["rows", "splits"], do_not_specialize_on_alignment=["x_scales", "weight_scales", "bias"])
def quantized_linear_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_blocks: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    weight_blocks: tl.tensor,
    weight_tiles: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    rows: int,
    channels: int,
    splits: int,
    DEPTH: tl.constexpr,
    TYPE: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_inputs()
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    split = tl.program_id(2)
    # Rows beyond the end repeat the last one, so that loads need no mask for them.
    x_row, weight_row = tl.minimum(token, rows - 1).to(tl.int64), tl.minimum(channel, channels - 1).to(tl.int64)
    STEPS: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    first, end = split * STEPS // splits, (split + 1) * STEPS // splits
    total = multiply_steps(
        x, x_blocks, x_row, weight, weight_blocks, weight_tiles, weight_row, first, end, DEPTH, TYPE, NATIVE, BLOCK_K
    )

    finishes = splits == 1
    if splits > 1:
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        within = tl.arange(0, BLOCK_C)[:, None] * BLOCK_T + tl.arange(0, BLOCK_T)[None, :]
        own_parts = parts + tile * splits * (BLOCK_C * BLOCK_T) + within
        tl.store(own_parts + split * (BLOCK_C * BLOCK_T), total)
        tl.debug_barrier()  # every thread has stored before one of them says so
        finishes = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
        if finishes:
            tl.store(arrivals + tile, 0)
            total = tl.zeros([BLOCK_C, BLOCK_T], tl.float32)
            for part in range(splits):
                total += tl.load(own_parts + part * (BLOCK_C * BLOCK_T), cache_modifier=".cg")
    if finishes:
        total = apply_scales(total, x_scales, x_blocks, x_row, weight_scales, weight_blocks, weight_row, NATIVE)
        if bias is not None:
            total += tl.load(bias + weight_row).to(tl.float32)[:, None]
        present = (channel < channels)[:, None] & (token < rows)[None, :]
        tl.store(out + token.to(tl.int64)[None, :] * channels + channel[:, None], total, present)


@cache
def arrival_counters(device: torch.device) -> Tensor:
    """Zero between launches. All of a device's GEMMs share them, so no two may run at once on different streams."""
    return torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=device)


def operands_of(x: Activations, card: Card) -> str:
    if isinstance(x, Quantized) and x.format == "fp8":
        return "fp8"
    return "fp4" if isinstance(x, Quantized) and card.has_fp4 else str(8 * x.dtype.itemsize)


def quantized_linear(
    x: Activations, weight: Quantized, bias: Tensor | None, launch: Launch | None = None, exact: bool = False
) -> Tensor:
    (rows, depth), channels, device = x.shape, weight.shape[0], weight.codes.device
    assert depth == weight.shape[1] and weight.codes.is_contiguous() and weight.row_scales.is_contiguous()
    assert not isinstance(x, Quantized) or x.format == weight.format
    inputs = (x.codes, x.row_scales, x.block_scales) if isinstance(x, Quantized) else (x.contiguous(), None, None)
    card = card_of(device)
    operands = operands_of(x, card)
    if exact:  # no splits, and only the tiles that differ in nothing but their tokens
        launch = choose_launch(min(rows, 64), channels, operands, card)._replace(programs=1)
    launch = launch or choose_launch(rows, channels, operands, card)
    grid = triton.cdiv(rows, launch.tokens), triton.cdiv(channels, launch.channels)
    tiles = grid[0] * grid[1]
    splits = max(1, min(min(launch.programs, MAX_SPLIT_TILES) // tiles, depth // (4 * launch.depth), MAX_SPLITS))

    out = torch.empty(rows, channels, dtype=x.dtype, device=device)
    parts = out.new_empty(tiles * splits * launch.tokens * launch.channels if splits > 1 else 0, dtype=torch.float32)
    launcher(quantized_linear_kernel, *grid, splits, fuses=not exact)(
        *inputs,
        *weight.tensors,
        bias,
        out,
        parts,
        arrival_counters(device),
        rows,
        channels,
        splits,
        DEPTH=depth,
        TYPE=TYPES[x.dtype],
        NATIVE=operands == "fp4",
        BLOCK_T=launch.tokens,
        BLOCK_C=launch.channels,
        BLOCK_K=launch.depth,
        num_warps=launch.warps,
        num_stages=launch.stages,
    )
    return out
