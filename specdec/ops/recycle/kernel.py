import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs
from specdec.ops.ranking import to_columns, to_ranks
from specdec.ops.recycle.reference import Trust
from specdec.ops.selector_walk.kernel import load_options, store_transitions, walk


@triton.jit(
    do_not_specialize=["places", "width"],
    do_not_specialize_on_alignment=["slots", "candidates", "old_scores", "anchors", "temperatures", "seeds", "starts"],
)
def recycle_kernel(
    verified: tl.tensor,
    slots: tl.tensor,
    candidates: tl.tensor,
    old_scores: tl.tensor,
    anchors: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    starts: tl.tensor,
    new_candidates: tl.tensor,
    new_scores: tl.tensor,
    choices: tl.tensor,
    bonus: float,
    share: float,
    fade: float,
    places: int,
    width: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1)
    step, option, node = row * places + place, tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_W)[None, :]
    previous, current = load_options(candidates, anchors, row, place, step, K, BLOCK_K)

    verified += tl.load(slots + row) * 3 * width
    ahead = tl.load(verified + 2 * width + node, node < width, -1) - tl.load(starts + row)
    is_option = option < K
    matches = (tl.load(verified + node, node < width, -1) == previous[:, None]) & (ahead >= 0) & is_option[:, None]
    by_node = tl.where(matches, tl.maximum(1 - fade * tl.abs(ahead - place).to(tl.float32), 0.0), 0.0)
    weights = tl.max(by_node, 1)  # [previous], as are the picks
    picks = tl.load(verified + width + to_columns(tl.max(to_ranks(by_node, node, node < width), 1)))
    is_pair = is_option[:, None] & is_option
    scores = tl.load(old_scores + (step * K + option[:, None]) * K + option, is_pair, -float("inf")).to(tl.float32)

    if K > 1:
        is_best = option == to_columns(tl.max(to_ranks(weights, option, is_option), 0))
        pick, after_best = tl.sum(tl.where(is_best, picks, 0)), tl.sum(tl.where(is_best[:, None], scores, 0.0), 0)
        worst = to_columns(tl.max(to_ranks(-after_best, option, is_option), 0))
        is_missing = (tl.max(weights) > 0) & (tl.sum(((current == pick) & is_option).to(tl.int32)) == 0)
        current = tl.where(is_missing & (option == worst), pick, current)
    tl.store(new_candidates + step * K + option, current, is_option)

    top = tl.where(is_option, tl.max(scores, 1), 0.0)[:, None]
    odds, weights = tl.exp(scores - top), weights[:, None]
    raised = odds * tl.exp(bonus * weights) + share * weights * tl.sum(odds, 1)[:, None]
    is_pick = (picks[:, None] == current[None, :]) & (weights > 0)
    scores = tl.where(is_pick, top + tl.log(tl.where(is_pick, raised, 1.0)), scores)
    store_transitions(scores, current, temperatures, seeds, starts, new_scores, choices, row, place, step, K, BLOCK_K)


def recycle(
    verified: Tensor,
    slots: Tensor,
    candidates: Tensor,
    pair_scores: Tensor,
    anchors: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    starts: Tensor,
    trust: Trust,
) -> tuple[Tensor, Tensor, Tensor]:
    assert verified.is_contiguous(), "the state of the slots is dense"
    (rows, places, k), width = candidates.shape, verified.shape[2]
    candidates, new_candidates = candidates.contiguous(), candidates.new_empty(rows, places, k)
    new_scores = candidates.new_empty(rows, places, k, k, dtype=torch.float32)
    choices = candidates.new_empty(rows, places, k, dtype=torch.int32)
    launcher(recycle_kernel, rows, places)(
        verified,
        slots.contiguous(),
        candidates,
        *(x.contiguous() for x in (pair_scores, anchors, temperature, seeds, starts)),
        new_candidates,
        new_scores,
        choices,
        *map(float, trust),
        places,
        width,
        k,
        max(16, triton.next_power_of_2(k)),
        max(64, triton.next_power_of_2(width)),
    )
    return walk(new_candidates, new_scores, choices)[0], new_candidates, new_scores
