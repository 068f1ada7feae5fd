"""Best-first growth with little left to do in series.

One kernel sorts the children that any node could have. A node then offers only its best child that is not yet in the
tree, so the frontier has one entry a node, and fits the registers of one warp. Costs are negative log-probabilities
in fixed point, since a warp finds the least of its integers in one instruction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops import tree
from specdec.ops.batch import Window
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs
from specdec.ops.pick.noise_kernel import gumbel
from specdec.ops.tree import Growth, Hint, Tree, levels_of

RAREST = tl.constexpr(tree.RAREST)
UNITS = tl.constexpr(1024.0)  # to a nat
ABSENT = tl.constexpr(1 << 22)  # more than any path costs, and the sum of the two leaves a byte free in an int32
LISTS_READ_AHEAD = tl.constexpr(1024)


@triton.jit(
    do_not_specialize=["row_stride", "level_stride", "option_stride", "drafted", "hinted"],
    do_not_specialize_on_alignment=["candidates", "scores", "hint", "hint_logprobs"],
)
def sort_children_kernel(
    candidates: tl.tensor,
    scores: tl.tensor,
    hint: tl.tensor,
    hint_logprobs: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    starts: tl.tensor,
    children: tl.tensor,
    row_stride: int,
    level_stride: int,
    option_stride: int,
    drafted: int,
    hinted: int,
    softness: float,
    miss: float,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """children[row, level, the parent's option] lists cost << 8 | option, cheapest first. Option K is the hint's."""
    wait_for_inputs()
    row, level, parent = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    option = tl.arange(0, BLOCK)
    is_candidate, step = (option < K) & (level < drafted), row * drafted + level
    chances, before = tl.full([BLOCK], -float("inf"), tl.float32), tl.where(parent < K, parent, 0)
    if hint is not None:
        follows_hint, at = (parent == K) & (level < hinted), row * hinted + level
        guess, by_hint = tl.load(hint + at, follows_hint, -1), tl.load(hint_logprobs + at, follows_hint, -float("inf"))
        was_hinted = (parent == K) & (level > 0) & (level <= hinted)
        earlier = tl.load(candidates + (step - 1) * K + option, is_candidate & was_hinted, -1)
        place = tl.min(tl.where(earlier == tl.load(hint + at - 1, was_hinted, -2), option, K), 0)
        before = tl.where(place < K, place, before)
    tokens = tl.load(candidates + step * K + option, is_candidate, 0)
    scores += row * row_stride + level * level_stride + before * option_stride
    noise = tl.load(temperatures + row) * gumbel(tl.load(seeds + row), tl.load(starts + row) + level + 1, tokens)
    logprobs = (tl.load(scores + option, is_candidate, 0.0).to(tl.float32) + noise) / softness
    logprobs = tl.where(option < K, logprobs, -float("inf"))
    logprobs -= tl.max(logprobs, 0)
    logprobs -= tl.log(tl.sum(tl.exp(logprobs), 0)) + miss
    chances = tl.where(is_candidate & (logprobs > RAREST), logprobs, chances)  # which NaN is not
    if hint is not None:
        same = is_candidate & (tokens == guess) & (by_hint > RAREST)
        by_hint = tl.maximum(by_hint, tl.max(tl.where(same, chances, -float("inf")), 0))
        chances = tl.where(same, -float("inf"), chances)
        chances = tl.where(option == K, by_hint, chances)

    costs = tl.where(chances > RAREST, tl.maximum(-chances, 0.0) * UNITS + 0.5, ABSENT).to(tl.int32)
    entries = costs << 8 | option
    ranks = tl.sum((entries[None, :] < entries[:, None]).to(tl.int32), 1)
    tl.store(children + ((row * tl.num_programs(1) + level) * (K + 1) + parent) * BLOCK + ranks, entries)


@triton.jit(
    do_not_specialize=["drafted", "hinted", "levels", "nodes"], do_not_specialize_on_alignment=["candidates", "hint"]
)
def grow_kernel(
    children: tl.tensor,
    candidates: tl.tensor,
    hint: tl.tensor,
    drafts: tl.tensor,
    parents: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    drafted: int,
    hinted: int,
    levels: int,
    nodes: int,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_for_inputs()
    LEVEL: tl.constexpr = (K + 1) * BLOCK
    row, node = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)
    children += row * levels * LEVEL
    # Reading all the lists' heads at once brings them into the L1 cache, so that no round of the loop waits for the L2.
    lists = tl.arange(0, LISTS_READ_AHEAD)
    first = tl.sum(tl.where(lists == K, tl.load(children + lists * BLOCK, lists < levels * (K + 1), 0), 0), 0)

    # By node: its path's cost; and of the child that it offers, the path's cost, and place in `children` << 8 | option.
    cost = tl.zeros([BLOCK_N], tl.int32)
    offered_cost = tl.where(node == 0, first >> 8, ABSENT)
    offered = tl.where(node == 0, (K * BLOCK) << 8 | first & 255, 0)
    came_as, parent_of = tl.zeros([BLOCK_N], tl.int32), tl.where(node == 0, 0, -1)
    # Its ancestors' bits, in halves, since only sums of 32 bits take one instruction.
    low, high = tl.where(node < 32, 1 << (node & 31), 0) | 1, tl.where(node < 32, 0, 1 << (node & 31))
    for new in range(1, nodes):
        best = tl.min(offered_cost << 6 | node, 0)
        parent, total = best & 63, best >> 6
        is_parent, is_new = node == parent, (node == new) & (total < ABSENT)
        taken = tl.sum(tl.where(is_parent, offered, 0), 0)
        sibling_at, depth = (taken >> 8) + 1, (taken >> 8) // LEVEL + 1
        child_at = depth * LEVEL + (taken & 255) * BLOCK
        sibling = tl.load(children + sibling_at, (total < ABSENT) & (sibling_at % BLOCK != 0), ABSENT << 8)
        child = tl.load(children + child_at, (total < ABSENT) & (depth < levels), ABSENT << 8)

        low |= tl.where(is_new, tl.sum(tl.where(is_parent, low, 0), 0), 0)
        high |= tl.where(is_new, tl.sum(tl.where(is_parent, high, 0), 0), 0)
        cost, came_as = tl.where(is_new, total, cost), tl.where(is_new, taken, came_as)
        parent_of = tl.where(is_new, parent, parent_of)
        entry, entry_at = tl.where(is_new, child, sibling), tl.where(is_new, child_at, sibling_at)
        offered_cost = tl.where(is_new | is_parent, cost + (entry >> 8), offered_cost)
        offered = tl.where(is_new | is_parent, entry_at << 8 | entry & 255, offered)

    level, option, is_guess = (came_as >> 8) // LEVEL, came_as & 255, (node > 0) & (parent_of >= 0)
    token = tl.load(candidates + (row * drafted + level) * K + option, is_guess & (option < K), 0)
    if hint is not None:
        token += tl.load(hint + row * hinted + level, is_guess & (option == K), 0)
    tl.store(drafts + row * (nodes - 1) + node - 1, token, (node > 0) & (node < nodes))
    tl.store(parents + row * nodes + node, parent_of, node < nodes)
    tl.store(depths + row * nodes + node, tl.where(node > 0, level + 1, 0), node < nodes)
    tl.store(ancestors + row * nodes + node, high.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64), node < nodes)


def grow_tree(block: Window, candidates: Tensor, scores: Tensor, hint: Hint | None, nodes: int, growth: Growth) -> Tree:
    anchors = block.anchors
    candidates, scores, (rows, drafted, k) = candidates.contiguous(), dense_rows(scores), candidates.shape
    levels = levels_of(drafted, hint, nodes)
    assert levels > 0 and nodes <= tree.MAX_NODES, "there is something to grow, and its ancestors fit"
    guesses, logprobs = (hint.tokens.contiguous(), hint.logprobs.contiguous()) if hint else (None, None)
    lengths, size = (drafted, hint.tokens.shape[1] if hint else 0), triton.next_power_of_2(k + 1)

    children = anchors.new_empty(rows, levels, k + 1, size, dtype=torch.int32)
    launcher(sort_children_kernel, rows, levels, k + 1)(
        candidates,
        scores,
        guesses,
        logprobs,
        block.temperature,
        block.seeds,
        block.batch.starts,
        children,
        *scores.stride()[:3],
        *lengths,
        *map(float, growth),
        k,
        size,
        num_warps=max(1, size // 32),
    )
    drafts, parents, depths, ancestors = (anchors.new_empty(rows, n) for n in (nodes - 1, nodes, nodes, nodes))
    outputs, sizes = (drafts, parents, depths, ancestors), (*lengths, levels, nodes, k, size, 32 if nodes <= 32 else 64)
    launcher(grow_kernel, rows)(children, candidates, guesses, *outputs, *sizes, num_warps=1)
    return Tree(*outputs, levels + 1)
