import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs

ROWS, WARPS = 4, 4  # a warp for each row, so that its sums need no shared memory


@triton.jit
def layer_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    rows: int,
    eps: float,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    present = (row < rows) & (channel < HIDDEN)
    values = tl.load(x + row * HIDDEN + channel, present, 0.0).to(tl.float32)
    gain = tl.load(weight + channel, channel < HIDDEN).to(tl.float32)
    shift = tl.load(bias + channel, channel < HIDDEN).to(tl.float32)
    centred = tl.where(present, values - tl.sum(values, 1, keep_dims=True) / HIDDEN, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / HIDDEN + eps)
    tl.store(normed + row * HIDDEN + channel, centred * scale * gain + shift, present)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    (rows, hidden), normed = x.shape, torch.empty_like(x)
    launcher(layer_norm_kernel, triton.cdiv(rows, ROWS))(
        x, weight, bias, normed, rows, eps, hidden, ROWS, triton.next_power_of_2(hidden), num_warps=WARPS
    )
    return normed
