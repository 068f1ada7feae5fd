import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher, wait_for_inputs
from specdec.ops.ranking import to_columns, to_ranks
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
    new_scores: tl.tensor,
    choices: tl.tensor,
    bonus: float,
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
    start, indices = tl.load(starts + row), tl.load(verified + 2 * width + node, node < width, -1)
    matches = (tl.load(verified + node, node < width, -1) == previous[:, None]) & (indices >= start)
    gains = tl.where(matches, tl.maximum(bonus - fade * tl.abs(indices - start - place).to(tl.float32), 0.0), 0.0)
    picks = tl.load(verified + width + to_columns(tl.max(to_ranks(gains, node, node < width), 1)))

    is_pair = (option[:, None] < K) & (option < K)
    scores = tl.load(old_scores + (step * K + option[:, None]) * K + option, is_pair, 0.0).to(tl.float32)
    scores += tl.where(picks[:, None] == current[None, :], tl.max(gains, 1)[:, None], 0.0)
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
    bonus: float,
    fade: float,
) -> tuple[Tensor, Tensor]:
    assert verified.is_contiguous(), "the state of the slots is dense"
    (rows, places, k), width = candidates.shape, verified.shape[2]
    candidates = candidates.contiguous()
    new_scores = candidates.new_empty(rows, places, k, k, dtype=torch.float32)
    choices = candidates.new_empty(rows, places, k, dtype=torch.int32)
    launcher(recycle_kernel, rows, places)(
        verified,
        slots.contiguous(),
        candidates,
        *(x.contiguous() for x in (pair_scores, anchors, temperature, seeds, starts)),
        new_scores,
        choices,
        bonus,
        fade,
        places,
        width,
        k,
        max(16, triton.next_power_of_2(k)),
        max(64, triton.next_power_of_2(width)),
    )
    return walk(candidates, new_scores, choices)[0], new_scores
