"""One program holds a row's guesses in registers, and takes the best one on offer for each node in turn."""

import triton
import triton.language as tl

from specdec.ops import tree
from specdec.ops.launch import launcher, wait_for_inputs
from specdec.ops.tree import MAX_NODES, DraftTree, Tree

RAREST = tl.constexpr(tree.RAREST)
NEVER = tl.constexpr(float("-inf"))


@triton.jit(
    do_not_specialize=["count", "nodes", "levels"],
    do_not_specialize_on_alignment=["guess_tokens", "guess_parents", "guess_scores"],
)
def prune_tree_kernel(
    guess_tokens: tl.tensor,
    guess_parents: tl.tensor,
    guess_scores: tl.tensor,
    drafts: tl.tensor,
    parents: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    count: int,
    nodes: int,
    levels: int,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, index, node = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, BLOCK_N)
    at, present = row * count + index, index < count
    guess, named = tl.load(guess_tokens + at, present, 0), tl.load(guess_parents + at, present, -2)
    follows = tl.where((named >= -1) & (named < count), named, -2).to(tl.int32)
    before = tl.load(guess_scores + row * count + follows, follows >= 0, 0.0).to(tl.float32)
    logprob = tl.load(guess_scores + at, present, 0.0).to(tl.float32) - before
    logprob = tl.where(logprob > RAREST, tl.minimum(logprob, 0.0), NEVER)  # which NaN is not

    offered, offered_by = tl.where(follows == -1, logprob, NEVER), tl.zeros([BLOCK], tl.int32)
    token_of, parent_of = tl.zeros([BLOCK_N], tl.int64), tl.where(node == 0, 0, -1)
    depth_of, lineage = tl.where(node == 0, 0, 1), tl.full([BLOCK_N], 1, tl.int64) << node.to(tl.int64) | 1
    for new in range(1, nodes):
        score = tl.max(offered, 0)
        best = tl.min(tl.where(offered == score, index * BLOCK_N + offered_by, BLOCK * BLOCK_N), 0)
        token, parent = tl.load(guess_tokens + row * count + best // BLOCK_N), best % BLOCK_N
        depth, is_new = tl.sum(tl.where(node == parent, depth_of, 0), 0) + 1, (node == new) & (score > NEVER)
        lineage |= tl.where(is_new, tl.sum(tl.where(node == parent, lineage, 0), 0), 0)
        token_of, parent_of = tl.where(is_new, token, token_of), tl.where(is_new, parent, parent_of)
        depth_of = tl.where(is_new, depth, depth_of)

        same = (offered > NEVER) & (offered_by == parent) & (guess == token)
        first, last = tl.min(tl.where(same, index, BLOCK), 0), tl.max(tl.where(same, index, -3), 0)
        opens = ((follows == first) | (follows == last)) & (depth < levels)
        offered = tl.where(opens, score + logprob, tl.where(same, NEVER, offered))
        offered_by = tl.where(opens, new, offered_by)

    tl.store(drafts + row * (nodes - 1) + node - 1, token_of, (node > 0) & (node < nodes))
    tl.store(parents + row * nodes + node, parent_of, node < nodes)
    tl.store(depths + row * nodes + node, depth_of, node < nodes)
    tl.store(ancestors + row * nodes + node, lineage, node < nodes)


def prune_tree(guesses: DraftTree, nodes: int, levels: int) -> Tree:
    rows, count = guesses.tokens.shape
    assert count > 0 and levels > 0 and nodes <= MAX_NODES, "there is something to take, and its ancestors fit"
    drafts, parents, depths, ancestors = (guesses.tokens.new_empty(rows, n) for n in (nodes - 1, nodes, nodes, nodes))
    block = max(64, triton.next_power_of_2(count))
    launcher(prune_tree_kernel, rows)(
        *(x.contiguous() for x in guesses),
        drafts,
        parents,
        depths,
        ancestors,
        count,
        nodes,
        levels,
        block,
        MAX_NODES,
        num_warps=max(1, block // 512),  # reductions within one warp need no shared memory
    )
    return Tree(drafts, parents, depths, ancestors, levels + 1)
