"""Which draft gives the most tokens a second, by what steps have cost and kept. It knows no clock and no device."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low

from specdec.engine.drafts import CHAIN, NO_DRAFT, Draft

ACCEPTANCE_ROWS, GAIN_ROWS = 32, 256  # that the running means remember; a gain drifts less than the acceptance
RETRY_SHARE = 0.01  # of the time, which may be lost on drafts that were slower when last measured
HOPE_ROWS = 8  # the measured rows that weigh as much as what was hoped of a tree
PATIENCE = 4  # a gain is only hoped for, so it must come to this many set-ups before one is paid for
LONGEST_WAIT = 500  # steps until a retry, so that one disturbed measurement rules nothing out for good


@dataclass
class RunningMean:
    memory: int  # in rows
    value: float = 0.0
    weight: float = 0.0  # in rows

    @property
    def total(self) -> float:
        return self.value * self.weight

    def fade(self, rows: int) -> None:
        self.weight *= (1 - 1 / self.memory) ** rows

    def add(self, value: float, rows: int) -> None:
        self.fade(rows)
        self.weight += rows
        self.value += (value - self.value) * rows / self.weight


@dataclass
class Gain:
    """A tree's tokens, and in the same steps those of the next smaller tree or the chain. Their ratio drifts little."""

    base: Draft
    tree_tokens: RunningMean = field(default_factory=lambda: RunningMean(GAIN_ROWS))
    base_tokens: RunningMean = field(default_factory=lambda: RunningMean(GAIN_ROWS))


class Chooser:
    """Takes the fastest draft, and tries another one when that has saved up the price of a trial.

    A draft saves a share of the time that is spent decoding: what it might gain, or else its part of RETRY_SHARE.
    So a short job tries next to nothing, and a long one finds the best draft.
    """

    def __init__(self, drafts: Sequence[Draft], block_size: int) -> None:
        self.block_size, self.best = block_size, CHAIN
        self.acceptance = RunningMean(ACCEPTANCE_ROWS, value=2, weight=4)  # the chain's, from a hopeful start
        ladder = [CHAIN, *(draft for draft in drafts if draft.kind == "tree")]
        self.gains = {tree: Gain(base) for base, tree in pairwise(ladder)}
        self.seconds: dict[Draft, dict[int, deque[float]]] = {}  # of the last steps, by batch size
        self.savings: dict[Draft, float] = defaultdict(float)  # in seconds

    @property
    def has_baselines(self) -> bool:
        """Whether the two steps have been timed that all others are estimated from."""
        return CHAIN in self.seconds and NO_DRAFT in self.seconds

    def record_seconds(self, batch_size: int, draft: Draft, seconds: float) -> None:
        self.seconds.setdefault(draft, {}).setdefault(batch_size, deque(maxlen=3)).append(seconds)

    def record_tokens(self, rows: int, tokens: Mapping[Draft, float]) -> None:
        """The mean tokens a row that the chain, and any trees, kept or would have kept in one step."""
        self.acceptance.add(tokens[CHAIN], rows)
        for tree, gain in self.gains.items():
            if tree in tokens:
                gain.tree_tokens.add(tokens[tree], rows)
                gain.base_tokens.add(tokens[gain.base], rows)

    def choose(self, batch_size: int, drafts: Sequence[Draft], set_ups: Mapping[Draft, float], steps: int) -> Draft:
        """The next step's draft, `steps` steps after the last choice.

        drafts: those allowed, the narrowest first. set_ups: the seconds that those would take that are not ready.
        """
        if not self.has_baselines:
            return NO_DRAFT if CHAIN in self.seconds else CHAIN
        if self.best == NO_DRAFT:
            self.acceptance.fade(steps)

        tokens, costs = self.tokens(), self.costs(batch_size, drafts)
        rates = {draft: tokens[draft] / cost for draft, cost in costs.items()}
        known = [draft for draft in rates if draft in self.seconds]
        ready = [draft for draft in known if draft not in set_ups or draft == self.best]
        self.best = best = max(ready or known, key=rates.__getitem__)

        for draft in rates:
            gain, retry_share = rates[draft] / rates[best] - 1, RETRY_SHARE / len(known)
            if draft == best or (gain <= 0 and draft not in known):
                continue
            # If a hope is wrong, the whole step may be lost.
            price = costs[draft] if gain > 0 else min(-gain * costs[draft], LONGEST_WAIT * retry_share * costs[best])
            self.savings[draft] += steps * costs[best] * max(gain, retry_share)
            if self.savings[draft] > price + PATIENCE * set_ups.get(draft, 0):
                self.savings[draft] = 0
                if draft in set_ups:  # the others were hoping for the same gain
                    self.savings.clear()
                return draft
        return best

    def tokens(self) -> dict[Draft, float]:
        """That a row is expected to keep. Until many rows have shown what a tree gains, much is hoped of it."""
        chain, places = self.acceptance.value, self.block_size - 1
        missed = max(0, self.block_size - chain) / places  # the share of the chain's drafts
        tokens, hoped = {NO_DRAFT: 1.0, CHAIN: chain}, {CHAIN: chain}
        for tree, gain in self.gains.items():
            # At best a tree of 16 nodes is like two tries of the chain, and one of 64 like four.
            hoped[tree] = min(self.block_size - places * missed ** (tree.nodes**0.5 / 2), tree.nodes)
            with_tree = gain.tree_tokens.total + HOPE_ROWS * hoped[tree]
            ratio = with_tree / (gain.base_tokens.total + HOPE_ROWS * hoped[gain.base])
            # A ratio from when the drafter was good does not outlast it.
            tokens[tree] = min(max(1, tokens[gain.base] * ratio), tree.nodes, 2 * hoped[tree] - 1)
        return tokens

    def costs(self, batch_size: int, drafts: Sequence[Draft]) -> dict[Draft, float]:
        """The seconds of a step. Where none was measured, the least that it can take."""
        costs, narrower = {}, 0.0
        widest = max(draft.width(self.block_size) for draft in self.seconds)
        for draft in drafts:
            if measured := self.seconds.get(draft):
                size = min(measured, key=lambda size: abs(size - batch_size))
                cost = median_low(measured[size])
                # Fewer rows save at most their share, and neither more rows nor more width save anything.
                costs[draft] = cost if size == batch_size else max(narrower, cost * min(1, batch_size / size))
            elif draft.nodes <= 2 * widest or self.gains[draft].base == CHAIN:  # a much wider one could be very slow
                costs[draft] = narrower
            narrower = costs.get(draft, narrower)
        return costs
