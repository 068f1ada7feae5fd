"""From batches to new weights, in one process, as one CUDA graph, or under DDP."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor

from specdec.drafters.trainable import TrainingBatch
from specdec.errors import SpecdecError
from specdec.training.checks import check_figures
from specdec.training.objective import Objective
from specdec.training.optimizers import new_optimizers
from specdec.training.settings import TrainSettings

# These compile the kernels and make the optimizers' state, neither of which can be captured.
EAGER_STEPS = 2


class Update:
    def __init__(self, objective: Objective, settings: TrainSettings) -> None:
        self.objective, self.settings, self.device = objective, settings, objective.device
        self.parameters = {name: p for name, p in objective.named_parameters() if p.requires_grad}
        self.rate = torch.zeros((), device=self.device)  # a tensor, so that a captured step sees it change
        self.figure_names: list[str] = []
        tables = objective.method.tables(objective.drafter)
        self.optimizers = new_optimizers(list(self.parameters.values()), tables, self.settings, self.rate)
        self.accelerator = self.new_accelerator()
        self.accelerator.gradient_accumulation_steps = self.settings.accumulation
        self.model, *self.prepared = self.accelerator.prepare(objective, *self.optimizers)

    def new_accelerator(self) -> Accelerator:
        # The objective has its own autocast.
        return Accelerator(cpu=self.device.type == "cpu", device_placement=False, mixed_precision="no")

    def __call__(self, batch: TrainingBatch, scale: float = 1.0) -> dict[str, Tensor]:
        """A step's gradient is the mean over its batches. The last also moves the weights, and adds `gradient_norm`."""
        with self.accelerator.accumulate(self.model):
            figures = self.model(batch)
            self.figure_names = self.figure_names or list(figures)
            check_figures(list(figures), self.figure_names, self.objective.method)
            self.accelerator.backward(figures["loss"] if scale == 1 else figures["loss"] * scale)
        if self.accelerator.sync_gradients:
            figures["gradient_norm"] = self.apply()
        return {name: figure.detach().float() for name, figure in figures.items()}

    def apply(self) -> Tensor:
        if unused := next((name for name, weight in self.parameters.items() if weight.grad is None), None):
            raise SpecdecError(
                f"The loss does not depend on {unused}: use it there, or call its requires_grad_(False)."
            )
        norm = self.accelerator.clip_grad_norm_(self.parameters.values(), self.settings.clip)
        for optimizer in self.prepared:
            optimizer.step()
        self.objective.zero_grad()
        return norm

    def whole_weights(self) -> AbstractContextManager:
        """Within it, the objective's parameters can be read. All ranks must enter it."""
        return nullcontext()

    def state(self, wanted: bool) -> dict[str, Tensor]:
        """The weights and moments on the host, if this rank `wanted` them. All ranks must call it."""
        tensors = {}
        for name, parameter in self.parameters.items() if wanted else ():
            tensors[f"weight/{name}"] = parameter.detach().cpu()
            for optimizer in self.optimizers:
                moments = optimizer.state.get(parameter, {})
                tensors |= {f"{kind}/{name}": moment.cpu() for kind, moment in moments.items() if kind != "step"}
        return tensors

    def restore_moments(self, tensors: Mapping[str, Tensor], step: int, batch: TrainingBatch) -> None:
        """`batch` is any, for an optimizer that has no moments to set until it has stepped."""
        adamw, muon = self.optimizers[0], self.optimizers[-1]
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            if kind == "momentum":
                muon.state[self.parameters[name]][kind] = tensor.to(self.device, copy=True)
            elif kind != "weight":
                steps = torch.tensor(float(step), device=self.device)
                adamw.state[self.parameters[name]] |= {kind: tensor.to(self.device, copy=True), "step": steps}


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
