"""One program for each row, which reads only as far as its hint goes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs
from specdec.ops.lookup import reference

BLOCK = tl.constexpr(1024)
LONGEST, FOLLOWED = tl.constexpr(reference.LONGEST), tl.constexpr(reference.FOLLOWED)
NEAR, NEAR_WORTH = tl.constexpr(reference.NEAR), tl.constexpr(reference.NEAR_WORTH)
LEAST, MOST, HALFWAY = tl.constexpr(reference.LEAST), tl.constexpr(reference.MOST), tl.constexpr(reference.HALFWAY)
FARTHEST = tl.constexpr(2**32 - 1)


@triton.jit(do_not_specialize=["hints_stride", "tokens_stride"], do_not_specialize_on_alignment=["slots", "starts"])
def lookup_kernel(
    hints: tl.tensor,
    marks: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    chain: tl.tensor,
    logprobs: tl.tensor,
    hints_stride: int,
    tokens_stride: int,
    COUNT: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    slot, start = tl.load(slots + row).to(tl.int64), tl.load(starts + row).to(tl.int32)
    hints += slot * hints_stride
    tokens += slot * tokens_stride
    marks += slot * 4
    length, cursor, last, seen = tl.load(marks), tl.load(marks + 1), tl.load(marks + 2), tl.load(marks + 3)

    ahead = tl.arange(0, FOLLOWED)
    known = (ahead < start - seen) & (last + ahead < length)
    came_true = tl.load(hints + last + ahead, known, -1) == tl.load(tokens + seen + 1 + ahead, known, -2)
    followed = tl.min(tl.where(came_true, FOLLOWED, ahead), 0)
    cursor = tl.where(followed > 0, last + followed, cursor)

    ranks, period = tl.zeros([BLOCK], tl.int64), tl.maximum(length, 1)
    for first in range(0, length, BLOCK):
        places = first + tl.arange(0, BLOCK)
        matching, matches = places < length, tl.zeros([BLOCK], tl.int32)
        for back in tl.static_range(LONGEST):
            before = tl.load(hints + places - 1 - back, (places > back) & (places < length), -1)
            matching &= before == tl.load(tokens + start - back, start >= back, -2).to(tl.int32)
            matches += matching.to(tl.int32)
        distances = (places + 2 * period - cursor - (matches == 0).to(tl.int32)) % period
        worths = matches + tl.where((matches > 0) & (distances < NEAR), NEAR_WORTH, 0)
        rank = worths.to(tl.int64) << 32 | (distances.to(tl.int64) ^ FARTHEST)
        ranks = tl.maximum(ranks, tl.where(places < length, rank, 0))
    best = tl.max(ranks, 0)
    worth, distance = (best >> 32).to(tl.int32), tl.where(length > 0, (best & FARTHEST) ^ FARTHEST, 0).to(tl.int32)
    place, bonus = (cursor + (worth == 0).to(tl.int32) + distance) % period, tl.where(distance < NEAR, NEAR_WORTH, 0)
    matched = tl.maximum(worth - bonus, 0)

    depth = tl.arange(0, BLOCK_C)
    evidence, inside = matched + depth, place + depth < length
    weight = (evidence + tl.where(evidence > 0, bonus, 0)).to(tl.float32)
    weight = (weight * weight) * (weight * weight)
    logprob = tl.log(weight / (weight + HALFWAY) * (MOST - LEAST) + LEAST)
    tl.store(chain + row * COUNT + depth, tl.load(hints + place + depth, inside, 0), depth < COUNT)
    tl.store(logprobs + row * COUNT + depth, tl.where(inside, logprob, -float("inf")), depth < COUNT)

    tl.debug_barrier()  # every thread reads the marks before one of them overwrites them
    tl.store(marks + 1, tl.where(matched > 1, place, cursor), length > 0)
    tl.store(marks + 2, place, length > 0)
    tl.store(marks + 3, start, length > 0)


def lookup(
    hints: Tensor, marks: Tensor, tokens: Tensor, slots: Tensor, starts: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    assert hints.stride(1) == tokens.stride(1) == 1 and marks.is_contiguous(), "the state of the slots has dense rows"
    assert hints.dtype == marks.dtype == torch.int32
    chain = slots.new_empty(len(slots), count)
    logprobs = torch.empty_like(chain, dtype=torch.float32)
    tensors = hints, marks, tokens, slots.contiguous(), starts.contiguous(), chain, logprobs
    sizes = hints.stride(0), tokens.stride(0), count, triton.next_power_of_2(count)
    launcher(lookup_kernel, len(slots))(*tensors, *sizes, num_warps=8)
    return chain, logprobs
