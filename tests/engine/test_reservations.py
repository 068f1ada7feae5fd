"""The scheduler alone, with lengths in place of a model."""

from collections import Counter
from random import Random
from statistics import fmean

import pytest
import torch

from specdec.cache.pages import CacheLayout
from specdec.engine.output import Output
from specdec.engine.request import Request
from specdec.engine.scheduler import Scheduler
from specdec.targets.frontend import EncodedPrompt

PAGE, WINDOW = 64, 16


def scheduler_of(slots, max_len, cache_tokens):
    sizes = slots + 1, 1 + cache_tokens // PAGE, PAGE, -(-(max_len + WINDOW) // PAGE)
    return Scheduler(CacheLayout(*sizes, torch.device("cpu"), torch.float32, WINDOW), 8192, 0, 1)


def add(scheduler, prompt, budget):
    request = Request(Output(0, prompt, None), None, None, budget, frozenset(), None)
    request.page_keys = scheduler.prefixes.keys_of(EncodedPrompt(prompt))
    scheduler.add(request)
    return request


def steps(scheduler, lengths):
    """Yields each step's batch. Every draft is kept, until a request has its length."""
    while lengths:
        (batch, _), chunks = scheduler.next_batch(), scheduler.next_chunks()
        assert batch or chunks, "nothing can go on"
        yield batch
        for request in batch:
            tokens = request.output.token_ids
            assert len(request.prompt) + len(tokens) + WINDOW <= len(request.pages) * PAGE
            tokens += [0] * WINDOW
            if len(tokens) >= lengths[request]:
                scheduler.release(request)
                del lengths[request]


@pytest.mark.parametrize("seed", range(30))
def test_every_request_ends_and_no_page_is_lost(seed):
    random, max_len = Random(seed), 2048
    scheduler = scheduler_of(random.choice([2, 8, 32]), max_len, int(max_len * random.choice([1.1, 1.5, 2.1, 3, 6])))
    lengths, reservations = {}, scheduler.reservations
    for number in range(40):
        prompt = [random.randrange(2)] * random.choice([0, 300, 900]) + [2 + number] * random.choice([1, 200])
        budget = random.choice([20, 600, max_len - len(prompt), max_len - len(prompt)])
        lengths[add(scheduler, prompt, budget)] = random.choice([budget, random.randint(1, budget)])
    for _ in steps(scheduler, lengths):
        assert reservations.holders == Counter(page for request in reservations.growing for page in request.pages)
        assert len(reservations.holders) <= reservations.most_pages
        if scheduler.paused and random.random() < 0.05:  # an abort
            scheduler.release(request := random.choice(scheduler.paused))
            del lengths[request]
    assert not any(scheduler.pool.holders) and not reservations.growing and not reservations.holders


def mean_batch(output_tokens, in_full=False):
    """Of 96 requests without a limit, where the cache holds eight in full."""
    scheduler = scheduler_of(32, 4096, 8 * (4096 + PAGE))
    if in_full:
        scheduler.reservations.most_pages = 0
    lengths = {add(scheduler, [number] * 96, 4000): output_tokens for number in range(96)}
    return fmean(len(batch) for batch in steps(scheduler, lengths) if batch)


def test_short_outputs_fill_every_slot_and_long_ones_lose_little():
    assert (mean_batch(300, in_full=True), mean_batch(300)) == (8, 32)
    assert mean_batch(4000, in_full=True) == 8 and mean_batch(4000) > 6


def test_where_every_slot_has_room_in_full_no_request_grows():
    scheduler = scheduler_of(4, 4096, 4 * (4096 + PAGE))
    lengths = {add(scheduler, [number], 4095): 500 for number in range(6)}
    assert not any(scheduler.reservations.growing for _ in steps(scheduler, lengths))


def test_a_shared_prefix_counts_once():
    scheduler = scheduler_of(16, 8192, 3 * 8192)
    lengths = {add(scheduler, [0] * 5000 + [number], 3000): 100 for number in range(1, 17)}
    assert max(map(len, steps(scheduler, lengths))) == 16
