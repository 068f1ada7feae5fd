"""What a hybrid target's recurrent layers cost in BF16, with ReplaySSM and with a state per draft token."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from specdec.bench.kernels import DeltaBench, KernelTime
from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import RECURRENT_CACHES
from specdec.errors import SpecdecError, require, require_choice, require_positive
from specdec.ops.delta import DeltaShape
from specdec.ops.ring import MAX_WINDOW
from specdec.ops.table import choose_ops, load_ops


@dataclass
class RecurrentSettings:
    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    window: int
    batch_sizes: list[int]
    flushing: float
    backends: list[str]

    def __post_init__(self) -> None:
        require_positive("recurrent", self, "layers", "key_heads", "value_heads", "key_dim", "value_dim")
        require(self.value_heads % self.key_heads == 0, "recurrent.value_heads must be a multiple of key_heads.")
        require(1 <= self.window <= MAX_WINDOW, f"recurrent.window is {self.window}: give 1 to {MAX_WINDOW}.")
        require(min(self.batch_sizes, default=0) > 0, "recurrent.batch_sizes must list sizes of 1 or more.")
        require(0 <= self.flushing <= 1, f"recurrent.flushing is {self.flushing}: give a share from 0 to 1.")
        for backend in self.backends:
            require_choice("A backend in recurrent.backends", backend, ("cuda", "triton"))

    @property
    def shape(self) -> DeltaShape:
        return DeltaShape(self.key_heads, self.value_heads, self.key_dim, self.value_dim)


def time_kernels(settings: RecurrentSettings, device: torch.device) -> list[dict[str, Any]]:
    tables = {name: choose_ops(name, device, torch.bfloat16) for name in {*settings.backends, "triton"}}
    rows = []
    for batch in settings.batch_sizes:
        try:
            bench = DeltaBench(settings.shape, batch, device, settings.window, settings.layers)
            for backend in settings.backends:
                time = bench.replay_verify(tables[backend], math.ceil(settings.flushing * batch))
                rows.append(kernel_row("replay_verify", backend, batch, time))
            for kernel in ("snapshot_verify", "causal_conv", "gated_norm"):
                rows.append(kernel_row(kernel, "triton", batch, getattr(bench, kernel)(tables["triton"])))
        except torch.OutOfMemoryError as error:
            raise SpecdecError(f"Batch {batch} does not fit this GPU: lower recurrent.batch_sizes.") from error
    return rows


def kernel_row(kernel: str, backend: str, batch: int, time: KernelTime) -> dict[str, Any]:
    measured = {"microseconds": time.microseconds, "bytes": time.bytes_moved, "TB/s": time.terabytes_per_second}
    return {"kernel": kernel, "backend": backend, "batch": batch} | measured


def measure_memory(settings: RecurrentSettings) -> list[dict[str, Any]]:
    """The size of the tensors that the engine's caches allocate for a slot, and that in float32 states."""
    layout, shape = CacheLayout(1, 0, 0, 0, torch.device("meta"), torch.bfloat16), settings.shape
    one_state = settings.layers * shape.value_heads * shape.key_dim * shape.value_dim * torch.float32.itemsize
    rows = []
    for name, kind in RECURRENT_CACHES.items():
        size = kind(layout, settings.layers, shape, settings.window, load_ops("reference")).bytes_per_slot
        rows.append({"cache": name, "window": settings.window, "bytes": size, "states": size / one_state})
    return rows
