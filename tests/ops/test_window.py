import pytest
import torch

from specdec.ops.batch import Slots
from specdec.ops.window import kernel, reference


def as_lists(window):
    parts = *vars(window.batch).values(), *window[1:-1], *window.draws
    return [(x.dtype, x.tolist()) if isinstance(x, torch.Tensor) else x for x in parts]


@pytest.mark.parametrize("width", [1, 2, 16, 64, 65])
@pytest.mark.parametrize("shape", ["undrafted", "chain", "tree"])
def test_kernel_matches_the_reference(width, shape, device):
    with device:
        by_slot = torch.randint(50, (7, 112)), torch.randint(40, (7,)), -torch.randint(9, (7,)), torch.rand(7)
        state = Slots(*by_slot, torch.randint(2**62, (7,)), torch.randperm(49).view(7, 7), 16, 50)
        slots = torch.tensor([4, 0, 2, 6, 6])
        drafts = None if shape == "undrafted" else torch.randint(-5, 55, (5, width))[:, 1:]
        depths = torch.randint(width, (5, width)) if shape == "tree" else None
    actual, expected = (op.window(state, slots, width, drafts, depths) for op in (kernel, reference))
    assert as_lists(actual) == as_lists(expected)
