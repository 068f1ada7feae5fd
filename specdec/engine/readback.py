from collections.abc import Callable

import torch

from specdec.engine.request import Request
from specdec.engine.runner import Step


class Readback:
    """A pass's result on its way to the host, which can meanwhile launch the next pass."""

    def __init__(self, requests: list[Request], step: Step, report: Callable[[Step], None] | None = None) -> None:
        """`report` gets the host's copy of the step once that has arrived."""
        self.requests, self.report = requests, report
        result, reach = step.result.to("cpu", non_blocking=True, copy=True), None
        if report is not None and step.reach is not None:
            reach = step.reach.to("cpu", non_blocking=True, copy=True)
        self.step = Step(result, step.drafts, reach)
        self.arrived = torch.cuda.current_stream().record_event() if step.result.is_cuda else None

    def wait(self) -> list[tuple[Request, list[int]]]:
        if self.arrived is not None:
            self.arrived.synchronize()
        if self.report is not None:
            self.report(self.step)
        return list(zip(self.requests, self.step.result.tolist(), strict=False))  # padding rows come last
