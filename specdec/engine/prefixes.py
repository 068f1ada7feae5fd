"""The prefix cache: which start of a prompt an earlier request has read. It is all bookkeeping on the host.

Only whole pages of prompts are shared. No pass changes those, so sharing one is naming it in two page tables.
"""

from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from hashlib import sha256

from specdec.cache.pages import CacheLayout, PagePool
from specdec.engine.request import Request
from specdec.targets.frontend import EncodedPrompt

# To save a hybrid's state inside a prompt takes one more pass, which costs a GPU as much as this many tokens do.
TOKENS_WORTH_A_PASS = {"cuda": 2048, "cpu": 1}


class PrefixCache:
    """A hybrid's pages serve only up to a place where its recurrent state was saved, under the last page's key."""

    def __init__(self, pool: PagePool, layout: CacheLayout, lookahead: int) -> None:
        """lookahead: the tokens after a page that the drafter's part of it depends on."""
        self.pool, self.page_size, self.lookahead = pool, layout.page_size, lookahead
        self.room_for_states, self.worth_a_pass = layout.saved_states, TOKENS_WORTH_A_PASS[layout.device.type]
        self.states: OrderedDict[bytes, int] = OrderedDict()  # entries of `SavedStates`, the least recently used first

    def keys_of(self, prompt: EncodedPrompt) -> list[bytes]:
        """Each page's key is a hash of all up to its end. No client can make two prompts collide in SHA-256."""
        images: dict[int, str] = defaultdict(str)  # by the page in which they begin
        if prompt.tiles is not None:
            if not prompt.tile_spans:  # nothing says what they show
                return []
            for span in prompt.tile_spans:
                images[span.start // self.page_size] += span.digest
        tokens, keys, key = array("q", prompt.token_ids), [], sha256(prompt.cache_salt.encode()).digest()
        for page in range(self.pages_complete_at(len(tokens))):
            own = tokens[page * self.page_size : (page + 1) * self.page_size + self.lookahead]
            keys.append(key := sha256(key + own.tobytes() + images[page].encode()).digest())
        return keys

    def pages_complete_at(self, tokens: int) -> int:
        return max(0, tokens - self.lookahead) // self.page_size

    def take_pages(self, request: Request, due: Callable[[Request, list[int]], int]) -> list[int] | None:
        """As `PagePool.take`, but the pages begin with those that are cached, and the request begins after them.

        `due` says how many it gets in all, given the cached ones.
        """
        keys = request.page_keys[: (len(request.prompt) - 1) // self.page_size]  # the last token gives the first logits
        known = self.pool.find(keys)
        usable = len(known)
        while self.room_for_states and usable and keys[usable - 1] not in self.states:
            usable -= 1
        cached = known[:usable]
        if (pages := self.pool.take(due(request, cached), cached)) is None:
            return None
        request.num_cached_tokens = request.output.cached_tokens = start = usable * self.page_size
        if self.room_for_states:
            request.breaks = self.breaks(start, len(known) * self.page_size, len(keys) * self.page_size)
            if usable:
                self.states.move_to_end(keys[usable - 1])
                request.saved_state = self.states[keys[usable - 1]]
        return pages

    def breaks(self, start: int, fork: int, last: int) -> list[int]:
        """Where a hybrid's chunks are to end, so that its state can be saved there.

        At the `fork` its prompt leaves an earlier one, as others may. The `last` page serves a repeat or a next turn.
        """
        places = [fork] if fork - start >= (self.worth_a_pass if start else 1) else []
        return [*places, last] if last - max([start, *places]) >= self.worth_a_pass else places

    def publish(self, request: Request, end: int) -> None:
        """The next pass reads its prompt up to `end`. A layer writes before it attends, so that pass may share it."""
        for page, key in zip(request.pages, request.page_keys[: self.pages_complete_at(end)]):
            self.pool.name(page, key)

    def entries_for_states(self, requests: list[Request]) -> dict[int, Request]:
        """After a pass: where to save the states of those that it left at the end of a page."""
        entries = {}
        for request in requests:
            pages, rest = divmod(request.num_cached_tokens, self.page_size)
            if self.room_for_states and not rest and pages <= len(request.page_keys):
                if (key := request.page_keys[pages - 1]) not in self.states:
                    is_full = len(self.states) == self.room_for_states
                    self.states[key] = entry = self.states.popitem(last=False)[1] if is_full else len(self.states)
                    entries[entry] = request
                self.states.move_to_end(key)
        return entries

    def clear(self) -> None:
        self.pool.forget_names()
        self.states.clear()
