"""DSpark's token loss. As those of drafters/losses.py it never holds all logits, but its head can be trained."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from specdec.drafters.losses import COPIES_FOR_DIVERGENCE, LOGITS_AT_ONCE
from specdec.ops.precision import widen


def score_rows(
    logits: Tensor,
    teacher_logits: Tensor | None,
    labels: Tensor,
    offsets: Tensor | None,
    distance: Callable[..., tuple[Tensor, Tensor]] | None,
    loss_weight: float,
    cross_entropy_weight: float,
) -> tuple[Tensor, ...]:
    """From logits [N, V]: the losses' gradient [N, V], and the losses, cross-entropies, overlaps and best columns [N].

    The overlap, 1 - total variation, is the chance that a sampled draft is kept. Without the teacher's logits, the
    target's distribution is taken to be all on the label.
    """

    def log_softmax(x: Tensor) -> Tensor:
        return (widen(x) if offsets is None else widen(x) + offsets).log_softmax(-1)

    log_q = log_softmax(logits)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    cross_entropy, to_label = -(log_q * is_label).sum(-1), log_q.exp() - is_label.to(log_q.dtype)
    if teacher_logits is None or distance is None:
        losses, gradient, overlap = cross_entropy, to_label, torch.exp(-cross_entropy)
    else:
        log_p = log_softmax(teacher_logits)
        (losses, gradient), overlap = distance(log_q, log_p, labels), torch.minimum(log_q, log_p).exp().sum(-1)
    gradient = (loss_weight * gradient + cross_entropy_weight * to_label).to(logits.dtype)
    losses = loss_weight * losses + cross_entropy_weight * cross_entropy
    return gradient, losses, cross_entropy, overlap, logits.argmax(-1)


class BiasedLoss(torch.autograd.Function):
    """The loss of the logits states @ [head, table].T, some rows at a time. The head is frozen.

    The table's gradient weighs each row by what only backward knows, so for that the logits are computed again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        table: Tensor | None,
        head: Tensor,
        teacher: Tensor | None,
        labels: Tensor,
        score: Callable[..., tuple[Tensor, ...]],
    ) -> tuple[Tensor, ...]:
        """states [N, H + R] and table [V, R], or [N, H] and None; teacher [N, H]. Returns `score`'s figures."""
        columns = head if table is None else torch.cat([head, table.to(head.dtype)], dim=1)
        states, size = states.to(head.dtype), max(1, LOGITS_AT_ONCE // COPIES_FOR_DIVERGENCE // len(head))

        def chunks() -> Iterator[tuple[slice, tuple[Tensor, ...]]]:
            for start in range(0, len(states), size):
                rows = slice(start, start + size)
                theirs = None if teacher is None else teacher[rows].to(head.dtype) @ head.T
                yield rows, score(states[rows] @ columns.T, theirs, labels[rows])

        results = [(gradient @ columns, *figures) for _, (gradient, *figures) in chunks()]
        directions, losses, *figures = (torch.cat(parts) for parts in zip(*results, strict=True))
        ctx.chunks, ctx.biases = chunks, states[:, head.shape[1] :]
        ctx.save_for_backward(directions)
        ctx.mark_non_differentiable(*figures)
        return losses, *figures

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights = gradients[0][:, None]
        of_table: Any = None
        if ctx.needs_input_grad[1]:
            biases = (weights * ctx.biases).to(ctx.biases.dtype)
            of_table = sum(widen(gradient.T @ biases[rows]) for rows, (gradient, *_) in ctx.chunks())
        return weights * ctx.saved_tensors[0], of_table, *[None] * 4
