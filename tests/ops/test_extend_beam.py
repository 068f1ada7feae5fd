import pytest
import torch

from specdec.ops.extend_beam import kernel, reference


def beam_inputs(nodes, children, device):
    logprobs, tokens = torch.randn(4, nodes, 300, device=device).mul(3).log_softmax(-1).topk(children)
    temperature = 1.5 * (torch.arange(4, device=device) % 2)
    seeds, indices = torch.randint(2**62, (4,), device=device), torch.randint(5000, (4,), device=device)
    return -3 * torch.rand(4, nodes, device=device), logprobs.flatten(1), tokens.flatten(1), temperature, seeds, indices


@pytest.mark.parametrize(("nodes", "children", "width"), [(1, 1, 1), (1, 10, 10), (5, 10, 5), (16, 16, 3)])
def test_kernel_matches_the_reference(nodes, children, width, device):
    inputs = beam_inputs(nodes, children, device)
    expected = reference.extend_beam(*inputs, width)
    torch.testing.assert_close(kernel.extend_beam(*inputs, width), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
@pytest.mark.parametrize("backend", [kernel, reference])
def test_rows_of_nan_still_choose_distinct_children(backend, device):
    scores, logprobs, *rest = beam_inputs(2, 3, device)
    _, chosen = backend.extend_beam(scores, logprobs.fill_(torch.nan), *rest, 6)
    assert chosen.sort().values.tolist() == [list(range(6))] * 4
