"""What a hybrid target's recurrent layers cost in BF16, with ReplaySSM and with a state per draft token."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specdec.bench.profile import time_layers
from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import RECURRENT_CACHES, RecurrentCache, ReplayCache, SnapshotCache
from specdec.errors import SpecdecError, require, require_choice, require_positive
from specdec.ops.batch import Batch
from specdec.ops.delta import MAX_WINDOW, DeltaInputs, DeltaShape
from specdec.ops.table import Ops, choose_ops, load_ops

Row = dict[str, Any]

# Committed entries of a row that does not flush and of one that does: one step of 12 kept tokens, and two.
SHORT_HISTORY, LONG_HISTORY = 12, 24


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


def kernel_time(microseconds: float, bytes_moved: int) -> Row:
    """Both per layer, with each input read once and each output written once."""
    return {"microseconds": microseconds, "bytes": bytes_moved, "TB/s": bytes_moved / microseconds / 1e6}


@dataclass
class DeltaBench:
    """Every layer has its own BF16 inputs and cache, so that the L2 cache holds as little as it would in a model."""

    shape: DeltaShape
    rows: int
    device: torch.device
    window: int = 16
    layers: int = 24

    def __post_init__(self) -> None:
        shape, tokens, heads = self.shape, self.rows * self.window, self.shape.value_heads
        self.inputs = [
            DeltaInputs(shape, self.random(tokens, shape.channels), *self.random(2, tokens, heads), *gates)
            for gates in self.random(self.layers, 2, heads).float() - 2
        ]
        self.output_bytes = 2 * tokens * heads * shape.value_dim
        self.token_bytes = sum(x.nbytes for x in self.inputs[0][1:4]) + self.output_bytes
        self.state_bytes = 4 * heads * shape.key_dim * shape.value_dim

    def replay_verify(self, ops: Ops, flushing: int) -> Row:
        """The first `flushing` rows flush, and with no commit they do so at every repeat."""
        cache = ReplayCache(self.layout(), self.layers, self.shape, self.window, ops)
        for ring in cache.rings:
            ring.checkpoint.normal_()
            ring.keys.normal_()
            ring.updates.normal_(std=0.01)
            ring.totals.copy_(-0.01 * torch.arange(1, ring.size + 1))
        counts = [min(LONG_HISTORY, ring.size - self.window)] * flushing + [SHORT_HISTORY] * (self.rows - flushing)
        entry_bytes = sum(x[0, :, 0].nbytes for x in (ring.keys, ring.updates, ring.totals))
        moved = (self.rows + flushing) * self.state_bytes + (sum(counts) + self.rows * self.window) * entry_bytes
        return kernel_time(self.time_verify(cache, self.batch(counts)), moved + self.token_bytes)

    def snapshot_verify(self, ops: Ops) -> Row:
        cache = SnapshotCache(self.layout(), self.layers, self.shape, self.window, ops)
        for snapshots in cache.snapshots:
            snapshots.normal_()
        moved = self.rows * (1 + self.window) * self.state_bytes + self.token_bytes
        return kernel_time(self.time_verify(cache, self.batch([SHORT_HISTORY] * self.rows)), moved)

    def causal_conv(self, ops: Ops) -> Row:
        shape, batch = self.shape, self.batch([SHORT_HISTORY] * self.rows)
        weights = self.random(self.layers, shape.channels, shape.taps)
        histories = self.random(self.layers, self.rows, shape.taps - 1 + self.window, shape.channels)
        moved = 2 * self.inputs[0].qkv.nbytes + histories[0].nbytes + weights[0].nbytes
        time = time_layers(lambda n: ops.causal_conv(self.inputs[n].qkv, weights[n], histories[n], batch), self.layers)
        return kernel_time(time, moved)

    def gated_norm(self, ops: Ops) -> Row:
        x, gates = self.random(2, self.layers, self.rows * self.window, self.shape.value_heads, self.shape.value_dim)
        norm = partial(ops.gated_norm, weight=self.random(self.shape.value_dim), eps=1e-6)
        return kernel_time(time_layers(lambda n: norm(x[n], gates[n].flatten(1)), self.layers), 3 * self.output_bytes)

    def time_verify(self, cache: RecurrentCache, batch: Batch) -> float:
        return time_layers(lambda layer: cache.verify(layer, self.inputs[layer], batch), self.layers)

    def random(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=torch.bfloat16, device=self.device)

    def layout(self) -> CacheLayout:
        return CacheLayout(self.rows, 0, 0, 0, self.device, torch.bfloat16)

    def batch(self, starts: list[int]) -> Batch:
        """Without pages, which these kernels have no use for."""
        edges, none = torch.arange(self.rows + 1, device=self.device), torch.empty(0)
        lengths = torch.tensor(starts, device=self.device)
        return Batch(edges[:-1], lengths, edges * self.window, self.window, none, none, none, none, 0)


def time_kernels(settings: RecurrentSettings, device: torch.device) -> list[Row]:
    tables = {name: choose_ops(name, device, torch.bfloat16) for name in {*settings.backends, "triton"}}
    rows = []
    for batch in settings.batch_sizes:
        try:
            bench = DeltaBench(settings.shape, batch, device, settings.window, settings.layers)
            for backend in settings.backends:
                time = bench.replay_verify(tables[backend], math.ceil(settings.flushing * batch))
                rows.append({"kernel": "replay_verify", "backend": backend, "batch": batch} | time)
            for kernel in ("snapshot_verify", "causal_conv", "gated_norm"):
                time = getattr(bench, kernel)(tables["triton"])
                rows.append({"kernel": kernel, "backend": "triton", "batch": batch} | time)
        except torch.OutOfMemoryError as error:
            raise SpecdecError(f"Batch {batch} does not fit this GPU: lower recurrent.batch_sizes.") from error
    return rows


def measure_memory(settings: RecurrentSettings) -> list[Row]:
    """The size of the tensors that the engine's caches allocate for a slot, and that in float32 states."""
    layout, shape = CacheLayout(1, 0, 0, 0, torch.device("meta"), torch.bfloat16), settings.shape
    one_state = settings.layers * shape.value_heads * shape.key_dim * shape.value_dim * torch.float32.itemsize
    rows = []
    for name, kind in RECURRENT_CACHES.items():
        size = kind(layout, settings.layers, shape, settings.window, load_ops("reference")).bytes_per_slot
        rows.append({"cache": name, "window": settings.window, "bytes": size, "states": size / one_state})
    return rows
