import torch
from torch import Tensor

from specdec.ops.selector_walk.reference import previous_tokens, walk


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
    """Raise the score of each candidate that the target picked after the same token, in a draft that it refused.

    verified [slots, 3, W] holds earlier windows: their tokens, the target's pick after each, and their indices.
    slots [R] are the rows' entries in it. The others are as for `selector_walk`. Of several equal tokens the nearest
    counts, and then the first. Its pick gains `bonus`, less `fade` for each place that the token has moved by.
    Returns the tokens [R, S] of a new walk, and the new float32 scores [R, S, K, K].
    """
    tokens, picks, indices = verified[slots, :, None, None].unbind(1)  # [R, 1, 1, W] each
    places = starts[:, None, None, None] + torch.arange(candidates.shape[1], device=starts.device)[:, None, None]
    matches = (tokens == previous_tokens(candidates, anchors)[..., None]) & (indices >= starts[:, None, None, None])
    gains = matches * (bonus - fade * (indices - places).abs()).clamp(min=0)  # [R, S, K, W]
    gain, nearest = gains.max(dim=3, keepdim=True)
    pair_scores = pair_scores.float() + gain * (picks.take_along_dim(nearest, dim=3) == candidates[:, :, None])
    return walk(candidates, pair_scores, temperature, seeds, starts)[0], pair_scores
