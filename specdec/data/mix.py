"""Puts the training samples of several sources in one order."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from specdec.data.samples import Sample
from specdec.errors import require

log = logging.getLogger(__name__)


def mixed(
    training: Sequence[Sample],
    sources: Mapping[str, Sequence[Sample]],
    weights: Mapping[str, float] | None,
    most: int | None,
) -> list[Sample]:
    """Every prefix holds the sources in proportion to their weights, so the list ends where the first runs out.

    Without weights, a source weighs what it holds, and so all samples are taken.
    """
    # A sample that several sources have counts for the first of them.
    source_of = {sample.id: name for name in reversed(list(sources)) for sample in sources[name]}
    sizes = Counter(source_of[sample.id] for sample in training)
    weights = weights or sizes
    for name in sources:
        require(sizes[name], f"data.mix.{name} has no prompt of its own left to train on: give it more, or remove it.")
    end = min(sizes[name] / weight for name, weight in weights.items())
    taken: Counter[str] = Counter()
    places = []
    for sample in training:
        name = source_of[sample.id]
        if (place := (taken[name] + 0.5) / weights[name]) < end:
            places.append((place, name, sample))
            taken[name] += 1
    chosen = sorted(places, key=lambda entry: entry[:2])[:most]
    taken = Counter(name for _, name, _ in chosen)
    log.info("Training prompts: %s", ", ".join(f"{taken[name]} of {sizes[name]} from {name}" for name in sources))
    return [sample for _, _, sample in chosen]
