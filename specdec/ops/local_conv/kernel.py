import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.formats import Activations, InputFormat
from specdec.ops.formats_kernel import channels_per_program, new_output, store_output, warps_for
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs

CHUNK = 1024


@triton.jit(do_not_specialize=["block_size"], do_not_specialize_on_alignment=["delta"])
def local_conv_kernel(
    x: tl.tensor,
    base: tl.tensor,
    delta: tl.tensor,
    out: tl.tensor,
    x_stride: int,
    delta_stride: int,
    delta_tap_stride: int,
    block_size: int,
    HIDDEN: tl.constexpr,
    TAPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    scales: tl.tensor = None,
    fp4_scale: tl.tensor = None,
) -> None:
    wait_for_inputs()
    token, in_block = tl.program_id(0).to(tl.int64), tl.program_id(0) % block_size
    first = tl.program_id(1) * BLOCK
    channel = first + tl.arange(0, BLOCK)
    deltas = delta + token * delta_stride + channel // GROUP_SIZE
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        present = (channel < HIDDEN) & (in_block >= tap)
        weight = tl.load(base + tap * HIDDEN + channel, present, 0.0).to(tl.float32)
        weight += tl.load(deltas + tap * delta_tap_stride, present, 0.0).to(tl.float32)
        total += weight * tl.load(x + (token - tap) * x_stride + channel, present, 0.0).to(tl.float32)
    store_output(total.to(x.dtype.element_ty), token, first, HIDDEN, out, scales, fp4_scale)


def local_conv(x: Tensor, base: Tensor, delta: Tensor, block_size: int, into: InputFormat | None = None) -> Activations:
    x, delta = dense_rows(x), dense_rows(delta)
    tokens, hidden = x.shape
    _, taps, groups = delta.shape
    out, block = new_output(x, tokens, hidden, into), channels_per_program(hidden, CHUNK, into)
    strides = x.stride(0), delta.stride(0), delta.stride(1)
    sizes = block_size, hidden, taps, hidden // groups, block
    launcher(local_conv_kernel, tokens, triton.cdiv(hidden, block))(
        x, base.contiguous(), delta, out.pointer, *strides, *sizes, **out.options, num_warps=warps_for(block)
    )
    return out.result
