"""One program per request. In PyTorch the noise alone would take more launches than the drafter's layer does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs
from specdec.ops.pick.noise_kernel import gumbel
from specdec.ops.ranking import UNRANKED, to_columns, to_ranks

MOST_NODES = 16  # and the most children of one, so that one compilation serves every beam


@triton.jit
def log_sum_exp(x: tl.tensor) -> tl.tensor:
    peak = tl.max(x, 1)
    return (peak + tl.log(tl.sum(tl.exp(x - peak[:, None]), 1)))[:, None]


@triton.jit(
    do_not_specialize=["nodes", "children", "width"],
    do_not_specialize_on_alignment=["temperatures", "seeds", "indices"],
)
def extend_beam_kernel(
    scores: tl.tensor,
    logprobs: tl.tensor,
    tokens: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    indices: tl.tensor,
    paths: tl.tensor,
    chosen: tl.tensor,
    nodes: int,
    children: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    node, child = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    column, present = node * children + child, (node < nodes) & (child < children)
    at = row * nodes * children + column
    plain = tl.where(child < children, tl.load(logprobs + at, present, 0.0), -float("inf"))
    noise = gumbel(tl.load(seeds + row), tl.load(indices + row), tl.load(tokens + at, present, 0))
    noisy = plain + tl.load(temperatures + row).to(tl.float32) * noise
    path = tl.load(scores + row * nodes + node, node < nodes, 0.0) + noisy - log_sum_exp(noisy) + log_sum_exp(plain)
    tl.store(paths + at, path, present)

    ranks = to_ranks(path, column, present)
    best = tl.max(tl.where(node == 0, ranks, UNRANKED))
    for place in range(width):
        tl.store(chosen + row * width + place, to_columns(best))
        ranks = tl.where(ranks == best, UNRANKED, ranks)
        best = tl.max(ranks)


def extend_beam(
    scores: Tensor, logprobs: Tensor, tokens: Tensor, temperature: Tensor, seeds: Tensor, indices: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    (rows, nodes), count = scores.shape, tokens.shape[1]
    assert max(nodes, count // nodes) <= MOST_NODES and width <= count, "the beam fits one program"
    paths, chosen = logprobs.new_empty(rows, count, dtype=torch.float32), tokens.new_empty(rows, width)
    inputs = (x.contiguous() for x in (scores, logprobs, tokens, temperature, seeds, indices))
    launcher(extend_beam_kernel, rows)(*inputs, paths, chosen, nodes, count // nodes, width, MOST_NODES, num_warps=1)
    return paths, chosen
