import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.formats import Activations, InputFormat
from specdec.ops.formats_kernel import channels_per_program, new_output, store_output, warps_for
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs

CHUNK = 1024


@triton.jit
def silu_mul_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    stride: int,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    scales: tl.tensor = None,
    fp4_scale: tl.tensor = None,
) -> None:
    wait_for_inputs()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    channel = first + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * stride + channel, channel < INNER, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * stride + INNER + channel, channel < INNER, 0.0).to(tl.float32)
    values = gate * tl.sigmoid(gate) * up
    store_output(values.to(gate_up.dtype.element_ty), row, first, INNER, out, scales, fp4_scale)


def silu_mul(gate_up: Tensor, into: InputFormat | None = None) -> Activations:
    gate_up = dense_rows(gate_up)
    rows, inner = gate_up.shape[0], gate_up.shape[1] // 2
    out, block = new_output(gate_up, rows, inner, into), channels_per_program(inner, CHUNK, into)
    launcher(silu_mul_kernel, rows, triton.cdiv(inner, block))(
        gate_up, out.pointer, gate_up.stride(0), inner, block, **out.options, num_warps=warps_for(block)
    )
    return out.result
