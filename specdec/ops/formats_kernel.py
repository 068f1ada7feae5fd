"""How kernels write and read FP8 and NVFP4."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from specdec.ops import formats
from specdec.ops.formats import BLOCK, FP8, Activations, InputFormat, Quantized
from specdec.ops.launch import INTERPRETED

# A kernel can read only such globals.
FP8_MAX, FP4_MAX, SMALLEST_SCALE = map(tl.constexpr, (formats.FP8_MAX, formats.FP4_MAX, formats.SMALLEST_SCALE))
FP4_SHRINK = tl.constexpr(128.0)  # `expand_fp4` gives values that are smaller by this


class Output(NamedTuple):
    """A producer's result, and how its kernel is told to write that."""

    result: Activations
    pointer: Tensor
    options: dict[str, Tensor]  # the last arguments of `store_output`; none for a plain result


def new_output(like: Tensor, rows: int, width: int, into: InputFormat | None) -> Output:
    if into is None:
        out = like.new_empty(rows, width)
        return Output(out, out, {})
    if into.scale is None:
        codes, scales = like.new_empty(rows, width, dtype=FP8), like.new_empty(rows, dtype=torch.float32)
        return Output(Quantized(codes, scales, None, like.dtype), codes, {"scales": scales})
    codes, scales = like.new_empty(rows, width // 2, dtype=torch.uint8), like.new_empty(rows, width // BLOCK, dtype=FP8)
    options = {"scales": scales, "fp4_scale": into.scale}
    return Output(Quantized(codes, into.scale.expand(rows), scales, like.dtype), codes, options)


def channels_per_program(width: int, chunk: int, into: InputFormat | None) -> int:
    """An FP8 row has one scale, so one program must see all of it."""
    return triton.next_power_of_2(width) if into is not None and into.scale is None else chunk


def warps_for(channels: int) -> int:
    return min(32, max(4, channels // 512))


@triton.jit
def widened(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """By way of float32, since Triton's direct conversion from FP8 to BF16 uses a slow unit of the SM."""
    return tile if tile.dtype == dtype else tile.to(tl.float32).to(dtype)


@triton.jit
def store_output(
    values: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    out: tl.tensor,
    scales: tl.tensor,
    fp4_scale: tl.tensor,
) -> None:
    """Write a row's channels from `first` on. `values` are in the model's type, and zero beyond the row's end."""
    COUNT: tl.constexpr = values.shape[0]
    wide = values.to(tl.float32)
    if scales is None:
        channel = first + tl.arange(0, COUNT)
        tl.store(out + row * WIDTH + channel, values, channel < WIDTH)
    elif fp4_scale is None:
        scale = tl.maximum(tl.max(tl.abs(wide), 0) * (1 / FP8_MAX), SMALLEST_SCALE)
        channel = tl.arange(0, COUNT)
        tl.store(scales + row, scale)
        tl.store(out + row * WIDTH + channel, round_fp8(wide * tl.div_rn(1.0, scale)), channel < WIDTH)
    else:
        blocks, row_scale = tl.reshape(wide, [COUNT // 16, 16]), tl.load(fp4_scale)
        rounded = round_fp8(tl.minimum(tl.max(tl.abs(blocks), 1) * tl.div_rn(1.0, FP4_MAX * row_scale), FP8_MAX))
        steps = rounded.to(tl.float32) * row_scale
        blocks *= tl.where(steps > 0, tl.div_rn(1.0, tl.where(steps > 0, steps, 1.0)), 0.0)[:, None]
        even, odd = tl.split(tl.reshape(blocks, [COUNT // 2, 2]))
        block, pair = first // 16 + tl.arange(0, COUNT // 16), first // 2 + tl.arange(0, COUNT // 2)
        tl.store(scales + row * (WIDTH // 16) + block, rounded, block < WIDTH // 16)
        tl.store(out + row * (WIDTH // 2) + pair, pack_fp4(even, odd), pair < WIDTH // 2)


@triton.jit
def round_fp8(x: tl.tensor) -> tl.tensor:
    """From float32. On sm_89, Triton 3.6 would cut it to float16 first, and so make ties of values that are none."""
    DIRECT: tl.constexpr = True if INTERPRETED else cuda_capability_geq(9)
    if DIRECT:
        return x.to(tl.float8e4nv)
    else:
        twice = tl.inline_asm_elementwise("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $1;", "=h,f", [x], tl.uint16, True, 1)
        return twice.to(tl.uint8).to(tl.float8e4nv, bitcast=True)


@triton.jit
def pack_fp4(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    NATIVE: tl.constexpr = False if INTERPRETED else cuda_capability_geq(10)
    if NATIVE:  # the instruction puts its first operand in the high nibble
        CONVERT: tl.constexpr = "{ .reg .b8 byte; cvt.rn.satfinite.e2m1x2.f32 byte, $2, $1; cvt.u32.u8 $0, byte; }"
        packed = tl.inline_asm_elementwise(CONVERT, "=r,f,f", [even, odd], tl.int32, is_pure=True, pack=1)
    else:
        packed = fp4_code(even) | fp4_code(odd) << 4
    return packed.to(tl.uint8)


@triton.jit
def fp4_code(x: tl.tensor) -> tl.tensor:
    """Counts the midpoints below |x|. One that x lies on counts if that makes the code even."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code = code + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    return code + tl.where(x < -0.25, 8, 0)


@triton.jit
def expand_fp4(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """uint32 [R, K / 8] and e4m3 [R, K / 16] to their exact products [R, K] over FP4_SHRINK, in `fragment_order`.

    A code's bits, moved to the bottom of a 16-bit float's exponent, make a tiny multiple of its value, subnormals
    included. Codes that lie 16 bits apart are moved together, and the scale undoes most of the tininess.
    """
    ROWS: tl.constexpr = words.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1] // 4  # in a quarter of a row
    nibble = tl.arange(0, 4).to(tl.uint32)
    byte_shift, nibble_shift = nibble // 2 * 8, nibble % 2 * 4
    pairs = (words[:, :, None] >> byte_shift) & (0x000F000F << nibble_shift)
    if dtype == tl.bfloat16:  # one product makes a copy for the magnitude and one for the sign
        pairs = (pairs * (0x1040 >> nibble_shift)) & 0x81C081C0
        factors = (scales.to(tl.float32) * 2.0**119).to(tl.bfloat16)
    else:
        pairs = (pairs << (9 - nibble_shift) | pairs << (12 - nibble_shift)) & 0x8E008E00
        factors = (scales.to(tl.float32) * 2.0**7).to(tl.float16)
    if INTERPRETED:
        low, high = pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)
    else:  # the same, in the one form that the assembler leaves in its register
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.uint16, tl.uint16), True, 1
        )
    tiny = tl.join(low, high).to(factors.dtype, bitcast=True)
    values = tl.reshape(tiny, [ROWS, 4 * BLOCKS, 16]) * factors[:, :, None]
    by_thread = tl.reshape(values, [ROWS, 4, 8 * BLOCKS, 2])
    return tl.reshape(tl.permute(by_thread, (0, 2, 1, 3)), [ROWS, 64 * BLOCKS]).to(dtype)


@triton.jit
def fragment_order(x: tl.tensor) -> tl.tensor:
    """The columns of x [R, K] in another order, which a product does not notice if both operands have it.

    Tensor cores deal a row out to four threads, two values at a time. In this order each thread gets a whole quarter of
    the stored row, so it reads its codes in one load and converts few scales.
    """
    ROWS: tl.constexpr = x.shape[0]
    DEPTH: tl.constexpr = x.shape[1]
    split = tl.reshape(x, [ROWS, 4, DEPTH // 32, 2, 4])  # thread, word, half of the word, nibble
    return tl.reshape(tl.permute(split, (0, 2, 4, 1, 3)), [ROWS, DEPTH])
