from collections.abc import Callable

import torch
from torch import Tensor

from specdec.drafters.trainable import TrainingBatch

# These compile the kernels and make the optimizers' state, neither of which can be captured.
EAGER_STEPS = 2


class CapturedStep:
    """A training step as a CUDA graph. A small drafter's step is otherwise bound by the host's launches."""

    def __init__(self, step: Callable[[TrainingBatch], dict[str, Tensor]], device: torch.device) -> None:
        self.step, self.calls = step, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)

    def __call__(self, batch: TrainingBatch) -> dict[str, Tensor]:
        """The figures are valid until the next call."""
        self.calls += 1
        if self.calls <= EAGER_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                figures = self.step(batch)
            torch.cuda.synchronize()
            return figures
        if self.calls == EAGER_STEPS + 1:
            self.batch = batch
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="relaxed"):
                self.figures = self.step(batch)
        for name, tensor in vars(batch).items():
            if isinstance(tensor, Tensor):
                getattr(self.batch, name).copy_(tensor)
        self.graph.replay()
        return self.figures
