"""The token losses, which never hold all logits, and the weights of a block's slots."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.code import find_code
from specdec.drafters.vocabulary import Softmax
from specdec.errors import require
from specdec.ops.precision import widen
from specdec.ops.table import Ops

LOGITS_AT_ONCE = 2**28
COPIES_FOR_DIVERGENCE = 8  # it holds about this many times the bytes of a chunk's logits
DPACE_ALPHA = 0.5
LK_ETA = 3.0  # the larger, the sooner lk_hybrid turns to total variation


class TokenLosses(NamedTuple):
    losses: Tensor  # [...], the only one with a gradient
    cross_entropy: Tensor  # [...] of the labels
    logits: Tensor  # [..., K] the best, in falling order
    candidates: Tensor  # [..., K] their tokens


def token_losses(
    kind: str, states: Tensor, labels: Tensor, teacher: Tensor | None, softmax: Softmax, top_k: int, ops: Ops
) -> TokenLosses:
    """Of states [..., H] for labels [...]. All kinds but cross-entropy need the target's states, as `teacher`."""
    hidden, wanted = states.flatten(0, -2), softmax.column_of_token[labels.flatten()]
    head = softmax.head if softmax.own_head is None else softmax.own_head
    rest = min(top_k, len(head)), ops, softmax.offsets
    if teacher is None:
        losses, logits, columns = HeadLoss.apply(hidden, head, wanted, *rest)
        surprise = losses.detach()
    else:
        losses, logits, columns, surprise = HeadDivergence.apply(
            hidden, teacher.flatten(0, -2), head, wanted, kind, *rest, softmax.head
        )
    return TokenLosses(
        *(x.unflatten(0, labels.shape) for x in (losses, surprise, logits, softmax.token_of_column[columns]))
    )


class HeadLoss(torch.autograd.Function):
    """Cross-entropy through a frozen head, some rows at a time.

    A row's gradient is its loss's gradient times a vector of size H, so that vector is all that backward needs.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, labels: Tensor, top_k: int, ops: Ops, offsets: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """hidden [N, H], head [V, H] and labels [N] to the losses [N], and the best logits and columns [N, top_k].

        `offsets` [V] are added to the logits for the loss alone.
        """
        results, rows = [], max(1, LOGITS_AT_ONCE // len(head))
        for states, wanted in zip(hidden.to(head.dtype).split(rows), labels.split(rows), strict=True):
            logits = states @ head.T
            best, columns = ops.top_k(logits, top_k)
            losses = ops.cross_entropy(shift(logits, offsets), wanted)  # leaves its gradient in `logits`
            results.append((losses, best, columns, logits @ head))
        losses, best, columns, directions = (torch.cat(parts) for parts in zip(*results, strict=True))
        ctx.save_for_backward(directions)
        ctx.mark_non_differentiable(best, columns)
        return losses, best, columns

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0][:, None] * ctx.saved_tensors[0], *[None] * 5


class HeadDivergence(torch.autograd.Function):
    """As `HeadLoss`, for the distance from the target's distribution, which its states give."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        teacher: Tensor,
        head: Tensor,
        labels: Tensor,
        kind: str,
        top_k: int,
        ops: Ops,
        offsets: Tensor | None = None,
        teacher_head: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """`teacher` is [N, H]. After `HeadLoss`'s results comes the cross-entropy [N], without a gradient."""
        teacher_head = head if teacher_head is None else teacher_head
        copies = 2 if kind == "kl" and ops.backend != "reference" else COPIES_FOR_DIVERGENCE
        results, rows = [], max(1, LOGITS_AT_ONCE // copies // len(head))
        measure = divergence(kind)
        chunks = (x.split(rows) for x in (hidden.to(head.dtype), teacher.to(head.dtype), labels))
        for states, theirs, wanted in zip(*chunks, strict=True):
            logits, teacher_logits = states @ head.T, theirs @ teacher_head.T
            best, columns = ops.top_k(logits, top_k)
            if kind == "kl":  # the default on a GPU, so it has a kernel, which leaves its gradient in `logits`
                (losses, surprise), gradient = ops.kl(logits, teacher_logits, wanted, offsets), logits
            else:
                log_q, log_p = (shift(widen(x), offsets).log_softmax(-1) for x in (logits, teacher_logits))
                losses, gradient = measure(log_q, log_p, wanted)
                surprise = -log_q.gather(1, wanted[:, None])[:, 0]
            results.append((losses, best, columns, surprise, gradient.to(head.dtype) @ head))
        losses, best, columns, surprise, directions = (torch.cat(parts) for parts in zip(*results, strict=True))
        ctx.save_for_backward(directions)
        ctx.mark_non_differentiable(best, columns, surprise)
        return losses, best, columns, surprise

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0][:, None] * ctx.saved_tensors[0], *[None] * 8


def kl(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    """From the drafter's and the target's log-probabilities [N, V], the losses [N] and their logits' gradient."""
    p = log_p.exp()
    return (p * (log_p - log_q)).sum(-1), log_q.exp() - p


def total_variation(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    q = log_q.exp()
    excess = q - log_p.exp()
    signed = q * excess.sign() / 2
    return excess.abs().sum(-1) / 2, signed - q * signed.sum(-1, keepdim=True)


def lk_hybrid(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    """Total variation is what acceptance loses, but has almost no gradient until the distributions overlap."""
    (far, far_gradient), (near, near_gradient) = kl(log_q, log_p), total_variation(log_q, log_p)
    weight = torch.exp(-LK_ETA * (1 - near))  # of KL; no gradient goes through it
    return near.lerp(far, weight), near_gradient.lerp_(far_gradient, weight[:, None])


DIVERGENCES = {"kl": kl, "total_variation": total_variation, "lk_hybrid": lk_hybrid}


def divergence(kind: str) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
    """One of ours, or a user's file.py:function, as a function that takes the labels' columns [N] too."""
    if kind in DIVERGENCES:
        return lambda log_q, log_p, labels: DIVERGENCES[kind](log_q, log_p)
    function = find_code(kind, "train.loss")
    require(callable(function), f"train.loss is {kind}, which is no function: name one.")
    return partial(with_gradient, function)


@torch.enable_grad()
def with_gradient(
    function: Callable[..., Tensor], log_q: Tensor, log_p: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    logits = log_q.detach().requires_grad_()
    losses = function(logits.log_softmax(-1), log_p, labels)
    fits = isinstance(losses, Tensor) and losses.shape == labels.shape and losses.requires_grad
    require(fits, "The function of train.loss must give one loss per row, which depends on the drafter's logits.")
    return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]


def shift(logits: Tensor, offsets: Tensor | None) -> Tensor:
    return logits if offsets is None else logits.add_(offsets)


def decay_gamma(block_size: int, given: float | None) -> float:
    """By default the paper's, at its three block sizes."""
    return given or float(np.interp(block_size, [2, 8, 10, 16, 64], [1, 4, 5, 7, 28]))


def slot_weights(kind: str, losses: Tensor, valid: Tensor, gamma: float | None = None) -> Tensor:
    """[A, T - 1], summing to 1. A slot counts only if those before it are right, so early ones weigh more."""
    if kind == "decay":
        slots = losses.shape[1]
        weights = valid * torch.exp(-torch.arange(slots, device=losses.device) / decay_gamma(slots + 1, gamma))
    else:  # D-PACE: what the slot adds to the expected acceptance, with the chances smoothed
        reached = ((1 - DPACE_ALPHA) * torch.exp(-losses.detach()) + DPACE_ALPHA).cumprod(dim=1) * valid
        weights = reached.flip(1).cumsum(dim=1).flip(1)
    return weights / weights.sum()


def acceptance_length(right: Tensor) -> Tensor:
    """From whether each slot [A, S] has drafted its label."""
    return 1 + right.cumprod(dim=1).sum() / len(right)


def batch_weight(filled: np.ndarray, gamma: float | None) -> float:
    """What a batch counts for among those of a step: the sum of its decay weights, before they are normalised."""
    return float(filled @ np.exp(-np.arange(len(filled)) / decay_gamma(len(filled) + 1, gamma)))
