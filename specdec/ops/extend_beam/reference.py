import torch
from torch import Tensor

from specdec.ops.pick.noise import gumbel


def extend_beam(
    scores: Tensor, logprobs: Tensor, tokens: Tensor, temperature: Tensor, seeds: Tensor, indices: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """One depth of a beam search. Each of B nodes with float32 log-probabilities scores [R, B] has K children.

    logprobs (float32, given the parent) and tokens: [R, B * K]; temperature, seeds and the children's indices: [R].
    The noise that the target will draw with moves probability among siblings, and leaves their sum as it is.

    Returns the log-probabilities [R, B * K] of the children's paths, and which children [R, width] to go on from:
    the first node's best, and then the best of the others, in falling order. Ties may go either way.
    """
    noise = temperature[:, None] * gumbel(seeds[:, None], indices[:, None], tokens)
    plain, noisy = (x.float().unflatten(1, (scores.shape[1], -1)) for x in (logprobs, logprobs + noise))
    paths = scores[..., None] + noisy.log_softmax(dim=-1) + plain.logsumexp(dim=-1, keepdim=True)
    first = paths[:, 0].argmax(dim=-1, keepdim=True)
    return paths.flatten(1), paths.flatten(1).nan_to_num().scatter(1, first, torch.inf).topk(width).indices
