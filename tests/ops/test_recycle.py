import math

import pytest
import torch
from ops.cases import assert_close, on_gpu

from specdec.ops.recycle import kernel, reference
from specdec.ops.recycle.reference import Trust


@pytest.mark.parametrize(
    ("rows", "places", "k", "width"),
    [(2, 1, 1, 2), (4, 7, 5, 8), (2, 4, 33, 70), on_gpu(1, 31, 16, 64), on_gpu(64, 15, 16, 16)],
)
def test_kernel_matches_the_reference(rows, places, k, width, device):
    with torch.device(device):
        vocabulary = 2 * k  # so that half the picks are candidates, and a window has many tokens twice
        slots, starts = torch.randperm(rows + 1)[:rows], torch.randint(100, 104, (rows,))
        verified = torch.randint(vocabulary, (rows + 1, 3, width))
        verified[:, 2] = torch.randint(98, 104 + places, (rows + 1, width))
        candidates = torch.rand(rows, places, vocabulary).topk(k).indices
        scores = torch.randn(rows, places, 1, k).expand(-1, -1, k, -1)
        by_row = torch.randint(vocabulary, (rows,)), 1.5 * (torch.arange(rows) % 2), torch.randint(2**62, (rows,))
    inputs = verified, slots, candidates, scores, *by_row, starts, Trust()
    (*ours, new_scores), (*expected, expected_scores) = kernel.recycle(*inputs), reference.recycle(*inputs)
    torch.testing.assert_close(ours, expected)
    assert_close(new_scores, expected_scores)
    assert k == 1 or ((new_scores != scores).any() and (expected[1] != candidates).any())


@pytest.mark.parametrize("op", [reference.recycle, kernel.recycle])
@pytest.mark.parametrize("pick", [8, 3], ids=["a candidate", "none"])
@pytest.mark.parametrize(("index", "weight"), [(11, 1), (12, 0.75), (10, 0.75), (14, 0.25), (15, 0), (9, 0), (-1, 0)])
def test_a_pick_counts_by_how_near_it_was_and_never_from_before_the_anchor(op, pick, index, weight, device):
    with torch.device(device):
        verified = torch.tensor([[[5], [pick], [index]]])  # the target picked it after a 5
        candidates, zero = torch.tensor([[[5, 6], [8, 7]]]), torch.zeros(1, dtype=torch.int64)
        chances = torch.tensor([[0.9, 0.1], [0.1, 0.9]])[None, :, None].repeat(1, 1, 2, 1)
    by_row, trust = (zero + 4, zero.float(), zero, zero + 10), Trust(math.log(4), 0.8, 0.25)
    tokens, candidates, scores = op(verified, zero, candidates, chances.log(), *by_row, trust)
    chances[0, 1, 0, 0] = 0.1 * 4**weight + 0.8 * weight
    assert_close(scores.exp(), chances)
    assert candidates.tolist() == [[[5, 6], [pick if weight else 8, 7]]]
    assert tokens.tolist() == [[5, pick if weight == 1 else 7]]
