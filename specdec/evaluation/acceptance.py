"""Acceptance length: tokens per verify step, the target's own token included, pooled over prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
FEWEST_PROMPTS = 4  # resampling fewer says nothing of the noise
UNTYPICAL = 0.15  # as a share of the whole set's acceptance length


@dataclass
class Acceptance:
    length: float
    interval: tuple[float, float]  # 95%, by resampling prompts
    by_position: list[float]  # the share of steps that kept the first draft, the second, and so on


def measure_acceptance(responses: Sequence[Sequence[int]], block_size: int) -> Acceptance:
    """From each response's step lengths, of which it has at least one."""
    tokens, steps = np.array([(sum(lengths), len(lengths)) for lengths in responses]).T
    random = np.random.default_rng(0)
    draws = (random.integers(len(responses), size=len(responses)) for _ in range(RESAMPLES))
    low, high = np.quantile([tokens[draw].sum() / steps[draw].sum() for draw in draws], [0.025, 0.975]).tolist()
    every = np.concatenate(responses)
    by_position = [float((every > position).mean()) for position in range(1, block_size)]
    return Acceptance(float(every.mean()), (low, high), by_position)


def is_untypical(timed: float | None, whole: float, draft: str) -> bool:
    """Whether the timed prompts' acceptance length is far from the set's. With `auto`, they have other drafts."""
    return timed is not None and draft != "auto" and abs(timed / whole - 1) > UNTYPICAL
