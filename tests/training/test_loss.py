import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from specdec.drafters import losses as loss
from specdec.drafters.losses import HeadDivergence, HeadLoss, slot_weights
from specdec.ops.table import load_ops


def test_the_chunked_loss_and_its_gradient_equal_the_dense_ones(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 7 * 50)
    hidden, head = torch.randn(30, 8, dtype=torch.float64, requires_grad=True), torch.randn(50, 8, dtype=torch.float64)
    labels, weights, saved = torch.randint(50, (30,)), torch.rand(30), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        losses, best, columns = HeadLoss.apply(hidden, head, labels, 3, load_ops("reference"))
    dense = F.cross_entropy(hidden @ head.T, labels, reduction="none")
    assert saved == [hidden.shape]
    torch.testing.assert_close((losses, best, columns), (dense, *(hidden @ head.T).topk(3)))
    torch.testing.assert_close(*(torch.autograd.grad((x * weights).sum(), hidden) for x in (losses, dense)))


@pytest.mark.parametrize("kind", ["kl", "total_variation", "lk_hybrid"])
def test_chunked_divergences_and_their_gradients_equal_the_dense_ones(monkeypatch, kind):
    torch.manual_seed(0)
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 7 * 50 * loss.COPIES_FOR_DIVERGENCE)
    hidden, teacher, head = (torch.randn(rows, 8, dtype=torch.float64) for rows in (30, 30, 50))
    labels, weights, saved = torch.randint(50, (30,)), torch.rand(30), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        chunked = HeadDivergence.apply(hidden.requires_grad_(), teacher, head, labels, kind, 3, load_ops("reference"))
    logits, p = hidden @ head.T, (teacher @ head.T).softmax(-1)
    if kind == "kl":
        dense = F.kl_div(logits.log_softmax(-1), p, reduction="none").sum(-1)
    elif kind == "lk_hybrid":
        from speculators.losses.eager import lk_hybrid_loss

        dense = lk_hybrid_loss(logits[None], (teacher @ head.T)[None])[0].double()
    else:
        dense = 1 - torch.minimum(logits.softmax(-1), p).sum(-1)  # the chance that a sampled draft is refused
    assert saved == [hidden.shape]
    # speculators computes in float32.
    close = partial(torch.testing.assert_close, **{"atol": 1e-5, "rtol": 1e-5} if kind == "lk_hybrid" else {})
    close(chunked, (dense, *logits.topk(3), F.cross_entropy(logits, labels, reduction="none")))
    close(*(torch.autograd.grad((x * weights).sum(), hidden) for x in (chunked[0], dense)))


def test_gamma_can_be_given():
    weights = slot_weights("decay", torch.zeros(1, 7), torch.ones(1, 7, dtype=torch.bool), gamma=2)
    assert float(weights[0, 2] / weights[0, 0]) == pytest.approx(math.exp(-1))


@pytest.mark.parametrize(("block_size", "gamma"), [(8, 4), (10, 5), (16, 7)])
def test_decay_follows_the_paper(block_size, gamma):
    weights = slot_weights("decay", torch.zeros(1, block_size - 1), torch.ones(1, block_size - 1, dtype=torch.bool))
    assert float(weights[0, 1] / weights[0, 0]) == pytest.approx(math.exp(-1 / gamma))


def test_dpace_weights():
    losses = -torch.tensor([[0.5, 1.0, 0.2, 0.9]]).log()  # smoothed: 0.75, 1, 0.6; products: 0.75, 0.75, 0.45
    weights = slot_weights("dpace", losses.requires_grad_(), torch.tensor([[True, True, True, False]]))
    torch.testing.assert_close(weights, torch.tensor([[1.95, 1.2, 0.45, 0]]) / 3.6)
    assert not weights.requires_grad
