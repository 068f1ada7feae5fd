from collections import OrderedDict, deque
from typing import NamedTuple

from specdec.cache.pages import CacheLayout, PagePool
from specdec.engine.request import Request


class Chunk(NamedTuple):
    request: Request
    start: int
    end: int


class Scheduler:
    """First come, first served. A request starts once there is room for its longest output, so none is evicted."""

    def __init__(self, layout: CacheLayout, width: int, prefill_tokens: int) -> None:
        self.width, self.prefill_tokens = width, prefill_tokens
        self.pool = PagePool(layout)
        self.free_slots = list(reversed(range(layout.slots - 1)))
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that any request can leave at once
        self.prefilling: deque[Request] = deque()
        self.decoding: list[Request] = []

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def admit(self) -> list[Request]:
        admitted = []
        while self.waiting and self.free_slots:
            request = next(iter(self.waiting))
            # A window is written whole, even when one token of it may be kept.
            if (pages := self.pool.take(len(request.prompt) + request.budget + self.width)) is None:
                break
            request.output.slot, request.pages = self.free_slots.pop(), pages
            del self.waiting[request]
            admitted.append(request)
        self.prefilling.extend(admitted)
        return admitted

    def next_chunks(self) -> list[Chunk]:
        """The next pieces of prompts. All but the last one end their prompt."""
        chunks, room = [], self.prefill_tokens
        while self.prefilling and room:
            request = self.prefilling[0]
            start = request.num_cached_tokens
            end = min(len(request.prompt), start + room)
            chunks.append(Chunk(request, start, end))
            request.num_cached_tokens, room = end, room - (end - start)
            if end == len(request.prompt):
                self.decoding.append(self.prefilling.popleft())
        return chunks

    def release(self, request: Request) -> None:
        if request.slot < 0:
            del self.waiting[request]
            return
        (self.decoding if request.num_cached_tokens == len(request.prompt) else self.prefilling).remove(request)
        self.free_slots.append(request.slot)
        self.pool.give_back(request.pages)
