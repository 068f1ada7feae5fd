"""One program for each row, which reads only as far as its anchor."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs
from specdec.ops.look_back import reference

BLOCK = tl.constexpr(1024)
LONGEST, HALFWAY = tl.constexpr(reference.LONGEST), tl.constexpr(reference.HALFWAY)
INDEX_BITS = tl.constexpr(2**32 - 1)


@triton.jit(do_not_specialize=["tokens_stride"], do_not_specialize_on_alignment=["slots", "starts"])
def look_back_kernel(
    tokens: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    chain: tl.tensor,
    logprobs: tl.tensor,
    tokens_stride: int,
    COUNT: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    start = tl.load(starts + row).to(tl.int32)
    tokens += tl.load(slots + row).to(tl.int64) * tokens_stride

    ranks = tl.zeros([BLOCK], tl.int64)  # a match's length, and below it the index at which it ends
    for first in range(0, start, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        matching, matches = ends < start, tl.zeros([BLOCK], tl.int32)
        for back in tl.static_range(LONGEST):
            before = tl.load(tokens + ends - back, (ends >= back) & (ends < start), -1).to(tl.int32)
            matching &= before == tl.load(tokens + start - back, start >= back, -2).to(tl.int32)
            matches += matching.to(tl.int32)
        ranks = tl.maximum(ranks, matches.to(tl.int64) << 32 | ends.to(tl.int64))
    best = tl.max(ranks, 0)
    matched = (best >> 32).to(tl.int32)
    end = tl.where(matched > 0, (best & INDEX_BITS).to(tl.int32), start - 1)

    depth = tl.arange(0, BLOCK_C)
    evidence = (tl.maximum(matched, 1) + depth).to(tl.float32)
    logprob = tl.where(matched > 0, tl.log(evidence / (evidence + HALFWAY)), -float("inf"))
    tl.store(chain + row * COUNT + depth, tl.load(tokens + end + 1 + depth % (start - end)), depth < COUNT)
    tl.store(logprobs + row * COUNT + depth, logprob, depth < COUNT)


def look_back(tokens: Tensor, slots: Tensor, starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    assert tokens.stride(1) == 1, "the state of the slots has dense rows"
    chain = slots.new_empty(len(slots), count)
    logprobs = torch.empty_like(chain, dtype=torch.float32)
    tensors = tokens, slots.contiguous(), starts.contiguous(), chain, logprobs
    sizes = tokens.stride(0), count, triton.next_power_of_2(count)
    launcher(look_back_kernel, len(slots))(*tensors, *sizes, num_warps=8)
    return chain, logprobs
