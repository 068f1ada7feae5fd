import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs


@triton.jit
def vision_linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    GELU: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    wait_for_inputs()
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    row, depth = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, STEP)
    # What lies past the edges wraps around, which needs no mask, and is not stored.
    x += row % rows * DEPTH + depth[None, :]
    weight += channel % CHANNELS * DEPTH + depth[:, None]
    sums = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, DEPTH, STEP):
        present = (first + depth < DEPTH) | (DEPTH % STEP == 0)
        left, right = tl.load(x + first, present[None, :], 0.0), tl.load(weight + first, present[:, None], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + channel, channel < CHANNELS).to(tl.float32)
    if GELU:  # 1 + tanh(u) is twice the sigmoid of 2u
        sums *= tl.sigmoid(sums * (1.5957691216 + 0.0713548163 * sums * sums))
    out, inside = out + row * CHANNELS + channel, (row < rows) & (channel < CHANNELS)
    if ADDS:
        sums += tl.load(out, inside).to(tl.float32)
    tl.store(out, sums, inside)


def vision_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False, add_to: Tensor | None = None
) -> Tensor:
    rows, (channels, depth) = len(x), weight.shape
    out = x.new_empty(rows, channels) if add_to is None else add_to
    assert x.is_contiguous() and weight.is_contiguous() and out.is_contiguous()
    block, step = 256 // x.itemsize, 128 // x.itemsize  # three stages of these fit any card's shared memory
    launcher(vision_linear_kernel, triton.cdiv(channels, block), triton.cdiv(rows, block))(
        x, weight, bias, out, rows, channels, depth, gelu, add_to is not None, block, step, num_warps=8, num_stages=3
    )
    return out
