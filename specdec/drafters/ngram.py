"""Prompt lookup: what followed the newest tokens the last time that they came."""

from specdec.drafters.interface import Drafter, DraftInput, Proposal
from specdec.errors import require
from specdec.ops.look_back.reference import latest_match


class NgramDrafter(Drafter):
    """Follows the longest match of up to `longest` tokens, and of those the latest."""

    graph_safe = True
    shares_prefixes = True

    def __init__(self, block_size: int = 8, longest: int = 4, shortest: int = 1) -> None:
        whole = isinstance(shortest, int) and isinstance(longest, int)
        require(whole and 1 <= shortest <= longest, "An n-gram needs integers with 1 <= shortest <= longest.")
        self.block_size, self.longest, self.shortest = block_size, longest, shortest

    def propose(self, request: DraftInput) -> Proposal | None:
        sequences, starts = request.tokens[request.batch.slots], request.batch.starts
        chain, matched = latest_match(sequences, starts, self.block_size - 1, self.shortest, self.longest)
        # Without a match a CPU takes the cheaper plain step. A graph cannot, and repeats the anchor.
        if chain.is_cpu and (matched < self.shortest).all():
            return None
        return Proposal(chain)
