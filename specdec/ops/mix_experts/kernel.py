import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs


@triton.jit
def mix_experts_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    present = channel < HIDDEN
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(K):
        pair = token * K + choice
        total += tl.load(weights + pair) * tl.load(outputs + pair * HIDDEN + channel, present, 0.0).to(tl.float32)
    if shared is not None:
        inputs = tl.load(x + token * HIDDEN + channel, present, 0.0).to(tl.float32)
        share = tl.sigmoid(tl.sum(inputs * tl.load(gate + channel, present, 0.0).to(tl.float32), 0))
        total += share * tl.load(shared + token * HIDDEN + channel, present, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + channel, total, present)


def mix_experts(outputs: Tensor, weights: Tensor, shared: Tensor | None, x: Tensor, gate: Tensor | None) -> Tensor:
    (tokens, k), hidden = weights.shape, outputs.shape[1]
    out, block = outputs.new_empty(tokens, hidden), triton.next_power_of_2(hidden)
    tensors = (None if tensor is None else tensor.contiguous() for tensor in (outputs, weights, shared, x, gate))
    launcher(mix_experts_kernel, tokens)(*tensors, out, k, hidden, block, num_warps=8)
    return out
