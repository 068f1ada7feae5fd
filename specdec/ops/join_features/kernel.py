from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs

BLOCK = 1024


@triton.jit
def join_features_kernel(
    xs: tl.tuple,
    residuals: tl.tuple,
    out: tl.tensor,
    SUMMED: tl.constexpr,
    LAYERS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Bit i of SUMMED says that layer i has a residual."""
    wait_for_inputs()
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    for layer in tl.static_range(LAYERS):
        if layer == tl.program_id(1):
            total = tl.load(xs[layer] + token * HIDDEN + channel, channel < HIDDEN).to(tl.float32)
            if (SUMMED >> layer) & 1:
                total += tl.load(residuals[layer] + token * HIDDEN + channel, channel < HIDDEN)
            tl.store(out + (token * LAYERS + layer) * HIDDEN + channel, total, channel < HIDDEN)


def join_features(parts: Sequence[tuple[Tensor, Tensor | None]]) -> Tensor:
    xs = tuple(x.contiguous() for x, _ in parts)
    residuals = tuple((x if residual is None else residual).contiguous() for x, residual in parts)
    summed = sum(1 << layer for layer, (_, residual) in enumerate(parts) if residual is not None)
    (tokens, hidden), layers = xs[0].shape, len(parts)
    out = xs[0].new_empty(tokens, layers * hidden)
    grid = tokens, layers, triton.cdiv(hidden, BLOCK)
    launcher(join_features_kernel, *grid)(xs, residuals, out, summed, layers, hidden, BLOCK)
    return out
