"""The standard benchmark: the real engine, with random weights and forced acceptance.

It measures the runtime, and says nothing of a drafter's quality.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from specdec.bench.shapes import drafter_config, random_drafter, random_target
from specdec.cache.pages import CACHE_FORMATS
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.drafters.interface import DraftInput, Proposal
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.engine.settings import EngineSettings
from specdec.errors import require, require_choice, require_positive
from specdec.hardware import choose_dtype, synchronize
from specdec.keys import PathText, defaults
from specdec.quant.layers import FORMATS, Execution
from specdec.quant.recipe import Recipe, apply_recipe
from specdec.sampling.params import SamplingParams
from specdec.targets.target import Target

DRAWS = 4099  # a prime, so that requests and steps do not fall into one cycle


@dataclass
class Setup:
    """What a rung of the ladder can change."""

    drafter: str
    recurrent_cache: str
    backend: str
    overlap: bool
    format: str  # of both models' layers and heads
    fuse_quantization: bool
    cache_format: str = defaults("bench")["standard"]["setup"]["cache_format"]
    drafter_cache_format: str = defaults("bench")["standard"]["setup"]["drafter_cache_format"]

    def __post_init__(self) -> None:
        require_choice("setup.drafter", self.drafter, ("none", "dflash", "dflash2"))
        require_choice("setup.format", self.format, FORMATS)
        require_choice("setup.cache_format", self.cache_format, CACHE_FORMATS)
        require_choice("setup.drafter_cache_format", self.drafter_cache_format, CACHE_FORMATS)


@dataclass
class StandardSettings:
    shape: PathText
    dtype: str
    batch_sizes: list[int]
    prompt_tokens: int
    new_tokens: int
    fewest_kept: int
    temperature: float
    top_p: float
    setup: Setup
    ladder: dict[str, dict[str, Any]]
    exact: bool | None = None

    def __post_init__(self) -> None:
        require_positive("standard", self, "prompt_tokens", "new_tokens", "fewest_kept")
        require(min(self.batch_sizes, default=0) > 0, "standard.batch_sizes must list sizes of 1 or more.")
        require(self.fewest_kept <= self.block_size, f"standard.fewest_kept is past the block size, {self.block_size}.")
        SamplingParams(temperature=self.temperature, top_p=self.top_p)
        self.rungs()

    @property
    def block_size(self) -> int:
        return drafter_config(self.shape, "dflash").block_size

    def rungs(self) -> dict[str, Setup]:
        """Each rung is the one below it with its own changes."""
        setups, setup = {}, self.setup
        for name, changes in self.ladder.items():
            known = ", ".join(vars(setup))
            require(changes.keys() <= vars(setup).keys(), f"The rung {name} can change only {known}.")
            setups[name] = setup = replace(setup, **changes)
        return setups


def with_forced_acceptance(target: Target, fewest: int, most: int) -> Target:
    """The same weights, but a step keeps from `fewest` to `most` tokens, drawn evenly per request and step.

    Only the drafts that `accept` compares are replaced, after the drafter and the target have done all their work.
    The output is then not the target's, which is why only `bench` has this.
    """
    ops, draws = target.decoder.ops, torch.randint(fewest, most + 1, (DRAWS,), device=target.device)

    def accept(window: Tensor, picked: Tensor, slots: Tensor, tokens: Tensor, lengths: Tensor, *rest: Tensor) -> Tensor:
        kept = draws[lengths[slots].add(slots, alpha=1021) % DRAWS]
        wrong = torch.arange(window.shape[1], device=window.device) >= kept[:, None]
        return ops.accept(picked.roll(1, dims=1) + wrong, picked, slots, tokens, lengths, *rest)

    decoder = copy(target.decoder)
    decoder.ops = replace(ops, accept=accept)
    return replace(target, decoder=decoder)


class ScatteredDFlash(DFlashDrafter):
    """For a mixture. With random weights a block repeats a few tokens, which would wake far too few experts."""

    def propose(self, request: DraftInput) -> Proposal:
        drafts, batch = super().propose(request).tokens, request.batch
        shifts = batch.indices.view(len(drafts), -1)[:, 1:].add(batch.slots[:, None], alpha=DRAWS)
        return Proposal(drafts.add(shifts, alpha=DRAWS) % self.config.vocab_size)


class Workload:
    """One engine with one setup, and batches of random prompts for it."""

    def __init__(self, settings: StandardSettings, setup: Setup, device: torch.device) -> None:
        gc.collect()  # the last workload's weights
        self.settings, self.device, dtype = settings, device, choose_dtype(settings.dtype, device)
        self.target = random_target(settings.shape, device, dtype, setup.backend)
        decoder = self.target.decoder
        decoder.execution = Execution(fused=setup.fuse_quantization)
        apply_recipe(decoder, Recipe(setup.format, head=setup.format), decoder.ops, decoder.execution)
        self.checkpoint = (
            None if setup.drafter == "none" else random_drafter(settings.shape, setup.drafter, device, dtype)
        )
        # The drafter shares the target's head, which is quantized already. Warm-ups use the prompts that are timed.
        self.engine_settings = EngineSettings(
            overlap=setup.overlap,
            recurrent_cache=setup.recurrent_cache,
            drafter_format=setup.format,
            cache_format=setup.cache_format,
            drafter_cache_format=setup.drafter_cache_format,
            prefix_cache=False,
            exact=settings.exact,
        )

    def budget(self, batch: int) -> int:
        """The first requests decode while the last are read, and some draw more than others."""
        prefills = batch * self.settings.prompt_tokens // self.engine_settings.prefill_tokens + 3
        return prefills * self.settings.block_size + self.settings.new_tokens * 5 // 4

    def sized(self, batch: int, least_budget: int = 0) -> EngineSettings:
        max_len = self.settings.prompt_tokens + max(self.budget(batch), least_budget)
        return replace(self.engine_settings, max_batch=batch, max_len=max_len)

    def params(self, budget: int) -> SamplingParams:
        return SamplingParams(budget, self.settings.temperature, self.settings.top_p, seed=0, ignore_eos=True)

    def prompts(self, batch: int) -> list[list[int]]:
        return torch.randint(self.target.config.vocab_size, (batch, self.settings.prompt_tokens)).tolist()

    @contextmanager
    def decoding(self, batch: int, graphs: bool | None = None) -> Iterator[tuple[Engine, list[Output]]]:
        """A warm engine in which `batch` requests have their first token, and all that are to be timed still ahead."""
        settings, block = self.settings, self.settings.block_size
        sized, params, prompts = self.sized(batch), self.params(self.budget(batch)), self.prompts(batch)
        sized, kind = (
            replace(sized, graphs=graphs),
            ScatteredDFlash if self.target.config.shape.experts else DFlashDrafter,
        )

        began, self.drafter = perf_counter(), kind(self.checkpoint) if self.checkpoint else None
        engine = Engine(with_forced_acceptance(self.target, settings.fewest_kept, block), self.drafter, sized)
        engine.warm_up(params)
        engine.generate(prompts[: sized.prefill_tokens // settings.prompt_tokens + 1], replace(params, max_tokens=2))
        synchronize(self.device)
        self.start_up = perf_counter() - began

        outputs = [engine.add(prompt, params.for_request(index)) for index, prompt in enumerate(prompts)]
        while not outputs[-1].token_ids:
            engine.step()
        require(all(o.finish_reason is None for o in outputs), f"Batch {batch} does not fit in memory: lower it.")
        yield engine, outputs
        del self.drafter

    def measure(self, batch: int) -> dict[str, Any]:
        """By the wall clock around `step`, so with the scheduler and the delivery of tokens."""
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with self.decoding(batch) as (engine, outputs):
            before, began, steps, tokens = sum(len(o.token_ids) for o in outputs), perf_counter(), 0, 0.0
            while tokens < self.settings.new_tokens and not any(output.finish_reason for output in outputs):
                engine.step()
                steps, tokens = steps + 1, (sum(len(output.token_ids) for output in outputs) - before) / batch
            seconds = perf_counter() - began
        row = {
            "batch": batch,
            "tokens_per_second": tokens / seconds,
            "step_ms": 1e3 * seconds / steps,
            "tokens_per_step": tokens / steps,
            "first_token_ms": 1e3 * sum(output.first_token_at - output.added_at for output in outputs) / batch,
            "start_up_s": self.start_up,
        }
        return row | ({"peak_GiB": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else {})


def time_decoding(settings: StandardSettings, device: torch.device) -> list[dict[str, Any]]:
    workload = Workload(settings, settings.setup, device)
    return [workload.measure(batch) for batch in settings.batch_sizes]


def time_ladder(settings: StandardSettings, device: torch.device) -> list[dict[str, Any]]:
    rows = []
    for rung, setup in settings.rungs().items():
        for row in time_decoding(replace(settings, setup=setup), device):
            rows.append({"rung": rung} | {key: row[key] for key in ("batch", "tokens_per_second", "step_ms")})
    return rows
