"""What the Gated DeltaNet layers remember of each request, and two ways to leave rejected drafts out of it."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout, KVCache
from specdec.errors import require
from specdec.ops.batch import Batch
from specdec.ops.delta import MAX_WINDOW, Convolution, DeltaInputs, DeltaShape, Ring, ring_size
from specdec.ops.table import Ops


class RecurrentCache(ABC):
    """The states and convolution histories of `layers` layers, numbered from 0, for windows of up to `window`.

    A pass calls `mix` in every layer, and a decode step `commit` once after the last. On a GPU, neither reads the
    device.

    As in the KV cache, everything is stored by a token's index in its sequence, so the tokens kept of a window
    are simply those below the slot's next `batch.starts`. A step keeps from 1 to all of them. One that keeps none
    ends its request: later steps on that slot are harmless, but their output means nothing. The same holds for
    padding rows, which may share a slot.

    A slot needs no reset. A prefill row that starts at 0 ignores all that the slot held, NaN included.
    Of a batch, only `slots`, `starts`, `offsets`, `width` and `ancestors` are used.
    """

    def __init__(self, layout: CacheLayout, layers: int, shape: DeltaShape, window: int, ops: Ops) -> None:
        require(
            1 <= window <= MAX_WINDOW,
            f"A hybrid target verifies 1 to {MAX_WINDOW} tokens at once, not {window}: use a smaller block size.",
        )
        self.ops, self.slots, self.window, self.device = ops, layout.slots, window, layout.device
        self.state_dtype = torch.promote_types(layout.dtype, torch.float32)
        self.tensors: list[Tensor] = []
        self.histories = self.allocate(layers, (shape.taps - 1 + window, shape.channels), layout.dtype)

    def allocate(self, layers: int, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """[layers, slots, *sizes]"""
        tensor = torch.zeros(layers, self.slots, *sizes, dtype=dtype, device=self.device)
        self.tensors.append(tensor)
        return tensor

    @property
    def bytes_per_slot(self) -> int:
        """A cache on the `meta` device tells this without taking memory."""
        return sum(tensor.nbytes for tensor in self.tensors) // self.slots

    def mix(self, layer: int, inputs: DeltaInputs, weight: Tensor, batch: Batch) -> Tensor:
        """`convolve`, then `prefill` or `verify`."""
        inputs = inputs._replace(qkv=self.convolve(layer, inputs.qkv, weight, batch))
        return (self.prefill if batch.is_prefill else self.verify)(layer, inputs, batch)

    def convolve(self, layer: int, x: Tensor, weight: Tensor, batch: Batch) -> Tensor:
        """SiLU of the causal convolution of x [N, channels], possibly a strided view, with weight [channels, taps]."""
        return self.ops.causal_conv(x, weight, self.histories[layer], batch)

    def prefill(self, layer: int, inputs: DeltaInputs, batch: Batch) -> Tensor:
        """The output [N, value heads, V] for ragged rows in distinct slots, whose tokens are all kept.

        A row starts at 0, or where the slot's last pass, itself a prefill, ended. Padding rows may be empty.
        """
        states = self.load(layer, batch.slots, batch.starts).masked_fill_(batch.starts.view(-1, 1, 1, 1) == 0, 0)
        out, states = self.ops.delta_prefill(inputs, states, batch)
        self.store(layer, batch.slots, batch.starts + batch.offsets.diff(), states)
        return out

    @abstractmethod
    def verify(self, layer: int, inputs: DeltaInputs, batch: Batch) -> Tensor:
        """The output [N, value heads, V] for rows of `batch.width` tokens, which may differ from step to step."""

    @abstractmethod
    def commit(self, batch: Batch) -> None:
        """End a decode step, before or after its acceptance. Give the batch that `verify` had."""

    @abstractmethod
    def load(self, layer: int, slots: Tensor, lengths: Tensor) -> Tensor:
        """A copy of the states that `store` was given."""

    @abstractmethod
    def store(self, layer: int, slots: Tensor, lengths: Tensor, states: Tensor) -> None:
        """Make `states` those of `slots` after `lengths` tokens."""


class ReplayCache(RecurrentCache):
    """ReplaySSM: one checkpoint per request, and a ring of the tokens since."""

    rounds_updates = True  # to the model's type

    def __init__(self, layout: CacheLayout, layers: int, shape: DeltaShape, window: int, ops: Ops) -> None:
        super().__init__(layout, layers, shape, window, ops)
        size, heads = ring_size(window), shape.value_heads
        # An update is divided by its key's norm, which float16 lacks the range for.
        update_dtype = layout.dtype if self.rounds_updates and layout.dtype != torch.float16 else self.state_dtype
        (self.folded,) = self.allocate(1, (), torch.int64)
        self.parts = (
            self.allocate(layers, (heads, shape.key_dim, shape.value_dim), self.state_dtype),
            self.allocate(layers, (shape.key_heads, size, shape.key_dim), layout.dtype),
            self.allocate(layers, (heads, size, shape.value_dim), update_dtype),
            self.allocate(layers, (heads, size), self.state_dtype),
        )
        self.rings = [Ring(state, keys, u, totals, self.folded) for state, keys, u, totals in zip(*self.parts)]

    def mix(self, layer: int, inputs: DeltaInputs, weight: Tensor, batch: Batch) -> Tensor:
        """A step leaves the convolution to `replay_verify`, whose CUDA kernel does both."""
        if batch.is_prefill:
            return super().mix(layer, inputs, weight, batch)
        return self.verify(layer, inputs, batch, Convolution(weight, self.histories[layer]))

    def verify(self, layer: int, inputs: DeltaInputs, batch: Batch, convolution: Convolution | None = None) -> Tensor:
        assert batch.width <= self.window
        return self.ops.replay_verify(inputs, self.rings[layer], batch, convolution)

    def compact(self, batch: Batch, nodes: Tensor) -> None:
        """After a tree's pass, leave all layers as if the path of nodes [R, P] had been verified as a chain."""
        self.ops.compact_rings(*self.parts[1:], self.histories, batch, nodes)

    def commit(self, batch: Batch) -> None:
        self.ops.replay_commit(self.folded, batch)

    def load(self, layer: int, slots: Tensor, lengths: Tensor) -> Tensor:
        return self.rings[layer].checkpoint[slots]

    def store(self, layer: int, slots: Tensor, lengths: Tensor, states: Tensor) -> None:
        self.rings[layer].checkpoint[slots] = states
        self.folded[slots] = lengths


class ScanCache(ReplayCache):
    """For the exact ops, whose `replay_verify` goes token by token, reads prompts too, and folds at every step."""

    rounds_updates = False

    def prefill(self, layer: int, inputs: DeltaInputs, batch: Batch) -> Tensor:
        self.folded[batch.slots] = batch.starts + batch.offsets.diff()
        return self.ops.replay_verify(inputs, self.rings[layer], batch)

    def commit(self, batch: Batch) -> None:
        self.folded[batch.slots] = batch.starts


class SnapshotCache(RecurrentCache):
    """The usual method, to compare with: a whole state for every token of the window."""

    def __init__(self, layout: CacheLayout, layers: int, shape: DeltaShape, window: int, ops: Ops) -> None:
        super().__init__(layout, layers, shape, window, ops)
        sizes = window, shape.value_heads, shape.key_dim, shape.value_dim
        self.snapshots = self.allocate(layers, sizes, self.state_dtype).unbind()

    def verify(self, layer: int, inputs: DeltaInputs, batch: Batch) -> Tensor:
        assert batch.width <= self.window and batch.ancestors is None
        return self.ops.snapshot_verify(inputs, self.snapshots[layer], batch)

    def commit(self, batch: Batch) -> None:
        """The next step's `starts` pick the snapshot."""

    def load(self, layer: int, slots: Tensor, lengths: Tensor) -> Tensor:
        return self.snapshots[layer][slots, lengths % self.window]

    def store(self, layer: int, slots: Tensor, lengths: Tensor, states: Tensor) -> None:
        self.snapshots[layer][slots, lengths % self.window] = states


RECURRENT_CACHES: dict[str, type[RecurrentCache]] = {"replay": ReplayCache, "snapshots": SnapshotCache}


class SavedStates:
    """Copies of what a recurrent cache holds of requests between two chunks of their prompts, for the prefix cache."""

    def __init__(self, cache: RecurrentCache, shape: DeltaShape, entries: int) -> None:
        self.cache, (layers, _, *history) = cache, cache.histories.shape
        sizes = shape.value_heads, shape.key_dim, shape.value_dim
        self.states = torch.empty(layers, entries, *sizes, dtype=cache.state_dtype, device=cache.device)
        self.histories = cache.histories.new_empty(layers, entries, *history)

    def save(self, entries: Tensor, slots: Tensor, lengths: Tensor) -> None:
        self.histories[:, entries] = self.cache.histories[:, slots]
        for layer, states in enumerate(self.states):
            states[entries] = self.cache.load(layer, slots, lengths)

    def restore(self, entries: Tensor, slots: Tensor, lengths: Tensor) -> None:
        self.cache.histories[:, slots] = self.histories[:, entries]
        for layer, states in enumerate(self.states):
            self.cache.store(layer, slots, lengths, states[entries])


class HybridCache(KVCache):
    """Keys and values for a target's attention layers, and beside them the states of its recurrent ones."""

    def __init__(
        self, layout: CacheLayout, layers: int, kv_heads: int, head_dim: int, recurrent: RecurrentCache
    ) -> None:
        super().__init__(layout, layers, kv_heads, head_dim)
        self.recurrent = recurrent

    def compact(self, ops: Ops, batch: Batch, nodes: Tensor) -> None:
        assert isinstance(self.recurrent, ReplayCache)
        super().compact(ops, batch, nodes)
        self.recurrent.compact(batch, nodes)

    def commit(self, batch: Batch) -> None:
        self.recurrent.commit(batch)
