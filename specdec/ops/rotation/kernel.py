import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs

BLOCK = 128


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["positions"])
def rotation_kernel(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    scale: float,
    count: int,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, channel = at // HALF, at % HALF
    angle = tl.load(positions + token, token < count, 0).to(tl.float32) * tl.load(frequencies + channel)
    out += token * (2 * HALF) + channel
    tl.store(out, tl.cos(angle) * scale, token < count)
    tl.store(out + HALF, tl.sin(angle) * scale, token < count)


def rotation(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    count, half = len(positions), len(frequencies)
    out = frequencies.new_empty(count, 2 * half)
    programs = triton.cdiv(count * half, BLOCK)
    launcher(rotation_kernel, programs)(positions.contiguous(), frequencies, out, float(scale), count, half, BLOCK)
    return out
