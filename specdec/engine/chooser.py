"""Which draft gives the most tokens a second, by what recent steps cost and kept. It knows no clock and no device."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence

from specdec.engine.drafts import CHAIN, NO_DRAFT, width_of

KEPT_MEMORY = 32  # rows, or steps, after which the level of acceptance counts for 1 / e
COST_MEMORY = 4  # steps, likewise
CREDIT = 3.0  # drafts that are counted as kept from the start, so that a few early misses do not end drafting
DOUBT = 1.0  # over the root of the rows seen, the share of its drafts that a draft may keep beyond those seen
LEVEL_DOUBT = 0.7  # likewise for all drafts, over the root of the recent rows; so a pause ends if drafts were close
HOPE = 2.0  # a draft that has never run may keep this many times the drafts that the best one so far does
MARGIN = 1.03  # by which a draft must promise more than the one in use
SURPRISE = 1.3  # a step that is slower than expected by more than this was disturbed; if faster, the earlier one was
PROBING = 0.005  # the share of the time that trying one of the other drafts may lose
COST_PROBING = 0.001  # and if only its cost is in doubt, since the steps in use tell what it would keep
LONGEST_WAIT = 500  # steps; one slow measurement must not rule a draft out for good


class Relative:
    """Figures by draft that drift together: a level, times a share for each draft.

    The draft that is best known of late says how the level moves, and the others are measured against that.
    Levels are held as multiples of the present one, since an absolute one would drift until it overflows or vanishes.
    """

    def __init__(self) -> None:
        self.weights: dict[int, float] = defaultdict(float)  # of each draft's recent figures
        self.sums: dict[int, tuple[float, float]] = {}  # of its figures, and of the levels at those times

    def __contains__(self, draft: int) -> bool:
        return draft in self.sums

    def __getitem__(self, draft: int) -> float:
        return self.sums[draft][0] / self.sums[draft][1]

    def fade(self, factor: float) -> None:
        for draft in self.weights:
            self.weights[draft] *= factor

    def add(self, figures: Mapping[int, float], weight: float, decay: float) -> None:
        """`figures` are of one step. `decay` is what is left of the evidence for their shares."""
        level = new_level = 1.0  # of this step, and from now on
        for draft in figures:
            self.weights[draft] += weight
        if (usual := max(self.weights, key=self.weights.__getitem__)) in figures and usual in self:
            level = figures[usual] / self[usual]
            new_level += (level - 1) * weight / self.weights[usual]
        for draft, figure in figures.items():
            own, levels = self.sums.get(draft, (0.0, 0.0))
            self.sums[draft] = own * decay + weight * figure, levels * decay + weight * level
        self.sums = {draft: (own, levels / new_level) for draft, (own, levels) in self.sums.items()}


class Chooser:
    """Each `choose` must be followed by a `record`, which may come some steps later."""

    def __init__(self, drafts: Sequence[int], block_size: int) -> None:
        self.widths = {draft: width_of(draft, block_size) for draft in drafts}
        self.kept, self.rows_seen = Relative(), Counter[int]()  # tokens a row and step
        self.costs: dict[int, Relative] = defaultdict(Relative)  # seconds a step, by batch bucket
        self.bounds: dict[tuple[int, int], float] = {}  # on the costs that are not known; kept to spare the host
        self.told_of: dict[int, Container[int]] = defaultdict(tuple)  # the drafts that each one's result tells of
        self.best = NO_DRAFT
        self.steps, self.drafted_rows, self.last_run = 0, 0, dict.fromkeys(drafts, 0)
        self.awaited: set[int] = set()

    def choose(self, bucket: int, drafts: Sequence[int]) -> int:
        """One of `drafts`, which hold NO_DRAFT and CHAIN and get wider, for a batch of `bucket` rows."""
        self.steps += 1
        self.kept.fade(1 - 1 / KEPT_MEMORY)
        rates = {draft: tokens / self.cost(bucket, draft) for draft, tokens in self.hoped_tokens(drafts).items()}
        if tried := [draft for draft in drafts if draft in self.costs[bucket]]:
            self.best = max(tried, key=lambda draft: rates[draft] * (MARGIN if draft == self.best else 1))
        elif self.best not in drafts:
            self.best = CHAIN

        choice = self.best
        if self.steps == 2 and self.awaited:  # the first step's result is still under way
            choice = CHAIN
        elif tried and self.awaited <= {self.best}:  # one trial at a time
            promising = [draft for draft in drafts if draft not in tried and rates[draft] > MARGIN * rates[self.best]]
            choice = next(iter(promising + self.due(bucket, rates)), choice)
        self.last_run[choice] = self.steps
        self.awaited.add(choice)
        return choice

    def record(self, bucket: int, draft: int, seconds: float | None, kept: Mapping[int, float]) -> None:
        """A step's cost, if that was typical, and the mean tokens a row of each draft that its result tells of."""
        self.awaited.discard(draft)
        if seconds is not None:
            costs, decay = self.costs[bucket], 1 - 1 / COST_MEMORY
            expected = seconds if draft not in costs.sums else costs[draft]
            if draft not in costs or self.steps % KEPT_MEMORY == 0:
                self.bounds.clear()
            costs.fade(decay)
            costs.add({draft: min(seconds, SURPRISE * expected)}, 1, 0 if seconds * SURPRISE < expected else decay)
        if kept:
            self.kept.fade(max(0.75, 1 - (bucket - 1) / KEPT_MEMORY))
            self.kept.add(kept, bucket, max(0.7, 1 - bucket / (2 * KEPT_MEMORY)))
            self.told_of[draft] = kept.keys()
            self.drafted_rows += bucket
            self.rows_seen.update(dict.fromkeys(kept, bucket))

    def due(self, bucket: int, rates: Mapping[int, float]) -> list[int]:
        """The drafts that have waited so long that another try loses no more than their share of the time."""
        step, due = self.cost(bucket, self.best), []
        others = [draft for draft in rates if draft != self.best and draft in self.costs[bucket]]
        if self.best == NO_DRAFT:  # one draft is enough to show that acceptance has risen
            others = [max(others, key=rates.__getitem__, default=CHAIN)]
        for draft in others:
            loss = self.cost(bucket, draft) / step * (1 - rates[draft] / rates[self.best])  # in steps
            share = COST_PROBING if draft == NO_DRAFT or draft in self.told_of[self.best] else PROBING
            if self.steps - self.last_run[draft] > min(max(loss, 0.05) / share, LONGEST_WAIT):
                due.append(draft)
        return due

    def hoped_tokens(self, drafts: Sequence[int]) -> dict[int, float]:
        """A row and step. The less is known, the more is hoped, so that a draft gets tried until it is known."""
        seen = {draft: self.kept[draft] - 1 for draft in self.kept.sums}
        hoped = {}
        for draft in seen:  # a tree holds every smaller one
            within = [kept for other, kept in seen.items() if other == draft or NO_DRAFT < other < draft]
            hoped[draft] = max(0, *within) * (1 + DOUBT / self.rows_seen[draft] ** 0.5)
        unseen, credit = HOPE * max([0, *hoped.values()]), CREDIT / (self.drafted_rows + 1e-9)
        staleness = 1 + LEVEL_DOUBT / max([1, *self.kept.weights.values()]) ** 0.5
        return {draft: min(1 + staleness * hoped.get(draft, unseen) + credit, self.widths[draft]) for draft in drafts}

    def cost(self, bucket: int, draft: int) -> float:
        if draft in self.costs[bucket]:
            return self.costs[bucket][draft]
        if (bucket, draft) not in self.bounds:
            self.bounds[bucket, draft] = self.least_cost(bucket, draft)
        return self.bounds[bucket, draft]

    def least_cost(self, bucket: int, draft: int) -> float:
        """More width or more rows save no time, and fewer rows at most their share."""
        least, width = 1e-9, self.widths[draft]
        for rows, costs in self.costs.items():
            narrower = sorted((self.widths[other], costs[other]) for other in costs.sums if self.widths[other] <= width)
            bounds, drafted = (
                [cost for _, cost in narrower],
                [point for point in dict(narrower).items() if point[0] > 1],
            )
            if len(drafted) > 1:  # each further token costs at least what the last ones did
                (small, less), (large, more) = drafted[-2:]
                bounds.append(more + (more - less) * (width - large) / (large - small))
            least = max([least, *(bound * min(1, bucket / rows) for bound in bounds)])
        return least
