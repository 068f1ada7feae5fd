"""How long training's steps take, and so how many fit into train.seconds."""

from time import perf_counter

import torch

from specdec.hardware import synchronize
from specdec.training.ranks import Ranks
from specdec.training.update import EAGER_STEPS

UNTIMED_STEPS = EAGER_STEPS + 1  # a process compiles and captures in these; they count as steps of the usual length
STEPS_PER_READING = 20  # a reading makes the host wait for the GPU
EARLY_READINGS = 4  # one after each step, in case steps are slow


class StepClock:
    def __init__(self, device: torch.device, ranks: Ranks, step: int, timed: tuple[int, float] = (0, 0.0)) -> None:
        """`timed` are the steps and seconds that an earlier attempt measured."""
        self.device, self.ranks, (self.steps, self.seconds) = device, ranks, timed
        self.read_after = self.first = step + UNTIMED_STEPS
        self.started_at = perf_counter()

    def is_due(self, step: int) -> bool:
        return step <= self.first + EARLY_READINGS or step % STEPS_PER_READING == 0

    def stop(self, step: int) -> None:
        """All ranks must call it, and get the same figures."""
        synchronize(self.device)
        if step > self.read_after:
            elapsed = self.ranks.sum(torch.tensor(perf_counter() - self.started_at, dtype=torch.float64))
            self.steps, self.seconds = (
                self.steps + step - self.read_after,
                self.seconds + float(elapsed) / self.ranks.count,
            )
            self.read_after = step

    def start(self) -> None:
        self.started_at = perf_counter()

    @property
    def seconds_per_step(self) -> float | None:
        return self.seconds / self.steps if self.steps else None
