"""The training loop: steps, and between them logging, validation and checkpoints."""

import logging
import math
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import NoReturn

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.progress import progress_bar
from specdec.training.checkpoints import Checkpoints, TrainingState
from specdec.training.clock import StepClock
from specdec.training.trainer import Trainer

log = logging.getLogger(__name__)

Figures = dict[str, float]
UNKNOWN_STEPS = 1000  # what the schedule goes by until a step has been timed


class Loop:
    """Every rank runs it, and they take each decision together."""

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, resumed: TrainingState | None = None) -> None:
        self.trainer, self.checkpoints = trainer, checkpoints
        self.settings, self.ranks = trainer.settings, trainer.ranks
        self.saved_at = self.logged_at = perf_counter()
        self.began = self.saved_at - (resumed.seconds if resumed else 0.0)
        self.clock = StepClock(trainer.device, self.ranks, trainer.step, resumed.timed if resumed else (0, 0.0))
        self.plan_steps()

    def run(self, record: Callable[[Figures], None], validate: Callable[[], Figures]) -> None:
        trainer, settings, recent, note = self.trainer, self.settings, [], ""
        total = settings.steps if settings.seconds is None else 100
        with (
            progress_bar("Training", total, shown := total * trainer.step // trainer.steps) as advance,
            torch.cuda.device(trainer.device if trainer.device.type == "cuda" else -1),
            deferred_signals() as signals,
        ):
            while trainer.step < trainer.steps:
                figures = trainer.take_step()
                recent.append(torch.stack(list(figures.values())))
                last, every = trainer.step == trainer.steps, settings.validate_every
                validates = every is not None and (trainer.step % every == 0 or last)
                logs = trainer.step % settings.log_every == 0 or last or validates
                due = perf_counter() - self.saved_at >= settings.checkpoint_seconds and not last
                asked = torch.tensor([due, bool(signals), signals[0] if signals else 0])
                saves, stopping, signal_sum = self.ranks.sum(asked).tolist()

                if logs or saves or stopping or self.clock.is_due(trainer.step):  # only then does the host wait
                    self.clock.stop(trainer.step)
                    if logs:
                        row = self.row(self.means(figures, recent))
                        record(row | validate() if validates else row)
                        recent, note, self.logged_at = [], f"loss {row['loss']:.3f}", perf_counter()
                    elif saves or stopping:
                        self.means(figures, recent)  # so that a run that has diverged is not saved
                    if saves or stopping:
                        self.save()
                    if not last:
                        self.plan_steps()
                    self.clock.start()
                while shown < total * trainer.step // trainer.steps:
                    shown += 1
                    advance(note)
                if stopping:
                    log.info("Stopped after step %d. The same command goes on from there.", trainer.step)
                    raise SystemExit(128 + signal_sum // stopping)

    def plan_steps(self) -> None:
        """As many as fit into train.seconds at the speed so far. A last one is always left, to log and validate."""
        trainer, seconds, per_step = self.trainer, self.settings.seconds, self.clock.seconds_per_step
        if seconds is not None:
            fitting = round(seconds / per_step) if per_step else UNKNOWN_STEPS
            trainer.steps = max(trainer.step + 1, fitting)

    def means(self, names: Iterable[str], recent: list[Tensor]) -> Figures:
        """A figure that is only logged may be a mean over nothing. Its row then lacks it."""
        means = zip(names, self.ranks.sum(torch.stack(recent).mean(0)).tolist(), strict=True)
        finite = {name: mean for name, mean in means if math.isfinite(mean)}
        if not finite.keys() >= {"loss", "gradient_norm"}:
            self.diverge()
        return finite

    def row(self, means: Figures) -> Figures:
        trainer, now = self.trainer, perf_counter()
        tokens, trainer.tokens = int(self.ranks.sum(torch.tensor(trainer.tokens))), 0
        row = {"step": trainer.step, "seconds": now - self.began, "learning_rate": float(trainer.update.rate)}
        return row | means | {"tokens_per_second": tokens / (now - self.logged_at)}

    def save(self) -> None:
        tensors = self.trainer.state()
        # A step's loss is that of the weights before it, so it does not vouch for these.
        if self.ranks.sum(torch.tensor(sum(not tensor.isfinite().all() for tensor in tensors.values()))):
            self.diverge()
        if self.ranks.is_main:
            timed = self.clock.steps, self.clock.seconds
            self.checkpoints.save(TrainingState(self.trainer.step, perf_counter() - self.began, tensors, timed))
        self.ranks.wait()  # a launcher kills the rest once one rank has left
        self.saved_at = perf_counter()

    def diverge(self) -> NoReturn:
        with self.ranks.main_first():
            if self.ranks.is_main:
                self.checkpoints.note(diverged=True)
        kept = "".join(f", and the run goes on from {path}" for path in self.checkpoints.paths()[:1])
        trainer = self.trainer
        is_users = ":" in trainer.settings.loss or trainer.objective.method.settings.code
        fix = "look for a NaN in your code, or lower" if is_users else "lower"
        raise SpecdecError(f"The loss is not finite by step {trainer.step}: {fix} train.learning_rate{kept}.")


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects SIGTERM and Ctrl-C, so that a step can end first. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as on_exit:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                on_exit.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received
