import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.formats import Activations, InputFormat
from specdec.ops.formats_kernel import channels_per_program, new_output, store_output, warps_for
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs

CHUNK = 1024


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    out: tl.tensor,
    stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    scales: tl.tensor,
    fp4_scale: tl.tensor = None,
) -> None:
    wait_for_inputs()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    channel = first + tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + channel, channel < WIDTH, 0.0)
    store_output(values, row, first, WIDTH, out, scales, fp4_scale)


def quantize(x: Tensor, into: InputFormat | None) -> Activations:
    if into is None:
        return x
    x, (rows, width) = dense_rows(x), x.shape
    out, block = new_output(x, rows, width, into), channels_per_program(width, CHUNK, into)
    launcher(quantize_kernel, rows, triton.cdiv(width, block))(
        x, out.pointer, x.stride(0), width, block, **out.options, num_warps=warps_for(block)
    )
    return out.result
