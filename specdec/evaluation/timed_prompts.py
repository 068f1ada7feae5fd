"""Which prompts are timed. Few can be, and a speed-up follows their acceptance, which varies widely between prompts."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

DRAWS = 256


def typical_prompts(steps: Mapping[int, Sequence[int]], names: Sequence[str], count: int, length: float) -> list[int]:
    """`count` of the prompts whose step lengths are given, with an acceptance length near the whole set's `length`.

    Data is often sorted by topic or document, so each draw has one prompt from each of `count` stretches of it.
    """
    ordered = np.array(sorted(steps, key=lambda number: place_of(names[number])))
    count = min(count, len(ordered))
    edges = np.arange(count + 1) * len(ordered) // count
    draws = np.random.default_rng(0).integers(edges[:-1], edges[1:], size=(DRAWS, count))
    totals = np.array([(sum(steps[number]), len(steps[number])) for number in ordered])[draws].sum(1)  # [DRAWS, 2]
    errors = abs(totals[:, 0] / totals[:, 1].clip(min=1) - length)
    return sorted(ordered[draws[errors.argmin()]].tolist())


def place_of(name: str) -> list[str | int]:
    """Puts a.jsonl:9 before a.jsonl:10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]
