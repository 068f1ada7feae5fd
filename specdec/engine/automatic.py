"""Runs the steps that the chooser asks for, and tells it what they cost and kept."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import torch

from specdec.engine.chooser import Chooser
from specdec.engine.drafts import CHAIN, NO_DRAFT, Draft
from specdec.engine.launchers import Launcher, Readback
from specdec.engine.request import Request
from specdec.engine.runner import Step
from specdec.ops.tree import MAX_NODES
from specdec.sampling.sampler import Mode

MOST_TREE_TOKENS = 2048  # in a step, or as many as the chain; more would take much memory for logits, and gain little
SECONDS_BETWEEN_CHOICES = 0.005  # timing a step and choosing would be a tenth of a GPU's shortest steps


class Automatic:
    def __init__(self, launch: Launcher, drafts: Sequence[Draft]) -> None:
        assert launch.runner.backlog is not None
        self.launch, self.drafts, self.backlog = launch, drafts, launch.runner.backlog
        self.block_size, self.device = launch.runner.drafter.block_size, launch.runner.state.device
        self.padding_slot, self.checked = launch.runner.state.padding_slot, launch.runner.checked
        self.choosers: dict[Mode, Chooser] = defaultdict(partial(Chooser, drafts, self.block_size))
        self.step_seconds = SECONDS_BETWEEN_CHOICES  # of the last step that was timed
        self.set_up_seconds = 0.0  # of the last one that had to capture its graph or load its kernels
        self.chosen_for: tuple[int, Mode] | None = None
        self.steps_since_choice = 0
        self.batch_size = 0  # with padding rows
        self.oversized_seconds = 0.0  # spent in a larger graph than the batch needs
        self.steps_unobserved = 0  # by the drafter

    def drafts_for(self, batch_size: int) -> list[Draft]:
        most_nodes = 0 if self.checked.lacks_scores else max(self.block_size, MOST_TREE_TOKENS // batch_size)
        return [draft for draft in self.drafts if draft.nodes <= most_nodes]

    def __call__(self, requests: list[Request], mode: Mode, paused: list[Request]) -> Readback:
        chooser, needed = self.choosers[mode], self.launch.bucket(len(requests)) if self.launch.pads else len(requests)
        self.steps_since_choice += 1
        due = self.steps_since_choice * self.step_seconds >= SECONDS_BETWEEN_CHOICES
        choosing = due or self.chosen_for != (needed, mode) or not chooser.has_baselines
        draft = self.choose(needed, mode) if choosing else chooser.best
        slots = [request.slot for request in requests] + [self.padding_slot] * (self.batch_size - len(requests))
        self.update_drafter(slots, draft, paused)

        warm, began = self.launch.is_warm(self.batch_size, mode, draft), perf_counter()
        stopwatch = Stopwatch(self.device) if choosing and warm else None
        step = self.launch(slots, mode, draft)
        if stopwatch is not None:
            stopwatch.stop()
        if not warm:
            self.set_up_seconds = perf_counter() - began
        return Readback(requests, step, partial(self.record, chooser, self.batch_size, draft, stopwatch))

    def choose(self, needed: int, mode: Mode) -> Draft:
        chooser, steps = self.choosers[mode], self.steps_since_choice
        self.chosen_for, self.steps_since_choice = (needed, mode), 0
        self.oversized_seconds += steps * self.step_seconds
        if not self.stays_oversized(needed, mode):
            self.batch_size, self.oversized_seconds = needed, 0.0
        drafts = self.drafts_for(self.batch_size)
        cold = [draft for draft in drafts if not self.launch.is_warm(self.batch_size, mode, draft)]
        return chooser.choose(self.batch_size, drafts, dict.fromkeys(cold, self.set_up_seconds), steps)

    def stays_oversized(self, needed: int, mode: Mode) -> bool:
        """A batch that shrinks may soon be gone, so it stays in its graph for as long as a capture would take."""
        if not self.launch.pads or needed >= self.batch_size or self.oversized_seconds > self.set_up_seconds:
            return False
        best = self.choosers[mode].best
        return self.launch.is_warm(self.batch_size, mode, best) and not self.launch.is_warm(needed, mode, best)

    def update_drafter(self, slots: list[int], draft: Draft, paused: list[Request]) -> None:
        """Steps without a draft leave the drafter out, until it is needed or its backlog is full."""
        if self.steps_unobserved and (draft != NO_DRAFT or self.steps_unobserved == self.backlog.size):
            self.launch.catch_up(slots)
            if paused:  # they may have been in some of those steps
                self.launch.catch_up([request.slot for request in paused])
            self.steps_unobserved = 0
        if draft == NO_DRAFT:
            if not self.steps_unobserved:
                self.backlog.begin()
            self.steps_unobserved += 1

    def record(
        self, chooser: Chooser, batch_size: int, draft: Draft, stopwatch: "Stopwatch | None", step: Step
    ) -> None:
        if stopwatch is not None:
            self.step_seconds = stopwatch.seconds()
            chooser.record_seconds(batch_size, draft, self.step_seconds)
        if draft == NO_DRAFT:
            return
        kept = step.result[:, 0].tolist()  # 0 for padding, and for a request that had ended
        if not (rows := len(kept) - kept.count(0)):
            return
        if step.paths is None:
            chooser.record_tokens(rows, {CHAIN: sum(kept) / rows})
            return
        paths = [TreePath(count, nodes, chain) for count, (nodes, chain) in zip(kept, step.paths.tolist()) if count]
        trees = [tree for tree in self.drafts if 0 < tree.nodes <= draft.nodes]
        tokens = {tree: fmean([path.tokens(tree.nodes) for path in paths]) for tree in trees}
        chain = fmean([min(path.chain_tokens(chooser.acceptance.value), self.block_size) for path in paths])
        chooser.record_tokens(rows, tokens | {CHAIN: chain})


class TreePath(NamedTuple):
    """The way that the target took down a tree, which also shows what smaller trees and the chain would have kept."""

    kept: int  # fewer than its nodes, if the request ended on the way
    nodes: int  # as bits; the first n nodes of a tree are the tree of n nodes
    chain_kept: int  # as far as the path shows

    def tokens(self, nodes: int) -> int:
        return min(self.kept, (self.nodes & (1 << nodes) - 1).bit_count())

    def chain_tokens(self, acceptance: float) -> float:
        """A chain that is still right where the path ends is taken to go on as chains usually do."""
        outlasts = self.chain_kept > self.kept == (self.nodes % 2**MAX_NODES).bit_count()
        return self.kept + acceptance if outlasts else min(self.chain_kept, self.kept)


class Stopwatch:
    """Times the work that is queued between its making and `stop`. On a GPU, the host does not wait for that."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.began = self.now()

    def now(self) -> Any:
        if self.on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return perf_counter()

    def stop(self) -> None:
        self.ended = self.now()

    def seconds(self) -> float:
        """Once the work is done."""
        return self.began.elapsed_time(self.ended) / 1e3 if self.on_gpu else self.ended - self.began
