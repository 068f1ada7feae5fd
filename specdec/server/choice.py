from asyncio import Event
from collections.abc import Callable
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
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.fault: ApiError | None = None
        self.on_first_token: Callable[[], None] = lambda: None
        self.arrived_at = self.first_token_at = self.last_token_at = arrived_at

    @property
    def text(self) -> str:
        return self.stream.text(self.token_ids, finished=self.finish_reason is not None)

    def record(self, update: Update) -> None:
        self.last_token_at = perf_counter()
        if not self.token_ids:
            self.first_token_at, self.cached_tokens = self.last_token_at, update.cached_tokens
            self.on_first_token()
        self.token_ids += update.token_ids
        self.step_lengths += update.step_lengths
        self.step_drafts += update.step_drafts
        self.logprobs += update.logprobs
        self.finish_reason = update.finish_reason
        if self.stream.stops:
            self.stream.advance(self.token_ids)
            if self.stream.stopped:
                self.cut(self.stream.read)
        self.changed.set()

    def cut(self, length: int) -> None:
        """Ends on the very token that completes a stop string, though more may have come with it."""
        del self.token_ids[length:], self.logprobs[length:]
        excess = sum(self.step_lengths) - (length - 1)
        while excess > 0:
            if (excess := excess - self.step_lengths.pop()) < 0:
                self.step_lengths.append(-excess)
        del self.step_drafts[len(self.step_lengths) :]
        self.finish_reason = "stop"

    def fail(self, fault: ApiError) -> None:
        self.fault = fault
        self.changed.set()
