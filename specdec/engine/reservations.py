"""How many pages a request gets. Most end long before their longest output, so in a scarce cache they grow into it.

No request is ever evicted. One that cannot grow is paused, and the limit on growing requests' pages ends every pause:
once the others have finished, the rest of the cache holds any request in full.
"""

from collections import Counter
from collections.abc import Sequence

from specdec.cache.pages import CacheLayout, PagePool
from specdec.engine.request import Request

TOKENS_AT_ONCE = 256


class Reservations:
    def __init__(self, pool: PagePool, layout: CacheLayout, steps_at_once: int) -> None:
        self.pool, self.width, capacity = pool, layout.window, layout.pages - 1
        # The host has not read the last launch when it makes the next, and each writes its windows whole.
        self.unseen_tokens = 2 * (self.width + steps_at_once)
        self.share = capacity // (layout.slots - 1)  # the pages that every slot can have at once
        # Half stays for requests in full, or outputs that all prove long would end up decoding one by one.
        self.most_pages = min(capacity // 2, capacity - layout.pages_per_slot)
        self.growing: dict[Request, None] = {}  # those that lack room for their longest output, the oldest first
        self.holders: Counter[int] = Counter()  # of their pages

    def pages_due(self, request: Request, held: Sequence[int]) -> int:
        """How many it is to have in all, where they begin with `held`."""
        full, some = self.pages_in_full(request.most_tokens), self.pool.pages_for(self.reach(request) + TOKENS_AT_ONCE)
        if full <= max(some, self.share):
            return full
        added = some - sum(page in self.holders for page in held)
        return some if len(self.holders) + added <= self.most_pages else full

    def pages_in_full(self, tokens: int) -> int:
        """For a prompt and its longest output. A window is written whole, even when one token of it may be kept."""
        return self.pool.pages_for(tokens + self.width)

    def reach(self, request: Request) -> int:
        """The tokens that its pages must hold for the next launch."""
        return len(request.prompt) + len(request.output.token_ids) + self.unseen_tokens

    def grow(self) -> tuple[list[Request], list[Request]]:
        """The requests that have got more pages for the next launch, and those that it must leave out."""
        short = [request for request in self.growing if self.pool.pages_for(self.reach(request)) > len(request.pages)]
        for at, request in enumerate(short):
            if (fresh := self.pool.take(self.pages_due(request, request.pages) - len(request.pages))) is None:
                return short[:at], short[at:]  # later ones wait too, or they could keep it waiting
            self.give(request, fresh)
        return short, []

    def give(self, request: Request, pages: list[int]) -> None:
        if len(request.pages) + len(pages) < self.pages_in_full(request.most_tokens):
            self.growing[request] = None
            self.holders.update(pages)
        else:
            self.forget(request)
        request.pages += pages

    def forget(self, request: Request) -> None:
        if request in self.growing:
            del self.growing[request]
            for page in request.pages:
                self.holders[page] -= 1
                if not self.holders[page]:
                    del self.holders[page]
