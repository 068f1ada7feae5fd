import torch
from torch import Tensor

from specdec.ops.pick.noise import gumbel
from specdec.ops.precision import widen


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
    """Choose one candidate per slot, left to right, each given the one before it.

    logits, candidates: [R, S, K] for the S slots after the anchor; gates: [R, S, rank];
    predecessors, successors: [V, rank]; anchors, temperature, seeds and starts (the anchor's index): [R].
    Returns the tokens [R, S], the float32 scores [R, S, K] without noise that they were chosen by, and the scores
    [R, S, K, K] after each candidate of the slot before, which for the first slot are all the anchor.
    """
    queries = widen(predecessors[previous_tokens(candidates, anchors)]) * gates[:, :, None]
    pair_scores = logits[:, :, None] + queries @ widen(successors[candidates]).mT
    return *walk(candidates, pair_scores, temperature, seeds, starts), pair_scores.float()


def previous_tokens(candidates: Tensor, anchors: Tensor) -> Tensor:
    """[R, S, K] the tokens that can come before each slot."""
    return torch.cat([anchors[:, None, None].expand_as(candidates[:, :1]), candidates[:, :-1]], dim=1)


def walk(
    candidates: Tensor, pair_scores: Tensor, temperature: Tensor, seeds: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    indices = starts[:, None, None] + 1 + torch.arange(candidates.shape[1], device=starts.device)[:, None]
    noise = temperature[:, None, None] * gumbel(seeds[:, None, None], indices, candidates)

    row, choice, tokens, scores = torch.arange(len(starts), device=starts.device), torch.zeros_like(starts), [], []
    for slot in range(candidates.shape[1]):
        scores.append(pair_scores[row, slot, choice])
        choice = (scores[-1] + noise[:, slot]).argmax(dim=-1)
        tokens.append(candidates[row, slot, choice])
    return torch.stack(tokens, dim=1), torch.stack(scores, dim=1).float()
