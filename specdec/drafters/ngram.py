"""Prompt lookup: what followed the newest tokens the last time that they came."""

import torch

from specdec.drafters.interface import Drafter, DraftInput, Proposal
from specdec.errors import require


class NgramDrafter(Drafter):
    """Follows the longest match of up to `longest` tokens, and of those the latest."""

    graph_safe = True
    shares_prefixes = True

    def __init__(self, block_size: int = 8, longest: int = 4, shortest: int = 1) -> None:
        whole = isinstance(shortest, int) and isinstance(longest, int)
        require(whole and 1 <= shortest <= longest, "An n-gram needs integers with 1 <= shortest <= longest.")
        self.block_size, self.longest, self.shortest = block_size, longest, shortest

    def propose(self, request: DraftInput) -> Proposal | None:
        tokens, anchor_at = request.tokens[request.batch.slots], request.batch.starts[:, None]  # [R, L], [R, 1]
        at = torch.arange(tokens.shape[1], device=tokens.device)
        matching, lengths = at < anchor_at, torch.zeros_like(tokens)  # of the match that ends at each index
        for back in range(self.longest):
            wanted = tokens.gather(1, (anchor_at - back).clamp(min=0))
            matching = matching & (at >= back) & (tokens.roll(back, dims=1) == wanted)
            lengths += matching
        found = lengths >= self.shortest
        # Without a match a CPU takes the cheaper plain step. A graph cannot, and repeats the anchor.
        if tokens.device.type == "cpu" and not found.any():
            return None
        best = (found * (lengths * len(at) + at)).argmax(dim=1, keepdim=True)
        end = torch.where(found.any(dim=1, keepdim=True), best, anchor_at - 1)
        # What follows the match may run into the anchor. Then the text is periodic, and goes on so.
        return Proposal(tokens.gather(1, end + 1 + at[: self.block_size - 1] % (anchor_at - end)))
