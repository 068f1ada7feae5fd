"""No walk is needed: a node is reached if its ancestors' bits lie among those of the nodes that are right."""

import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs
from specdec.ops.tree import MAX_NODES, Path, Tree


@triton.jit(do_not_specialize=["width", "longest", "drafted"], do_not_specialize_on_alignment=["chain"])
def tree_path_kernel(
    parents: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    window: tl.tensor,
    picked: tl.tensor,
    chain: tl.tensor,
    path_nodes: tl.tensor,
    path_tokens: tl.tensor,
    path_picked: tl.tensor,
    summary: tl.tensor,
    width: int,
    longest: int,
    drafted: int,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, node = tl.program_id(0), tl.arange(0, BLOCK)
    at, present, bit = row * width + node, node < width, tl.full([BLOCK], 1, tl.int64) << node.to(tl.int64)
    parent, depth = tl.load(parents + at, present, -1).to(tl.int32), tl.load(depths + at, present, 0).to(tl.int32)
    lineage, token = tl.load(ancestors + at, present, 0), tl.load(window + at, present, 0)
    pick, wanted = tl.load(picked + at, present, 0), tl.load(picked + row * width + parent, parent >= 0, -1)

    wrong = tl.sum(tl.where((node > 0) & (token != wanted), bit, 0), 0)
    best = tl.max(tl.where(present & (lineage & wrong == 0), depth * BLOCK + BLOCK - 1 - node, 0), 0)
    deepest, last = best // BLOCK, BLOCK - 1 - best % BLOCK
    path = tl.sum(tl.where(node == last, lineage, 0), 0)
    on_path = path & bit != 0
    child = tl.min(tl.where((parent == last) & (node > 0), node, BLOCK), 0)
    refused = tl.load(window + row * width + child, child < BLOCK, -1)

    # The path's nodes write the places of their depths, and every place beyond is written by the node of its number.
    place, beyond = row * longest + depth, (node > deepest) & (node < longest)
    tl.store(path_nodes + place, at, on_path)
    tl.store(path_tokens + place, token, on_path)
    tl.store(path_picked + place, pick, on_path)
    place = row * longest + node
    tl.store(path_nodes + place, at, beyond)
    tl.store(path_tokens + place, tl.where(node == deepest + 1, refused, -1), beyond)
    tl.store(path_picked + place, pick, beyond)

    foreseen = 0
    if chain is not None:
        guess = tl.load(chain + row * drafted + depth, on_path & (depth < drafted), -1)
        foreseen = tl.min(tl.where(on_path & (guess != pick), depth, deepest + 1), 0)
    tl.store(summary + 2 * row, path)
    tl.store(summary + 2 * row + 1, 1 + foreseen)


def tree_path(tree: Tree, window: Tensor, picked: Tensor, chain: Tensor | None) -> Path:
    rows, width = window.shape
    path = Path(*(picked.new_empty(rows, columns) for columns in (tree.longest, tree.longest, tree.longest, 2)))
    launcher(tree_path_kernel, rows)(
        *(x.contiguous() for x in (tree.parents, tree.depths, tree.ancestors, window, picked)),
        None if chain is None else chain.contiguous(),
        *path,
        width,
        tree.longest,
        0 if chain is None else chain.shape[1],
        MAX_NODES,
        num_warps=1,
    )
    return path
