from typing import NamedTuple

import torch
from torch import Tensor

from specdec.ops.selector_walk.reference import previous_tokens, walk


class Trust(NamedTuple):
    """What a pick counts for beside the drafter's scores. It cannot change the output."""

    bonus: float = 2.0  # added to its logit
    share: float = 0.9  # and then to its probability, so that it wins wherever the drafter is in doubt
    fade: float = 0.3  # of both, for each place that it has moved by, since a wrong draft may drop or add a token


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
    """Favour after each token what the target picked after it in a draft that it refused.

    verified [slots, 3, W] holds earlier windows: their tokens, the target's pick after each, and their indices.
    slots [R] are the rows' entries in it. The others are as for `selector_walk`. Of several equal tokens the nearest
    counts, and then the first. If a place's nearest pick is no candidate, it takes the place of the least likely.
    Returns the tokens [R, S] of a new walk, the new candidates, and their float32 scores [R, S, K, K].
    """
    (_, count, k), device = candidates.shape, candidates.device
    tokens, picks, indices = verified[slots, :, None, None].unbind(1)  # [R, 1, 1, W] each
    ahead = indices - starts[:, None, None, None]
    matches = (tokens == previous_tokens(candidates, anchors)[..., None]) & (ahead >= 0)
    moved = (ahead - torch.arange(count, device=device)[:, None, None]).abs()
    weights, nearest = (matches * (1 - trust.fade * moved).clamp(min=0)).max(dim=3, keepdim=True)  # [R, S, K, 1]
    picks, scores = picks.take_along_dim(nearest, dim=3), pair_scores.float()

    weight, best = weights.max(dim=2, keepdim=True)
    pick, worst = picks.take_along_dim(best, dim=2)[..., 0], scores.take_along_dim(best, dim=2).argmin(dim=3)
    is_missing = (weight[..., 0] > 0) & (candidates != pick).all(dim=2, keepdim=True) & (k > 1)
    candidates = torch.where(is_missing & (torch.arange(k, device=device) == worst), pick, candidates)

    added = scores.logsumexp(dim=3, keepdim=True) + (trust.share * weights).log()
    is_pick = (picks == candidates[:, :, None]) & (weights > 0)
    scores = torch.where(is_pick, torch.logaddexp(scores + trust.bonus * weights, added), scores)
    return walk(candidates, scores, temperature, seeds, starts)[0], candidates, scores
