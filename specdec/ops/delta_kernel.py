"""What the Triton kernels of the delta rule share."""

import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.delta import NORM_EPS, DeltaInputs
from specdec.ops.launch import dense_rows

EPS = tl.constexpr(NORM_EPS)


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + dt_bias.to(tl.float32)
    small = tl.exp(-tl.abs(x))
    # Slow decay lives where 1 + small rounds most of `small` away.
    log1p = tl.where(small < 0.03, small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4))), tl.log(1 + small))
    return -tl.exp(a_log.to(tl.float32)) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def inverse_norm(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, AXIS) + EPS)


def input_arguments(inputs: DeltaInputs) -> tuple[Tensor | int, ...]:
    """qkv, a, b, a_log and dt_bias, then the row strides of the first three."""
    rows = [dense_rows(x) for x in (inputs.qkv, inputs.a, inputs.b)]
    return *rows, inputs.a_log.contiguous(), inputs.dt_bias.contiguous(), *(x.stride(0) for x in rows)
