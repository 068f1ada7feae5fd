"""Launches kernel.cu, which multiplies BF16 inputs by NVFP4 weights on Hopper."""

from functools import cache

import torch
from torch import Tensor

from specdec.ops import nvrtc
from specdec.ops.card import card_of
from specdec.ops.formats import Quantized
from specdec.ops.quantized_linear.tiling import LINE, Tiling, choose_tiling


def fits(x: Tensor, weight: Quantized) -> bool:
    """A thread takes two channels, and the scales of a whole line at once."""
    (channels, depth), blocks = weight.shape, weight.block_scales
    return len(x) > 0 and channels % 2 == 0 and depth % LINE == 0 and blocks is not None and blocks.is_contiguous()


def multiply(
    x: Tensor, weight: Quantized, bias: Tensor | None, tiling: Tiling | None = None, exact: bool = False
) -> Tensor:
    """The weight, its scales and the bias are read early, so no kernel of ours may have just written them."""
    rows, (channels, depth) = len(x), weight.shape
    assert x.shape[1] == depth and weight.row_scales.is_contiguous() and (bias is None or bias.dtype == x.dtype)
    tiling = tiling or choose_tiling(rows, channels, depth // LINE, card_of(x.device).processors, exact)
    assert tiling.splits <= depth // LINE, "each split has a line"
    boxes = [nvrtc.tensor_map(x, tiling.tokens), nvrtc.tensor_map(weight.codes, tiling.channels)]
    out = x.new_empty(rows, channels)
    arguments = weight.block_scales, weight.row_scales, bias, out, rows, channels, depth // LINE
    load(tiling, x.device)(tiling.grid(rows, channels), arguments, boxes)
    return out


@cache
def load(tiling: Tiling, device: torch.device) -> nvrtc.Kernel:
    cubin = nvrtc.build(tiling.source(), "sm_90a")
    return nvrtc.Kernel(cubin, "nvfp4_linear", tiling.threads, tiling.shared_bytes, device, early=True)
