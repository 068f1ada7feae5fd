"""What a request waits for, under load and alone: the standard benchmark's engine, with its prefix cache on."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf
from statistics import fmean, median
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
import torch

from specdec.bench.decoding import StandardSettings, Workload, with_forced_acceptance
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.errors import require, require_positive
from specdec.hardware import synchronize
from specdec.sampling.params import SamplingParams

FIRST_TOKEN_RUNS = 5


@dataclass
class ServingSettings:
    rates: list[float]
    requests: int
    max_batch: int
    shared_tokens: int
    first_token_lengths: list[int]

    def __post_init__(self) -> None:
        require_positive("serving", self, "requests", "max_batch")
        require(self.rates and all(0 < rate < inf for rate in self.rates), "serving.rates must list rates above 0.")
        require(self.shared_tokens >= 0, f"serving.shared_tokens is {self.shared_tokens}: give 0 or more.")
        require(min(self.first_token_lengths, default=0) > 0, "serving.first_token_lengths must list 1 or more tokens.")


class Served(NamedTuple):
    output: Output
    due_at: float  # when it arrived, which may have been in the middle of a step
    grew_at: list[float]


def new_engine(workload: Workload, max_batch: int, max_len: int) -> Engine:
    standard, drafter = workload.settings, DFlashDrafter(workload.checkpoint) if workload.checkpoint else None
    settings = replace(workload.engine_settings, max_batch=max_batch, max_len=max_len, prefix_cache=True)
    engine = Engine(
        with_forced_acceptance(workload.target, standard.fewest_kept, standard.block_size), drafter, settings
    )
    engine.warm_up(workload.params(1))
    return engine


def serve(engine: Engine, prompts: list[list[int]], params: SamplingParams, delays: Sequence[float]) -> list[Served]:
    """Each prompt arrives `delays` seconds after the start, however far behind the engine is."""
    served: dict[int, Served] = {}
    began = perf_counter()
    coming = deque((began + delay, prompt) for delay, prompt in zip(delays, prompts, strict=True))
    while coming or engine.busy:
        if not engine.busy:
            sleep(max(0.0, coming[0][0] - perf_counter()))
        while coming and coming[0][0] <= perf_counter():
            due_at, prompt = coming.popleft()
            output = engine.add(prompt, params.for_request(len(served)))
            served[output.request_id] = Served(output, due_at, [])
        for output in engine.step():
            served[output.request_id].grew_at.append(output.last_token_at)
    return list(served.values())


def summarize(served: list[Served]) -> dict[str, float]:
    seconds = max(own.grew_at[-1] for own in served) - served[0].due_at
    outputs = [own.output for own in served]
    waits = {
        "first_token": [own.grew_at[0] - own.due_at for own in served],
        "between_tokens": [later - earlier for own in served for earlier, later in pairwise(own.grew_at)],
    }
    row = {
        "served_per_second": len(served) / seconds,
        "tokens_per_second": sum(len(output.token_ids) for output in outputs) / seconds,
    }
    row |= {f"{name}_p{p}_ms": 1e3 * float(np.percentile(own, p)) for name, own in waits.items() for p in (50, 99)}
    return row | {"cached_share": fmean(output.cached_tokens / len(output.prompt_token_ids) for output in outputs)}


def time_serving(standard: StandardSettings, settings: ServingSettings, device: torch.device) -> list[dict[str, Any]]:
    shared, length = settings.shared_tokens, standard.prompt_tokens
    require(shared <= length, f"serving.shared_tokens is past the prompts' {length}: raise standard.prompt_tokens.")
    require(standard.new_tokens > 1, "The suite serving times the wait between tokens: raise standard.new_tokens.")
    workload = Workload(standard, standard.setup, device)
    engine = new_engine(workload, settings.max_batch, length + standard.new_tokens)

    def run(requests: int, rate: float) -> list[Served]:
        """With prompts that no earlier run had. Even gaps would hide the bursts that make the 99th percentile."""
        prompts, gaps = workload.prompts(requests), torch.empty(requests).exponential_()
        prompts = [prompts[0][:shared] + prompt[shared:] for prompt in prompts]
        delays = gaps.cumsum(0) / gaps.mean() / rate  # scaled, so that the load is the one that the row names
        return serve(engine, prompts, workload.params(standard.new_tokens), delays.tolist())

    for requests in (1, 2, min(settings.requests, settings.max_batch)):  # kernels compile for passes of each size
        run(requests, inf)
    return [{"arrivals_per_second": rate} | summarize(run(settings.requests, rate)) for rate in settings.rates]


def time_first_tokens(
    standard: StandardSettings, settings: ServingSettings, device: torch.device
) -> list[dict[str, Any]]:
    workload = Workload(standard, standard.setup, device)
    engine = new_engine(workload, 1, max(settings.first_token_lengths) + 1)

    def first_token(prompt: list[int]) -> tuple[float, int]:
        synchronize(device)  # with overlap, the last request's step may still run
        began = perf_counter()
        [output] = engine.generate([prompt], workload.params(1))
        return 1e3 * (output.first_token_at - began), output.cached_tokens

    rows = []
    for length in settings.first_token_lengths:
        prompts = torch.randint(workload.target.config.vocab_size, (1 + FIRST_TOKEN_RUNS, length)).tolist()
        _, *runs = [(first_token(prompt), first_token(prompt)) for prompt in prompts]  # the first compiles kernels
        new, repeated = (median(milliseconds for milliseconds, _ in own) for own in zip(*runs))
        cached = min(tokens for _, (_, tokens) in runs)
        rows.append({"prompt_tokens": length, "new_ms": new, "repeated_ms": repeated, "cached_tokens": cached})
    return rows
