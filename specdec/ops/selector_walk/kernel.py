"""The walk without a chain of memory reads.

Every slot at once finds its best candidate for each of the K tokens that could come before it. What remains serial
is to follow those choices through a table small enough for registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs
from specdec.ops.pick.noise_kernel import gumbel
from specdec.ops.ranking import to_columns, to_ranks

TILE = 1024  # elements of a codebook in one product; exact float32 products of more would spill


@triton.jit
def load_options(
    candidates: tl.tensor,
    anchors: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens that can come before the slot, and its own."""
    option = tl.arange(0, BLOCK_K)
    current = tl.load(candidates + step * K + option, option < K, 0).to(tl.int64)
    previous = tl.load(candidates + (step - 1) * K + option, (option < K) & (slot > 0), 0).to(tl.int64)
    return tl.where(slot > 0, previous, tl.load(anchors + row)), current


@triton.jit
def store_transitions(
    scores: tl.tensor,
    current: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    starts: tl.tensor,
    pair_scores: tl.tensor,
    choices: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The scores [previous, current], and for each previous token the best current one under the target's noise."""
    option = tl.arange(0, BLOCK_K)
    is_option = option < K
    noise = tl.load(temperatures + row) * gumbel(tl.load(seeds + row), tl.load(starts + row) + slot + 1, current)
    ranks = to_ranks(scores + noise[None, :], option[None, :], is_option[None, :])
    tl.store(choices + step * K + option, to_columns(tl.max(ranks, 1)), is_option)
    tl.store(pair_scores + (step * K + option[:, None]) * K + option, scores, is_option[:, None] & is_option)


@triton.jit(
    do_not_specialize=["slots"],
    do_not_specialize_on_alignment=["logits", "candidates", "anchors", "temperatures", "seeds", "starts"],
)
def transitions_kernel(
    logits: tl.tensor,
    candidates: tl.tensor,
    gates: tl.tensor,
    predecessors: tl.tensor,
    successors: tl.tensor,
    anchors: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    starts: tl.tensor,
    pair_scores: tl.tensor,
    choices: tl.tensor,
    slots: int,
    K: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, slot = tl.program_id(0).to(tl.int64), tl.program_id(1)
    step, option = row * slots + slot, tl.arange(0, BLOCK_K)
    previous, current = load_options(candidates, anchors, row, slot, step, K, BLOCK_K)

    scores = tl.zeros([BLOCK_K, BLOCK_K], tl.float32)  # [previous, current]
    for first in range(0, RANK, BLOCK_R):
        channel = first + tl.arange(0, BLOCK_R)[None, :]
        gate = tl.load(gates + step * RANK + channel, channel < RANK, 0.0).to(tl.float32)
        before = tl.load(predecessors + previous[:, None] * RANK + channel, channel < RANK, 0.0).to(tl.float32)
        after = tl.load(successors + current[:, None] * RANK + channel, channel < RANK, 0.0).to(tl.float32)
        scores = tl.dot(before * gate, tl.trans(after), scores, input_precision="ieee")
    scores += tl.load(logits + step * K + option, option < K, 0.0).to(tl.float32)[None, :]
    store_transitions(scores, current, temperatures, seeds, starts, pair_scores, choices, row, slot, step, K, BLOCK_K)


@triton.jit(do_not_specialize=["slots"], do_not_specialize_on_alignment=["candidates"])
def walk_kernel(
    candidates: tl.tensor,
    pair_scores: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    slots: int,
    K: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_inputs()
    slot, option = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_K)[None, :]
    step = tl.program_id(0).to(tl.int64) * slots + slot
    present = (slot < slots)[:, None] & (option < K)
    entry = slot[:, None] * BLOCK_K + option
    table = tl.load(choices + step[:, None] * K + option, present, 0)

    choice = tl.zeros([], tl.int32)  # every predecessor of the first slot is the anchor
    came_from = tl.zeros([BLOCK_S], tl.int32)
    chosen = tl.zeros([BLOCK_S], tl.int32)
    for at in range(slots):
        came_from = tl.where(slot == at, choice, came_from)
        choice = tl.sum(tl.where(entry == at * BLOCK_K + choice, table, 0))
        chosen = tl.where(slot == at, choice, chosen)

    path_tokens = tl.load(candidates + step * K + chosen, slot < slots)
    path_scores = tl.load(pair_scores + (step * K + came_from)[:, None] * K + option, present)
    tl.store(tokens + step, path_tokens, slot < slots)
    tl.store(scores + step[:, None] * K + option, path_scores, present)


def selector_walk(
    logits: Tensor,
    candidates: Tensor,
    gates: Tensor,
    predecessors: Tensor,
    successors: Tensor,
    anchors: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    starts: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    assert predecessors.is_contiguous() and successors.is_contiguous(), "the codebooks are dense"
    rows, slots, k = candidates.shape
    rank = gates.shape[-1]
    block_k = max(16, triton.next_power_of_2(k))
    block_r = max(16, min(triton.next_power_of_2(rank), TILE // block_k))

    candidates = candidates.contiguous()
    pair_scores = logits.new_empty(rows, slots, k, k, dtype=torch.float32)
    choices = logits.new_empty(rows, slots, k, dtype=torch.int32)
    launcher(transitions_kernel, rows, slots)(
        logits.contiguous(),
        candidates,
        gates.contiguous(),
        predecessors,
        successors,
        anchors.contiguous(),
        temperature.contiguous(),
        seeds.contiguous(),
        starts.contiguous(),
        pair_scores,
        choices,
        slots,
        k,
        rank,
        block_k,
        block_r,
    )
    return *walk(candidates, pair_scores, choices), pair_scores


def walk(candidates: Tensor, pair_scores: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
    """Follows what `store_transitions` left. All three are dense."""
    rows, slots, k = candidates.shape
    tokens, scores = candidates.new_empty(rows, slots), pair_scores.new_empty(rows, slots, k)
    blocks = max(32, triton.next_power_of_2(slots)), max(16, triton.next_power_of_2(k))
    # In a single warp the serial sums need no barriers.
    launcher(walk_kernel, rows)(candidates, pair_scores, choices, tokens, scores, slots, k, *blocks, num_warps=1)
    return tokens, scores
