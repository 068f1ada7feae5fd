import pytest
import torch
import torch.nn.functional as F
from ops.cases import TOLERANCES, assert_close, on_gpu

from specdec.ops.kl import kernel, reference


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    ("rows", "vocabulary", "dtype"),
    [(5, 7, torch.float32), (3, 9001, torch.float32), (3, 1000, torch.float16), on_gpu(1000, 43008, torch.bfloat16)],
)
def test_kernel_matches_the_reference(rows, vocabulary, dtype, shifted, device):
    logits, teacher = 4 * torch.randn(2, rows, vocabulary, dtype=dtype, device=device)
    logits[0], teacher[1] = logits[0] + 100, teacher[1] - 100
    labels, gradient = torch.randint(vocabulary, (rows,), device=device), logits.clone()
    offsets = torch.rand(vocabulary, dtype=dtype, device=device) if shifted else None
    expected = reference.kl(gradient, teacher, labels, offsets)
    torch.testing.assert_close(kernel.kl(logits, teacher, labels, offsets), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(logits, gradient, rtol=TOLERANCES[dtype], atol=2e-5)


def test_reference_matches_autograd():
    logits, teacher, offsets = torch.randn(5, 11, requires_grad=True), torch.randn(5, 11), torch.randn(11)
    labels, log_q = torch.randint(11, (5,)), (logits + offsets).log_softmax(-1)
    losses = F.kl_div(log_q, (teacher + offsets).softmax(-1), reduction="none").sum(-1)
    losses.sum().backward()
    gradient = logits.detach().clone()
    found, cross_entropy = reference.kl(gradient, teacher, labels, offsets)
    assert_close(found, losses)
    assert_close(cross_entropy, F.nll_loss(log_q, labels, reduction="none"))
    assert_close(gradient, logits.grad)
