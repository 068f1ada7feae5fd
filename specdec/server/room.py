"""How much the server takes on at once, and who waits for whom."""

from asyncio import Semaphore
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from time import perf_counter

from specdec.server.faults import ApiError

SMALL_BODY = 2**16  # bytes; all work on such a body takes milliseconds


@dataclass
class Share:
    """What one request holds."""

    places: int = 0
    body_bytes: int = 0


class Room:
    """A request holds its share from before its body is read until its reply is sent, which bounds their memory."""

    def __init__(self, places: int, body_bytes: int) -> None:
        self.limit, self.taken = Share(places, body_bytes), Share()
        self.refused_at = -inf

    @contextmanager
    def entered(self) -> Iterator[Share]:
        share = Share()
        try:
            self.take_places(share, 1)
            yield share
        finally:
            self.taken.places -= share.places
            self.taken.body_bytes -= share.body_bytes

    def take_places(self, share: Share, total: int) -> None:
        """One for each output."""
        if self.taken.places + total - share.places > self.limit.places:
            raise self.refusal(f"{self.limit.places} outputs, running and queued")
        self.taken.places += total - share.places
        share.places = total

    def take_bytes(self, share: Share, more: int) -> None:
        """A small body always fits."""
        if self.taken.body_bytes + more > self.limit.body_bytes and share.body_bytes + more > SMALL_BODY:
            raise self.refusal(f"{self.limit.body_bytes:,} bytes in all requests together")
        self.taken.body_bytes += more
        share.body_bytes += more

    def refusal(self, limit: str) -> ApiError:
        self.refused_at = perf_counter()
        return ApiError(429, f"The server is at its limit of {limit}: try again shortly.", code="queue_full")


class Lanes:
    """Work waits only behind work of about its own size.

    The first lane takes sizes up to `smallest`, `width` at a time. Each further one takes sizes eight times as large,
    and a quarter as many.
    """

    def __init__(self, smallest: int, width: int) -> None:
        self.smallest, self.width = smallest, width
        self.lanes: dict[int, Semaphore] = {}

    def __call__(self, size: int) -> Semaphore:
        number = 0
        while size > self.smallest * 8**number:
            number += 1
        return self.lanes.setdefault(number, Semaphore(max(1, self.width // 4**number)))
