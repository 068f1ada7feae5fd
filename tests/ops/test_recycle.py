import pytest
import torch
from ops.cases import assert_close, on_gpu

from specdec.ops.recycle import kernel, reference


@pytest.mark.parametrize(
    ("rows", "places", "k", "width"),
    [(2, 1, 1, 2), (4, 7, 5, 8), (2, 4, 33, 70), on_gpu(1, 31, 16, 64), on_gpu(64, 15, 16, 16)],
)
def test_kernel_matches_the_reference(rows, places, k, width, device):
    with torch.device(device):
        vocabulary = k + 2  # so that a window has most tokens, and many of them twice
        slots, starts = torch.randperm(rows + 1)[:rows], torch.randint(100, 104, (rows,))
        verified = torch.randint(vocabulary, (rows + 1, 3, width))
        verified[:, 2] = torch.randint(98, 104 + places, (rows + 1, width))
        candidates = torch.rand(rows, places, vocabulary).topk(k).indices
        scores = torch.randn(rows, places, 1, k).expand(-1, -1, k, -1)
        by_row = torch.randint(vocabulary, (rows,)), 1.5 * (torch.arange(rows) % 2), torch.randint(2**62, (rows,))
    inputs = verified, slots, candidates, scores, *by_row, starts, 3.5, 1.0
    (tokens, new_scores), (expected_tokens, expected_scores) = kernel.recycle(*inputs), reference.recycle(*inputs)
    torch.testing.assert_close(tokens, expected_tokens)
    assert_close(new_scores, expected_scores)
    assert k == 1 or (new_scores != scores).any()


@pytest.mark.parametrize("op", [reference.recycle, kernel.recycle])
@pytest.mark.parametrize(("index", "gain"), [(11, 3.5), (12, 2.5), (10, 2.5), (14, 0.5), (15, 0), (9, 0), (-1, 0)])
def test_a_pick_gains_by_how_near_it_was_and_never_from_before_the_anchor(op, index, gain, device):
    with torch.device(device):
        verified = torch.tensor([[[5], [8], [index]]])  # after a 5, the target picked 8
        candidates, zero = torch.tensor([[[5, 6], [7, 8]]]), torch.zeros(1, dtype=torch.int64)
        scores = torch.tensor([2.0, 0.0]).expand(1, 2, 2, 2)
    tokens, new_scores = op(verified, zero, candidates, scores, zero + 4, zero.float(), zero, zero + 10, 3.5, 1.0)
    assert (new_scores - scores).flatten().tolist() == [0, 0, 0, 0, 0, gain, 0, 0]
    assert tokens.tolist() == [[5, 8 if gain > 2 else 7]]
