"""What exact decoding costs: the same passes on the usual kernels and on the exact ones, with random weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch

from specdec.bench.decoding import StandardSettings, Workload
from specdec.drafters.interface import Drafter, DraftInput, Proposal
from specdec.engine.engine import Engine
from specdec.engine.settings import EngineSettings
from specdec.errors import require
from specdec.hardware import release_memory, synchronize
from specdec.sampling.params import SamplingParams

STEPS = 40  # in each of two timed runs
PREFILLS = 3
CANDIDATES = 4  # at each place of a tree


class IdleDrafter(Drafter):
    """It makes the same guesses at every step, so that a step holds no drafter's work."""

    graph_safe = True

    def __init__(self, block_size: int, rows: int, vocab_size: int, device: torch.device) -> None:
        self.block_size = block_size
        self.candidates = torch.randint(vocab_size, (rows, block_size - 1, CANDIDATES), device=device)
        # Most of the weight is on the first, so that trees are as deep as a trained drafter's.
        self.scores = torch.linspace(0, -9, CANDIDATES, device=device).expand_as(self.candidates).contiguous()

    def propose(self, request: DraftInput) -> Proposal:
        candidates, scores = (x[: len(request.anchors)] for x in (self.candidates, self.scores))
        return Proposal(candidates[..., 0], candidates, scores)


def milliseconds(run: Callable[[], object], times: int, device: torch.device) -> float:
    synchronize(device)
    began = perf_counter()
    for _ in range(times):
        run()
    synchronize(device)
    return 1e3 * (perf_counter() - began) / times


def time_step(workload: Workload, batch: int, block_size: int, settings: EngineSettings) -> float:
    """The better of two means."""
    target, budget = workload.target, (2 * STEPS + batch + 4) * workload.settings.block_size
    drafter = IdleDrafter(block_size, batch, target.config.vocab_size, target.device) if block_size > 1 else None
    engine = Engine(
        target, drafter, replace(settings, max_batch=batch, max_len=workload.settings.prompt_tokens + budget)
    )
    outputs = [engine.add(prompt, SamplingParams(budget, ignore_eos=True)) for prompt in workload.prompts(batch)]
    while len(outputs[-1].token_ids) < 2:
        engine.step()
    require(all(o.finish_reason is None for o in outputs), f"Batch {batch} does not fit in memory: lower it.")
    return min(milliseconds(engine.step, STEPS, target.device) for _ in range(2))


def time_prefill(workload: Workload, length: int, settings: EngineSettings) -> float:
    """The median, after a run that compiles the kernels."""
    target = workload.target
    engine = Engine(target, None, replace(settings, max_batch=1, max_len=length + 1, overlap=False))
    read = partial(engine.generate, torch.randint(target.config.vocab_size, (1, length)).tolist(), SamplingParams(1))
    _, *times = (milliseconds(read, 1, target.device) for _ in range(1 + PREFILLS))
    return median(times)


def time_exactness(standard: StandardSettings, device: torch.device) -> list[dict[str, Any]]:
    workload = Workload(standard, replace(standard.setup, drafter="none"), device)
    chain, block = (
        replace(workload.engine_settings, drafter_format="bf16", drafter_cache_format="bf16"),
        standard.block_size,
    )
    steps = [("plain step", 1, chain), (f"{block} tokens", block, chain)]
    if not chain.why_no_trees(workload.target.config):
        tree = replace(chain, draft="tree")
        steps.append((f"tree of {tree.tree_sizes(workload.target.config)[0]}", block, tree))

    def compare(name: str, batch: int, time: Callable[[EngineSettings], float], settings: EngineSettings) -> dict:
        usual, exact = (time(replace(settings, exact=is_exact)) for is_exact in (False, True))
        release_memory(device)
        return {"pass": name, "batch": batch, "usual_ms": usual, "exact_ms": exact, "cost": exact / usual - 1}

    rows = [
        compare(name, batch, partial(time_step, workload, batch, width), settings)
        for name, width, settings in steps
        for batch in standard.batch_sizes
    ]
    for length in (standard.prompt_tokens, 4 * standard.prompt_tokens):
        rows.append(compare(f"prefill of {length}", 1, partial(time_prefill, workload, length), chain))
    return rows
