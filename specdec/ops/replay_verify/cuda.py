"""Builds and launches kernel.cu."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.ops import nvrtc
from specdec.ops.batch import Batch
from specdec.ops.delta import FLUSH_AFTER, NORM_EPS, Convolution, DeltaInputs, DeltaShape, Ring
from specdec.ops.launch import dense_rows
from specdec.ops.replay_verify import kernel

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
PRIMITIVES = nvrtc.HEADERS / "ptx.cuh", FOLDER / "ptx.cuh"
FILES = nvrtc.HEADERS / "lanes.cuh", *(FOLDER / name for name in ("tiles.cuh", "state.cuh", "lines.cuh", "kernel.cu"))
MOST_SHARED_BYTES = 99 * 1024  # that every GPU from sm_80 on gives a block
SLAB_BYTES = 16 * 32 * 4
EARLY_STAGES = 2  # the slabs that are requested before the ring
FEW_BLOCKS = 64  # with fewer blocks than the GPU has processors, only a block's own latency counts


@dataclass(frozen=True)
class Variant:
    """All that is fixed when the kernel is compiled."""

    shape: DeltaShape
    ring_size: int
    tiles: int  # of 16 tokens, in the window
    tree: bool
    few_blocks: bool  # a choice that changes the speed and not the result
    convolves: bool = True

    @property
    def warps(self) -> int:
        """Of a block, each with 32 columns of V."""
        return 4 if self.shape.value_dim % 128 == 0 else 2

    @property
    def stages(self) -> int:
        """Slabs of 16 rows of K that a warp has in shared memory. With 5, three blocks fit a Hopper SM."""
        fitting = (MOST_SHARED_BYTES - self.bytes_beside_slabs) // (self.warps * SLAB_BYTES)
        return min(8 if self.few_blocks else 5, self.shape.key_dim // 16, fitting)

    @property
    def bytes_beside_slabs(self) -> int:
        tokens, entries = 16 * self.tiles, -(-(self.ring_size + FLUSH_AFTER) // 32) * 16
        line, taps = 2 * self.shape.key_dim + 32 * self.warps, self.shape.taps
        halves = (taps - 1 + tokens) * (line + 8) + entries * (self.shape.key_dim + 8) + line * taps
        words = 2 * tokens * (tokens + 4) + entries + 6 * tokens + 2
        return -(-(2 * halves + 4 * words) // 128) * 128

    @property
    def shared_bytes(self) -> int:
        """The kernel asserts that this is what it needs."""
        return self.warps * self.stages * SLAB_BYTES + self.bytes_beside_slabs

    def grid(self, rows: int) -> tuple[int, int, int]:
        return self.shape.value_dim // (32 * self.warps), self.shape.value_heads, rows

    def source(self, primitives: Sequence[Path] = PRIMITIVES) -> str:
        shape = self.shape
        sizes = {
            "KEY_HEADS": shape.key_heads,
            "HEADS": shape.value_heads,
            "K": shape.key_dim,
            "V": shape.value_dim,
            "RING": self.ring_size,
            "FLUSH_AFTER": FLUSH_AFTER,
            "TILES": self.tiles,
            "TREE": self.tree,
            "CONVOLVES": self.convolves,
            "TAPS": shape.taps,
            "WARPS": self.warps,
            "STAGES": self.stages,
            "EARLY_STAGES": min(EARLY_STAGES, self.stages),
            "BLOCKS_PER_SM": (12 if self.ring_size <= FLUSH_AFTER + 32 else 8) // self.warps,
            "SHARED_BYTES": self.shared_bytes,
        }
        return nvrtc.assemble({}, [*primitives, *FILES], **sizes, NORM_EPS=NORM_EPS, Q_SCALE=shape.key_dim**-0.5)


def why_unsupported(shape: DeltaShape, dtype: torch.dtype) -> str | None:
    if dtype != torch.bfloat16:
        return f"it needs bfloat16, not {str(dtype).removeprefix('torch.')}"
    if shape.key_dim % 16 or shape.key_dim > 128 or shape.value_dim % 64:
        needs = "key heads of 16, 32, ... 128 and value heads of a multiple of 64"
        return f"it needs {needs}, not {shape.key_dim} and {shape.value_dim}"
    return None


def prepare(
    inputs: DeltaInputs, ring: Ring, batch: Batch, convolution: Convolution | None
) -> tuple[Variant, list[Tensor | int | None], Tensor]:
    """The kernel's variant, its arguments, and the output among them."""
    shape = inputs.shape
    if reason := why_unsupported(shape, inputs.qkv.dtype):
        raise SpecdecError(f"The backend 'cuda' cannot verify this model, since {reason}: use 'auto' or 'triton'.")
    assert batch.width <= ring.window and inputs.a.dtype == inputs.b.dtype == ring.updates.dtype == torch.bfloat16
    qkv, a, b = map(dense_rows, (inputs.qkv, inputs.a, inputs.b))
    if qkv.data_ptr() % 16 or qkv.stride(0) % 8:  # it is copied 16 bytes at a time
        qkv = qkv.clone(memory_format=torch.contiguous_format)
    out = qkv.new_empty(len(qkv), shape.value_heads, shape.value_dim)
    gates = inputs.a_log.float().contiguous(), inputs.dt_bias.float().contiguous()
    taps = history = None
    if convolution is not None:
        taps, history = convolution.weight.contiguous(), convolution.history
        assert taps.dtype == qkv.dtype and taps.data_ptr() % 16 == 0
        assert (taps.shape[1], history.shape[1]) == (shape.taps, shape.taps - 1 + ring.window)
    rows = batch.slots, batch.starts, None if batch.ancestors is None else batch.ancestors.contiguous()
    few_blocks = len(batch.slots) * shape.value_heads <= FEW_BLOCKS
    tiles, tree = -(-batch.width // 16), batch.ancestors is not None
    variant = Variant(shape, ring.size, tiles, tree, few_blocks, convolves=convolution is not None)
    strides = qkv.stride(0), a.stride(0), b.stride(0)
    return variant, [qkv, a, b, *gates, *strides, taps, history, *ring, *rows, out, batch.width], out


@cache
def load(variant: Variant, device: torch.device) -> nvrtc.Kernel:
    cubin = nvrtc.build(variant.source(), nvrtc.architecture(device))
    # It is not launched early: that makes a whole layer slower, even when the state is fetched before the wait.
    return nvrtc.Kernel(cubin, "replay_verify", 32 * variant.warps, variant.shared_bytes, device)


def replay_verify(inputs: DeltaInputs, ring: Ring, batch: Batch, convolution: Convolution | None = None) -> Tensor:
    variant, arguments, out = prepare(inputs, ring, batch, convolution)
    load(variant, out.device)(variant.grid(len(batch.slots)), arguments)
    return out


def replay_verify_or_triton(
    inputs: DeltaInputs, ring: Ring, batch: Batch, convolution: Convolution | None = None
) -> Tensor:
    """The CUDA kernel where it serves, else the Triton one. The choice is logged once."""
    verify = replay_verify if serves(inputs.shape, inputs.qkv.dtype, inputs.qkv.device) else kernel.replay_verify
    return verify(inputs, ring, batch, convolution)


@cache
def serves(shape: DeltaShape, dtype: torch.dtype, device: torch.device) -> bool:
    if reason := why_unsupported(shape, dtype) or nvrtc.why_unavailable(device):
        log.warning("Verifying with the Triton kernel and not the faster CUDA one, since %s", reason)
    else:
        log.info("Verifying with the CUDA kernel for %s", nvrtc.architecture(device))
    return reason is None
