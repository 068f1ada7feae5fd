import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.formats import Activations, InputFormat
from specdec.ops.formats_kernel import new_output, store_output
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs


@triton.jit
def add_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    totals: tl.tensor,
    x_stride: int,
    eps: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    scales: tl.tensor = None,
    fp4_scale: tl.tensor = None,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    present = channel < HIDDEN
    gain = tl.load(weight + channel, present, 0.0)  # early, as a product reads its weight: it is seldom in the L2 cache
    wait_for_inputs()
    total = tl.load(x + row * x_stride + channel, present, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * HIDDEN + channel, present, 0.0).to(tl.float32)
    tl.store(totals + row * HIDDEN + channel, total, present)
    values = total * tl.rsqrt(tl.sum(total * total, 0) / HIDDEN + eps) * gain.to(tl.float32)
    store_output(values.to(x.dtype.element_ty), row, 0, HIDDEN, normed, scales, fp4_scale)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, into: InputFormat | None = None
) -> tuple[Activations, Tensor]:
    x = dense_rows(x)
    rows, hidden = x.shape
    normed = new_output(x, rows, hidden, into)
    totals = x.new_empty(rows, hidden, dtype=torch.float32)
    block = triton.next_power_of_2(hidden)
    launcher(add_norm_kernel, rows)(
        x,
        None if residual is None else residual.contiguous(),
        weight.contiguous(),
        normed.pointer,
        totals,
        x.stride(0),
        eps,
        hidden,
        block,
        **normed.options,
        num_warps=4 if block <= 2048 else 8,
    )
    return normed.result, totals
