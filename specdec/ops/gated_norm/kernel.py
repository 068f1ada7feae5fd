import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.formats import Activations, InputFormat
from specdec.ops.formats_kernel import channels_per_program, new_output, store_output, warps_for
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs
from specdec.ops.quantize.kernel import quantize

HEADS_PER_PROGRAM = 8


@triton.jit
def gated_norm_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    gate_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    scales: tl.tensor = None,
    fp4_scale: tl.tensor = None,
) -> None:
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    channel, present = head * DIM + dim, (head < HEADS) & (dim < DIM)
    gain = tl.load(weight + dim, dim < DIM, 0.0)  # early, as in `add_norm`
    wait_for_inputs()
    values = tl.load(x + token * HEADS * DIM + channel, present, 0.0).to(tl.float32)
    z = tl.load(gate + token * gate_stride + channel, present, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * gain.to(tl.float32)
    gated = normed * z * tl.sigmoid(z)
    if scales is None:
        tl.store(out + token * HEADS * DIM + channel, gated, present)
    else:
        flat, first = tl.reshape(gated.to(x.dtype.element_ty), [BLOCK_H * DIM]), tl.program_id(1) * BLOCK_H * DIM
        store_output(flat, token, first, HEADS * DIM, out, scales, fp4_scale)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, into: InputFormat | None = None) -> Activations:
    gate, (tokens, heads, dim) = dense_rows(gate), x.shape
    if into is not None and dim.bit_count() != 1:  # padded heads would not lie end to end
        return quantize(gated_norm(x, gate, weight, eps), into)  # type: ignore[arg-type]
    out, block = new_output(x, tokens, heads * dim, into), channels_per_program(heads, HEADS_PER_PROGRAM, into)
    sizes, warps = (heads, dim, block, triton.next_power_of_2(dim)), 4 if into is None else warps_for(block * dim)
    launcher(gated_norm_kernel, tokens, triton.cdiv(heads, block))(
        x.contiguous(),
        gate,
        weight.contiguous(),
        out.pointer,
        gate.stride(0),
        eps,
        *sizes,
        **out.options,
        num_warps=warps,
    )
    return out.result
