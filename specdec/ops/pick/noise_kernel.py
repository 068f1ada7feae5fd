"""The noise of `noise.py` for use inside kernels: the same hash bit for bit, and the same floats up to rounding."""

import triton
import triton.language as tl

from specdec.ops.launch import INTERPRETED
from specdec.ops.pick import noise

BELOW_ONE = tl.constexpr(noise.BELOW_ONE)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def random_bits(seed: tl.tensor, index: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    low = scramble(scramble(seed.to(tl.uint32)) + index.to(tl.uint32))
    high = scramble(low ^ (seed.to(tl.int64) >> 32).to(tl.uint32))
    return scramble(scramble(tokens.to(tl.uint32) ^ low) + high)


@triton.jit
def quick_log(x: tl.tensor) -> tl.tensor:
    """Two instructions, where tl.log takes over twenty. Near 1 only its absolute error is small, about 2e-7."""
    if INTERPRETED:
        return tl.log(x)
    else:
        return LN_2 * tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def gumbel(seed: tl.tensor, index: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    uniform = tl.minimum(random_bits(seed, index, tokens).to(tl.float32) * 2.0**-32 + 2.0**-33, BELOW_ONE)
    series = uniform * (1 / 9)  # of -log(1 - uniform), for where the subtraction and the logarithm would lose digits
    for power in tl.static_range(8, 0, -1):
        series = (series + 1 / power) * uniform
    return -quick_log(tl.where(uniform < 0.25, series, -quick_log(1.0 - uniform)))
