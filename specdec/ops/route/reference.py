import torch
from torch import Tensor

from specdec.ops.precision import widen
from specdec.ops.routing import Routing


def route(logits: Tensor, k: int, normalized: bool) -> Routing:
    """Each token takes the experts with the k largest of its logits [N, E], and of equal ones the first."""
    tokens, experts = logits.shape
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :k]
    weights = widen(logits).softmax(1).gather(1, chosen)
    if normalized:
        weights = weights / weights.sum(1, keepdim=True)

    unused, numbers = tokens * k, torch.arange(tokens * k, dtype=torch.int32, device=logits.device)
    pairs = numbers.new_full((experts, tokens), unused).scatter_(0, chosen.T, numbers.view(tokens, k).T)
    return Routing(weights, pairs.sort(dim=1).values, (pairs != unused).sum(1, dtype=torch.int32))
