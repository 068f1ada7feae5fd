import pytest
import torch
from composing import settings_of

from specdec.training.optimizers import Muon, learning_rate


def test_muon_equals_torchs():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(8, 24), (24, 8), (8, 24)]]
    ours, theirs = ([matrix.clone().requires_grad_() for matrix in start] for _ in range(2))
    optimizers = Muon(ours, torch.tensor(0.1), 0.1), torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, a, b in zip(start, ours, theirs):
        assert (a - b).norm() < 0.03 * (b - first).norm()  # torch iterates in BF16


def test_the_rate_rises_holds_and_falls():
    settings = settings_of("train.steps=10", "train.warmup=0.2", "train.cooldown=0.4", "train.learning_rate=4").train
    assert [learning_rate(step, settings.steps, settings) for step in range(1, 11)] == pytest.approx(
        [2, 4, 4, 4, 4, 4, 4, 3, 2, 1]
    )
