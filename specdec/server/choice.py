from asyncio import Event
from collections.abc import Callable
from copy import copy
from time import perf_counter

from specdec.engine.text import TextStream
from specdec.server.faults import ApiError
from specdec.server.wire import Update


class Choice:
    """The HTTP side of one output. Stop strings are found here, since the search would slow the engine's loop."""

    def __init__(self, stream: TextStream, changed: Event, arrived_at: float) -> None:
        self.stream, self.changed = stream, changed
        self.token_ids: list[int] = []
        self.step_lengths: list[int] = []
        self.step_drafts: list[int] = []
        self.logprobs: list[str] = []  # packed
        self.finish_reason: str | None = None
        self.fault: ApiError | None = None
        self.on_first_token: Callable[[], None] = lambda: None
        self.arrived_at = self.first_token_at = self.last_token_at = arrived_at

    @property
    def text(self) -> str:
        return self.stream.text(self.token_ids, finished=self.finish_reason is not None)

    def record(self, update: Update) -> None:
        before, self.last_token_at = len(self.token_ids), perf_counter()
        if not before:
            self.first_token_at = self.last_token_at
            self.on_first_token()
        self.token_ids += update.token_ids
        self.step_lengths += update.step_lengths
        self.step_drafts += update.step_drafts
        self.logprobs += update.logprobs
        self.finish_reason = update.finish_reason
        if self.stream.stops:
            self.cut_at_stop(before)
        self.changed.set()

    def cut_at_stop(self, before: int) -> None:
        """Ends on the very token that completes a stop string, however the tokens were grouped on their way."""
        trial = copy(self.stream)
        trial.advance(self.token_ids)
        if not trial.stopped:
            self.stream = trial
            return
        while not self.stream.stopped and before < len(self.token_ids):
            before += 1
            self.stream.advance(self.token_ids[:before])
        if not self.stream.stopped:
            self.stream = trial
        del self.token_ids[before:], self.logprobs[before:]
        excess = sum(self.step_lengths) - (before - 1)
        while excess > 0:
            if (excess := excess - self.step_lengths.pop()) < 0:
                self.step_lengths.append(-excess)
        del self.step_drafts[len(self.step_lengths) :]
        self.finish_reason = "stop"

    def fail(self, fault: ApiError) -> None:
        self.fault = fault
        self.changed.set()
