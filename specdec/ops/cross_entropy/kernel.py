import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher

# Large programs keep few rows in flight, so that the second pass finds much of its row in the L2 cache.
CHUNK = 16384
WARPS = 16


@triton.jit(do_not_specialize_on_alignment=["labels"])
def cross_entropy_kernel(
    logits: tl.tensor, labels: tl.tensor, losses: tl.tensor, stride: int, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    label = tl.load(labels + row).to(tl.int32)
    label_logit = tl.load(logits + label).to(tl.float32)

    peak = tl.full([], -1e30, tl.float32)  # finite, so that a chunk of -inf gives no inf - inf
    total = tl.zeros([], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        chunk = tl.load(logits + token, token < VOCABULARY, -float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(chunk, 0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(chunk - new_peak), 0)
        peak = new_peak
    tl.store(losses + row, peak - label_logit + tl.log(total))

    tl.debug_barrier()  # the label's logit is read by other threads than the one that overwrites it
    share = 1 / total
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        chunk = tl.load(logits + token, token < VOCABULARY, -float("inf")).to(tl.float32)
        gradient = tl.exp(chunk - peak) * share - (token == label).to(tl.float32)
        tl.store(logits + token, gradient, token < VOCABULARY)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    assert logits.stride(1) == 1, "the gradient is written in place, along dense rows"
    rows, vocabulary = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    block = min(CHUNK, triton.next_power_of_2(vocabulary))
    launcher(cross_entropy_kernel, rows, early=False)(
        logits, labels.contiguous(), losses, logits.stride(0), vocabulary, block, num_warps=WARPS
    )
    return losses
