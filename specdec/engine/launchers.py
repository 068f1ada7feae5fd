"""Two ways to run the same step: by calling it, or by replaying the CUDA graph that was captured from it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from specdec.engine.drafts import CHAIN, Draft
from specdec.engine.request import Request
from specdec.engine.runner import Runner, Step
from specdec.hardware import upload
from specdec.ops.graphs import capture_graph
from specdec.sampling.sampler import Mode

Result = TypeVar("Result")


class Launcher:
    """Calls the step."""

    pads = False  # whether a batch is filled up with padding rows

    def __init__(self, runner: Runner, max_batch: int) -> None:
        self.runner, self.max_batch = runner, max_batch
        self.seen: set[tuple[int, Mode, Draft]] = set()

    def __call__(self, slots: list[int], mode: Mode, draft: Draft) -> Step:
        self.seen.add((self.bucket(len(slots)), mode, draft))
        return self.runner.step(upload(slots, self.runner.state.device), mode, draft)

    def catch_up(self, slots: list[int]) -> None:
        """The pass in which the drafter observes its backlog."""
        self.read_backlog(upload(slots, self.runner.state.device))

    def is_warm(self, rows: int, mode: Mode, draft: Draft) -> bool:
        """Whether such a step will take its usual time. Kernels may compile on first use."""
        return self.runner.ops.backend == "reference" or (self.bucket(rows), mode, draft) in self.seen

    def prepare(self, mode: Mode, drafts: Callable[[int], Sequence[Draft]]) -> None:
        """Do now what would delay the first use of each bucket's `drafts`."""

    def bucket(self, rows: int) -> int:
        """Powers of two up to 16, then multiples of 16, and above 256 of 64."""
        multiple = 16 if rows <= 256 else 64
        return min(self.max_batch, 1 << (rows - 1).bit_length() if rows <= 16 else -(-rows // multiple) * multiple)

    def read_backlog(self, slots: Tensor) -> None:
        assert self.runner.backlog is not None
        self.runner.backlog.feed_drafter(slots)


class GraphLauncher(Launcher):
    """One graph per batch bucket, mode and draft, captured on first use. A result is valid until the next launch."""

    pads = True

    def __init__(self, runner: Runner, max_batch: int) -> None:
        super().__init__(runner, max_batch)
        self.padding = runner.state.padding_slot
        self.slots = torch.full((max_batch,), self.padding, device=runner.state.device)
        self.uploaded: list[int] = []
        self.graphs: dict[tuple[int, Mode, Draft], tuple[torch.cuda.CUDAGraph, Step]] = {}
        self.catch_up_graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self.capturer = Capturer(runner)
        torch.cuda.empty_cache()  # a capture cannot reclaim the idle memory that earlier work left reserved

    def __call__(self, slots: list[int], mode: Mode, draft: Draft) -> Step:
        graph, step = self.step_graph(self.bucket(len(slots)), mode, draft)
        self.replay(graph, slots)
        return step.first(len(slots))

    def catch_up(self, slots: list[int]) -> None:
        self.replay(self.catch_up_graph(self.bucket(len(slots))), slots)

    def is_warm(self, rows: int, mode: Mode, draft: Draft) -> bool:
        return self.key(self.bucket(rows), mode, draft) in self.graphs

    def prepare(self, mode: Mode, drafts: Callable[[int], Sequence[Draft]]) -> None:
        # The largest first, so that the others fit in its memory.
        for bucket in dict.fromkeys(map(self.bucket, range(self.max_batch, 0, -1))):
            for draft in reversed(wanted := drafts(bucket)):
                self.step_graph(bucket, mode, draft)
            if wanted and self.runner.backlog is not None:
                self.catch_up_graph(bucket)

    def key(self, bucket: int, mode: Mode, draft: Draft) -> tuple[int, Mode, Draft]:
        """Steps that do the same share a graph."""
        return bucket, mode, CHAIN if draft.kind == "tree" and self.runner.checked.lacks_scores else draft

    def step_graph(self, bucket: int, mode: Mode, draft: Draft) -> tuple[torch.cuda.CUDAGraph, Step]:
        if (found := self.graphs.get(self.key(bucket, mode, draft))) is None:
            found = self.capture(lambda: self.runner.step(self.slots[:bucket], mode, draft))
            self.graphs[self.key(bucket, mode, draft)] = found  # the capture may have shown that scores are lacking
        return found

    def catch_up_graph(self, bucket: int) -> torch.cuda.CUDAGraph:
        if bucket not in self.catch_up_graphs:
            self.catch_up_graphs[bucket], _ = self.capture(lambda: self.read_backlog(self.slots[:bucket]))
        return self.catch_up_graphs[bucket]

    def replay(self, graph: torch.cuda.CUDAGraph, slots: list[int]) -> None:
        if slots != self.uploaded:
            self.slots.copy_(upload(slots + [self.padding] * (self.max_batch - len(slots)), self.slots.device))
            self.uploaded = slots
        graph.replay()

    def capture(self, run: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        self.slots.fill_(self.padding)  # so that the capture's runs advance no request
        self.uploaded = []
        return self.capturer(run)


class Capturer:
    """Its graphs share their memory, so they must not run side by side."""

    def __init__(self, runner: Runner) -> None:
        self.decoder, self.pool = runner.decoder, torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(runner.state.device)

    def __call__(self, run: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """It also runs twice: before the capture to compile the kernels, and after it to upload the graph."""
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            with self.decoder.rehearsal():
                run()
            graph, result = capture_graph(run, self.pool)
        current.wait_stream(self.stream)
        graph.replay()
        return graph, result


class Readback:
    """A pass's result on its way to the host, which can meanwhile launch the next pass."""

    def __init__(self, requests: list[Request], step: Step, report: Callable[[Step], None] | None = None) -> None:
        """`report` gets the host's copy of the step once that has arrived."""
        self.requests, self.report = requests, report
        result, paths = step.result.to("cpu", non_blocking=True, copy=True), None
        if report is not None and step.paths is not None:
            paths = step.paths.to("cpu", non_blocking=True, copy=True)
        self.step = Step(result, step.num_drafts, paths)
        self.arrived = torch.cuda.current_stream().record_event() if step.result.is_cuda else None

    def wait(self) -> list[tuple[Request, list[int]]]:
        if self.arrived is not None:
            self.arrived.synchronize()
        if self.report is not None:
            self.report(self.step)
        return list(zip(self.requests, self.step.result.tolist(), strict=False))  # padding rows come last
