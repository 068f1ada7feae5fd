"""Launches the CUDA kernels for the products that they are good at, and leaves the rest to cuBLAS and Triton."""

import logging
from functools import cache, partial

import torch
from torch import Tensor

from specdec.ops import nvrtc
from specdec.ops.card import card_of
from specdec.ops.formats import Activations, InputFormat, Quantized
from specdec.ops.linear import kernel as plain
from specdec.ops.linear.tiling import (
    LINE,
    MOST_SHARED_BYTES,
    SMALL_WEIGHT_BYTES,
    PersistentTiling,
    Tiling,
    choose_tiling,
)
from specdec.ops.quantize.kernel import quantize
from specdec.ops.quantized_linear import cuda as nvfp4
from specdec.ops.quantized_linear import kernel
from specdec.ops.silu_mul.kernel import silu_mul

log = logging.getLogger(__name__)

# Beyond these, other kernels are as fast. An exact or a gated product has no such limit.
MOST_ROWS = {"bf16": 128, "fp8": 2**20, "nvfp4": 16}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, exact: bool = False) -> Tensor:
    """With `exact`, a row's result does not depend on how many others there are."""
    if fits_bf16(x, weight, exact) and aligned(bias):
        return multiply("bf16", x, weight, bias=bias, exact=exact)
    return plain.linear(x, weight, bias, exact)


def quantized_linear(
    x: Activations, weight: Quantized, bias: Tensor | None, launch: kernel.Launch | None = None, exact: bool = False
) -> Tensor:
    """With a `launch`, the Triton kernel that it describes."""
    if launch is None and x.dtype == torch.bfloat16 and weight.tile_scales is None:
        factors_fit = aligned(weight.row_scales) and aligned(bias)
        if isinstance(x, Quantized) and factors_fit and fits_fp8(x, weight, exact):
            return multiply("fp8", x.codes, weight.codes, None, x.row_scales, weight.row_scales, bias, exact=exact)
        blocks = weight.block_scales
        if isinstance(x, Tensor) and blocks is not None:
            if not exact and factors_fit and fits("nvfp4", x, weight.codes, any_rows=False) and scales_fit(x, blocks):
                return multiply("nvfp4", x, weight.codes, blocks, None, weight.row_scales, bias)
            if nvfp4.fits(x, weight) and can_copy(x) and can_copy(weight.codes) and serves(x.device):
                return nvfp4.multiply(x, weight, bias, exact=exact)
    return kernel.quantized_linear(x, weight, bias, launch, exact)


def gated_linear(
    x: Activations,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    into: InputFormat | None = None,
    exact: bool = False,
) -> Activations:
    """The halves are not rounded before they meet, so with `exact` a weight has one launch for any rows, or two."""
    halves_fit, gate = weight.shape[0] % 8 == 0, partial(multiply, bias=bias, exact=exact, gated=True)
    if isinstance(weight, Tensor):
        assert isinstance(x, Tensor)
        # Here a small model's whole step measured 10% faster with two.
        slower = not exact and 32 < len(x) <= 64 and weight.nbytes <= SMALL_WEIGHT_BYTES
        if halves_fit and not slower and fits_bf16(x, weight, any_rows=True):
            return quantize(gate("bf16", x, weight), into)
        return silu_mul(linear(x, weight, bias, exact), into)
    if isinstance(x, Quantized) and halves_fit and fits_fp8(x, weight, any_rows=True):
        return quantize(gate("fp8", x.codes, weight.codes, None, x.row_scales, weight.row_scales), into)
    return silu_mul(quantized_linear(x, weight, bias, exact=exact), into)


def fits_bf16(x: Tensor, weight: Tensor, any_rows: bool) -> bool:
    decoding = x.ndim == 2 and weight.dtype == torch.bfloat16 and not torch.is_grad_enabled()
    return decoding and fits("bf16", x, weight, any_rows)


def fits_fp8(x: Quantized, weight: Quantized, any_rows: bool) -> bool:
    by_row = (x.format, x.dtype) == ("fp8", torch.bfloat16) and weight.tile_scales is None
    return by_row and fits("fp8", x.codes, weight.codes, any_rows)


def fits(operands: str, x: Tensor, weight: Tensor, any_rows: bool) -> bool:
    sized = len(x) > 0 and (any_rows or len(x) <= MOST_ROWS[operands]) and len(weight) % 4 == 0
    alike = operands != "bf16" or (x.dtype, x.shape[1]) == (weight.dtype, weight.shape[1])
    return sized and alike and can_copy(x) and can_copy(weight) and serves(x.device)


def scales_fit(x: Tensor, blocks: Tensor) -> bool:
    """A block holds all of its NVFP4 scales, and copies 16 at a time."""
    tiling = choose_tiling("nvfp4", len(x), len(blocks), blocks.shape[1] // 16, card_of(x.device).processors)
    return blocks.is_contiguous() and can_copy(blocks) and tiling.shared_bytes <= MOST_SHARED_BYTES


def aligned(factors: Tensor | None) -> bool:
    """Scales and biases are read four at a time, and a slice of a layer may begin anywhere."""
    return factors is None or factors.data_ptr() % (4 * factors.itemsize) == 0


def can_copy(matrix: Tensor) -> bool:
    """The copy engine needs dense rows that start at multiples of 16 bytes."""
    rows, columns = matrix.stride()
    return columns == 1 and rows >= matrix.shape[1] and (matrix.data_ptr() | rows * matrix.itemsize) % 16 == 0


@cache
def serves(device: torch.device) -> bool:
    if device.type != "cuda" or not card_of(device).is_hopper:
        log.info("Multiplying with cuBLAS and Triton, since the CUDA kernels are for Hopper")
        return False
    if reason := nvrtc.why_unavailable(device):
        log.warning("Multiplying with cuBLAS and Triton, and not the faster CUDA kernels, since %s", reason)
    return reason is None


def multiply(
    operands: str,
    x: Tensor,
    weight: Tensor,
    block_scales: Tensor | None = None,
    token_scales: Tensor | None = None,
    channel_scales: Tensor | None = None,
    bias: Tensor | None = None,
    tiling: Tiling | None = None,
    exact: bool = False,
    gated: bool = False,
) -> Tensor:
    """The weight, its scales and the bias are read early, so no kernel of ours may have just written them."""
    rows, channels, steps = len(x), len(weight), -(-weight.shape[1] * weight.itemsize // LINE)
    tiling = tiling or choose_tiling(operands, rows, channels, steps, card_of(x.device).processors, exact, gated)
    boxes = [nvrtc.tensor_map(x, tiling.tokens), nvrtc.tensor_map(weight, tiling.box_rows)]
    outputs = channels // 2 if tiling.gated else channels
    out = x.new_empty(rows, outputs, dtype=torch.bfloat16)
    if isinstance(tiling, PersistentTiling):
        boxes.append(nvrtc.tensor_map(out, 16))
    factors = block_scales, token_scales, channel_scales, bias
    assert tiling.steps * tiling.splits >= steps, "the tiling covers the depth"
    assert operands != "bf16" or (token_scales is None and channel_scales is None)
    assert bias is None or bias.dtype == out.dtype
    assert aligned(channel_scales) and aligned(bias)
    load(tiling, x.device)(tiling.grid(rows, outputs), [*factors, out, rows, outputs, steps], boxes)
    return out


@cache
def load(tiling: Tiling, device: torch.device) -> nvrtc.Kernel:
    cubin = nvrtc.build(tiling.source(), "sm_90a")
    return nvrtc.Kernel(cubin, "linear", tiling.threads, tiling.shared_bytes, device, early=True)
