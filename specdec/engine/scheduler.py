from collections import OrderedDict
from typing import NamedTuple

from specdec.cache.pages import CacheLayout, PagePool
from specdec.engine.prefixes import PrefixCache
from specdec.engine.request import Request


class Chunk(NamedTuple):
    request: Request
    start: int
    end: int

    @property
    def is_first(self) -> bool:
        return self.start == self.request.output.cached_tokens

    @property
    def is_last(self) -> bool:
        return self.end == len(self.request.prompt)


class Scheduler:
    """First come, first served. A request starts once there is room for its longest output, so none is evicted."""

    def __init__(self, layout: CacheLayout, width: int, prefill_tokens: int, lookahead: int) -> None:
        self.width, self.prefill_tokens = width, prefill_tokens
        self.pool = PagePool(layout)
        self.prefixes = PrefixCache(self.pool, layout, lookahead)  # a request without `page_keys` passes it by
        self.free_slots = list(reversed(range(layout.slots - 1)))
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that any request can leave at once
        self.prefilling: list[Request] = []
        self.decoding: list[Request] = []

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def next_chunks(self) -> list[Chunk]:
        """The next pass's pieces of prompts, with those that end theirs in front.

        A request is admitted only with its first chunk, so that it finds the pages of all that came before it.
        """
        chunks, room, begun = [], self.prefill_tokens, iter(self.prefilling.copy())
        while room and (request := next(begun, None) or self.admit()):
            start = request.num_cached_tokens
            end = min(len(request.prompt), start + room, *(at for at in request.breaks if at > start))
            chunks.append(Chunk(request, start, end))
            request.num_cached_tokens, room = end, room - (end - start)
            self.prefixes.publish(request, end)
            if end == len(request.prompt):
                self.prefilling.remove(request)
                self.decoding.append(request)
        return sorted(chunks, key=lambda chunk: not chunk.is_last)

    def admit(self) -> Request | None:
        if not self.waiting or not self.free_slots:
            return None
        request = next(iter(self.waiting))
        # A window is written whole, even when one token of it may be kept.
        if (pages := self.prefixes.take_pages(request, len(request.prompt) + request.budget + self.width)) is None:
            return None
        request.output.slot, request.pages = self.free_slots.pop(), pages
        del self.waiting[request]
        self.prefilling.append(request)
        return request

    def forget_prefixes(self) -> None:
        """After a pass that broke off, and so left pages unwritten that were published."""
        self.prefixes.clear()
        for request in self.prefilling:
            request.page_keys = ()

    def release(self, request: Request) -> None:
        if request.slot < 0:
            del self.waiting[request]
            return
        (self.decoding if request.num_cached_tokens == len(request.prompt) else self.prefilling).remove(request)
        self.free_slots.append(request.slot)
        self.pool.give_back(request.pages)
