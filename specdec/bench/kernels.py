"""Times the Gated DeltaNet kernels on random inputs, beside the bytes that they must move."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import RecurrentCache, ReplayCache, SnapshotCache
from specdec.ops.batch import Batch
from specdec.ops.delta import DeltaInputs, DeltaShape
from specdec.ops.table import Ops

# Committed entries of a row that does not flush and of one that does: one step of 12 kept tokens, and two.
SHORT_HISTORY, LONG_HISTORY = 12, 24


@dataclass(frozen=True)
class KernelTime:
    microseconds: float  # per layer
    bytes_moved: int  # per layer, with each input read once and each output written once

    @property
    def terabytes_per_second(self) -> float:
        return self.bytes_moved / self.microseconds / 1e6


def time_layers(run_layer: Callable[[int], object], layers: int, repeats: int = 15) -> float:
    """Median microseconds per layer, for all the layers in one CUDA graph."""
    run_layer(0)  # compiles
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        outputs = [run_layer(layer) for layer in range(layers)]  # held, so that each layer writes a buffer of its own
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for _ in range(repeats):  # warms up, and puts the host ahead of the GPU
        graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events)) * 1000 / len(outputs)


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

    def replay_verify(self, ops: Ops, flushing: int) -> KernelTime:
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
        return KernelTime(self.time_verify(cache, self.batch(counts)), moved + self.token_bytes)

    def snapshot_verify(self, ops: Ops) -> KernelTime:
        cache = SnapshotCache(self.layout(), self.layers, self.shape, self.window, ops)
        for snapshots in cache.snapshots:
            snapshots.normal_()
        moved = self.rows * (1 + self.window) * self.state_bytes + self.token_bytes
        return KernelTime(self.time_verify(cache, self.batch([SHORT_HISTORY] * self.rows)), moved)

    def causal_conv(self, ops: Ops) -> KernelTime:
        shape, batch = self.shape, self.batch([SHORT_HISTORY] * self.rows)
        weights = self.random(self.layers, shape.channels, shape.taps)
        histories = self.random(self.layers, self.rows, shape.taps - 1 + self.window, shape.channels)
        moved = 2 * self.inputs[0].qkv.nbytes + histories[0].nbytes + weights[0].nbytes
        time = time_layers(lambda n: ops.causal_conv(self.inputs[n].qkv, weights[n], histories[n], batch), self.layers)
        return KernelTime(time, moved)

    def gated_norm(self, ops: Ops) -> KernelTime:
        x, gates = self.random(2, self.layers, self.rows * self.window, self.shape.value_heads, self.shape.value_dim)
        norm = partial(ops.gated_norm, weight=self.random(self.shape.value_dim), eps=1e-6)
        return KernelTime(time_layers(lambda n: norm(x[n], gates[n].flatten(1)), self.layers), 3 * self.output_bytes)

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
