"""Runs the steps that the chooser asks for, and tells it what they cost and kept."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any

import torch

from specdec.engine.chooser import Chooser
from specdec.engine.drafts import CHAIN, NO_DRAFT
from specdec.engine.launchers import CATCH_UP, Launcher
from specdec.engine.readback import Readback
from specdec.engine.request import Request
from specdec.sampling.sampler import Mode

MOST_TREE_TOKENS = 2048  # in a step, or as many as the chain; more would take much memory for logits, and gain little


class Automatic:
    def __init__(self, launch: Launcher, drafts: Sequence[int]) -> None:
        assert launch.runner.backlog is not None
        self.launch, self.drafts, self.backlog = launch, drafts, launch.runner.backlog
        self.block_size, self.device = launch.runner.drafter.block_size, launch.runner.state.device
        self.choosers: dict[Mode, Chooser] = defaultdict(partial(Chooser, drafts, self.block_size))
        self.behind = 0  # the steps that the drafter has not been told of
        self.backlog.begin()  # now, so that no step waits for its kernel to load

    def drafts_for(self, bucket: int) -> list[int]:
        return affordable(self.drafts, bucket, self.block_size)

    def __call__(self, requests: list[Request], mode: Mode) -> Readback:
        slots, bucket, chooser = [r.slot for r in requests], self.launch.bucket(len(requests)), self.choosers[mode]
        draft = chooser.choose(bucket, self.drafts_for(bucket))
        if self.behind and (draft != NO_DRAFT or self.behind == self.backlog.size):
            self.launch(slots, Mode(), CATCH_UP)
            self.behind = 0
        if draft == NO_DRAFT:
            if not self.behind:
                self.backlog.begin()
            self.behind += 1

        typical, stopwatch = self.launch.is_warm(bucket, mode, draft), Stopwatch(self.device)
        step = self.launch(slots, mode, draft)
        stopwatch.stop()
        block_size, drafts, has_reach = self.block_size, self.drafts, step.reach is not None

        def report(rows: list[list[int]]) -> None:
            kept = kept_by_draft(rows, draft, drafts if has_reach else (), block_size)
            chooser.record(bucket, draft, stopwatch.seconds() if typical else None, kept)
            for row in rows if has_reach else ():
                del row[-2:]

        result = step.result if step.reach is None else torch.cat([step.result, step.reach], dim=1)
        return Readback(requests, result, step.drafts, report)


def affordable(drafts: Sequence[int], bucket: int, block_size: int) -> list[int]:
    return [draft for draft in drafts if draft <= max(block_size, MOST_TREE_TOKENS // bucket)]


def kept_by_draft(rows: list[list[int]], draft: int, others: Sequence[int], block_size: int) -> dict[int, float]:
    """The mean tokens a row that `draft` kept, and that those of `others` would have of which a tree's reach tells."""
    if draft == NO_DRAFT or not (rows := [row for row in rows if row[0]]):
        return {}
    kept = {draft: fmean([row[0] for row in rows])}
    for other in others:
        if NO_DRAFT < other < draft:
            kept[other] = fmean([min(row[0], (row[-2] & (1 << other) - 1).bit_count()) for row in rows])
        elif other == CHAIN and draft >= block_size:  # a smaller tree too often ends before the chain has gone wrong
            kept[other] = fmean([min(row[0] + 1, row[-1]) for row in rows])
    return kept


class Stopwatch:
    """Times the work that is queued between its making and `stop`. On a GPU, the host does not wait for that."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.began = self.now()

    def now(self) -> Any:
        return (
            torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            if self.on_gpu
            else perf_counter()
        )

    def stop(self) -> None:
        self.ended = self.now()

    def seconds(self) -> float:
        """Once the work is done."""
        return self.began.elapsed_time(self.ended) / 1e3 if self.on_gpu else self.ended - self.began
