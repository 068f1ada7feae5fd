import pytest
import torch

from specdec.ops.look_back import kernel, reference


def guesses(sequence, count=5):
    """What lies past the anchor would match best, and must not count."""
    tokens = torch.tensor([sequence + sequence])
    chain, logprobs = reference.look_back(tokens, torch.tensor([0]), torch.tensor([len(sequence) - 1]), count)
    return chain[0].tolist(), logprobs[0].exp().tolist()


def test_the_longest_match_wins_and_then_the_latest():
    assert guesses([1, 2, 10, 11, 2, 20, 1, 2])[0] == [10, 11, 2, 20, 1]
    assert guesses([1, 2, 10, 1, 2, 20, 21, 22, 1, 2])[0] == [20, 21, 22, 1, 2]


def test_a_dot_leader_goes_on_past_the_anchor():
    assert guesses([9, 7, 8, 7])[0] == [8, 7, 8, 7, 8]


def test_the_chance_grows_with_the_match_and_is_none_without_one():
    assert guesses([1, 2, 3])[1] == guesses([1])[1] == [0] * 5
    assert guesses([1, 2, 1], 2)[1] == pytest.approx([1 / 2.5, 2 / 3.5])
    assert guesses([1, 2] * 30, 1)[1] == pytest.approx([32 / 33.5])


@pytest.mark.parametrize(("count", "alphabet"), [(1, 3), (63, 900)])
def test_kernel_matches_the_reference(count, alphabet, device):
    tokens = torch.randint(alphabet, (3, 1100), device=device)
    tokens[1, 1040:1090], tokens[2, 20:] = tokens[1, 1000:1050].clone(), tokens[2, :20].repeat(54)
    slots, starts = torch.tensor([[0, 0, 0, 0, 1, 1, 2, 2], [0, 1, 30, 1024, 1042, 1079, 25, 1099]], device=device)
    torch.testing.assert_close(*(ops.look_back(tokens, slots, starts, count) for ops in (kernel, reference)))
