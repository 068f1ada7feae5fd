from collections import OrderedDict
from typing import NamedTuple

from specdec.cache.pages import CacheLayout, PagePool
from specdec.engine.prefixes import PrefixCache
from specdec.engine.request import Request
from specdec.engine.reservations import Reservations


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
    """First come, first served. A request starts once it has a slot, and the pages that are due to it."""

    def __init__(self, layout: CacheLayout, prefill_tokens: int, lookahead: int, steps_at_once: int) -> None:
        self.width, self.prefill_tokens = layout.window, prefill_tokens
        self.pool = PagePool(layout)
        self.prefixes = PrefixCache(self.pool, layout, lookahead)  # a request without `page_keys` passes it by
        self.reservations = Reservations(self.pool, layout, steps_at_once)
        self.free_slots = list(reversed(range(layout.slots - 1)))
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that any request can leave at once
        self.prefilling: list[Request] = []
        self.decoding: list[Request] = []
        self.paused: list[Request] = []  # those of them that the present step leaves out, for want of pages

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def next_batch(self) -> tuple[list[Request], list[Request]]:
        """The requests that decode in the next step, and those of them that have got more pages for it."""
        grown, self.paused = self.reservations.grow()
        paused = set(self.paused)
        return [request for request in self.decoding if request not in paused], grown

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
        if not self.waiting or not self.free_slots or self.paused:
            return None
        request = next(iter(self.waiting))
        if (pages := self.prefixes.take_pages(request, self.reservations.pages_due)) is None:
            return None
        request.output.slot = self.free_slots.pop()
        self.reservations.give(request, pages)
        del self.waiting[request]
        self.prefilling.append(request)
        return request

    def could_start_in_full(self, tokens: int) -> bool:
        """Whether a request of that many would have room, even if all the others ran to their longest outputs."""
        in_full, others = self.reservations.pages_in_full, [*self.waiting, *self.reservations.growing]
        lacking = sum(in_full(request.most_tokens) - len(request.pages) for request in others)
        return lacking + in_full(tokens) <= len(self.pool.free)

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
        self.reservations.forget(request)
        self.pool.give_back(request.pages)
