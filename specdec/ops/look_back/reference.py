import torch
from torch import Tensor

LONGEST = 32  # tokens of a match that count; only so long a one tells a loop from a phrase that comes again
HALFWAY = 1.5  # after a match of n tokens a guess is right n / (n + HALFWAY) of the time, fitted to SmolLM2-135M's text


def look_back(tokens: Tensor, slots: Tensor, starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """What followed each row's newest tokens earlier in its sequence: a chain [R, count], and its log-probabilities.

    Those are as `lookup` gives them, and -inf where the anchor is new. tokens [slots, L] has the anchors at starts [R].
    """
    chain, matched = latest_match(tokens[slots, : int(starts.max()) + 1], starts, count, 1, LONGEST)
    evidence = (matched + torch.arange(count, device=tokens.device)).float()
    return chain, torch.where(matched > 0, (evidence / (evidence + HALFWAY)).log(), -torch.inf)


def latest_match(sequences: Tensor, starts: Tensor, count: int, shortest: int, longest: int) -> tuple[Tensor, Tensor]:
    """The `count` tokens after the longest match, and of those the latest, and that match's length [R, 1].

    Without a match of `shortest` tokens they repeat the anchor. It never reads the device.
    """
    anchor_at, at = starts[:, None], torch.arange(sequences.shape[1], device=sequences.device)
    matching, lengths = at < anchor_at, torch.zeros_like(sequences)  # of the match that ends at each index
    for back in range(longest):
        wanted = sequences.gather(1, (anchor_at - back).clamp(min=0))
        matching = matching & (at >= back) & (sequences.roll(back, dims=1) == wanted)
        lengths += matching
    matched, best = lengths.amax(dim=1, keepdim=True), (lengths * len(at) + at).argmax(dim=1, keepdim=True)
    end = torch.where(matched >= shortest, best, anchor_at - 1)
    # What follows the match may run into the anchor. Then the text is periodic, and goes on so.
    return sequences.gather(1, end + 1 + torch.arange(count, device=at.device) % (anchor_at - end)), matched
