"""The sizes that the persistent kernel is written for, and its weights in the order in which its threads load them."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.nvrtc import HOPPER_HEADERS, assemble

FOLDER = Path(__file__).parent
FILES = "fragments.cuh", "state.cuh", "mail.cuh", "products.cuh", "mlp.cuh", "softmax.cuh", "attention.cuh", "kernel.cu"

HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, DIM = 576, 1536, 9, 3, 64
RANKS, WARPS = 8, 9  # blocks in a cluster, and warps in a block
TILE, MOST_TOKENS = 16, 32  # with more tiles, the ordinary launches are about as fast
SHARED_BYTES = 192 * 1024
GROUP_COUNTS = 6, 5  # the better first; which of them fit depends on how a card's processors are wired


@dataclass(frozen=True)
class Variant:
    """All that is fixed when the kernel is compiled."""

    layers: int  # an even number
    eps: float
    groups: int  # clusters that share the MLP

    @property
    def inner(self) -> int:
        """A block's share of the MLP's channels, in eights."""
        return -(-INTERMEDIATE // (8 * RANKS * self.groups))

    @property
    def clusters(self) -> int:
        return HEADS + self.groups

    def source(self) -> str:
        sizes = {"HEADS": HEADS, "KV_HEADS": KV_HEADS, "DIM": DIM, "HIDDEN": HIDDEN, "RANKS": RANKS, "WARPS": WARPS}
        sizes |= {"LAYERS": self.layers, "GROUPS": self.groups, "INNER": self.inner, "SHARED_BYTES": SHARED_BYTES}
        files = *HOPPER_HEADERS, FOLDER / "ptx.cuh", *(FOLDER / name for name in FILES)
        return assemble({}, files, **sizes, EPS=float(self.eps))


class LayerWeights(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


def pack_attention(layer: LayerWeights) -> Tensor:
    """A cluster has one head. Each rank finishes four channels of either half of it, which the rotation pairs."""
    q, k, v = layer.qkv.view(-1, 2, RANKS, 4, HIDDEN).split([HEADS, KV_HEADS, KV_HEADS])
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=0) for x in (k, v))
    qkv = torch.stack([q, k, v], dim=1).movedim(3, 1)  # [heads, ranks, 3, 2, 4, H]
    return by_thread(layer.attention_norm, qkv.flatten(2, 4), layer.out.view(HIDDEN, HEADS, DIM).movedim(1, 0))


def pack_mlp(layer: LayerWeights, variant: Variant) -> Tensor:
    """A cluster has an even share of the channels, which zeros fill up."""
    spare = variant.groups * RANKS * variant.inner * 8 - INTERMEDIATE
    gate_up = F.pad(layer.gate_up.view(2, INTERMEDIATE, HIDDEN), (0, 0, 0, spare))
    gate_up = gate_up.view(2, variant.groups, RANKS, -1, HIDDEN).movedim(0, 2)
    down = F.pad(layer.down, (0, spare)).view(HIDDEN, variant.groups, -1).movedim(1, 0)
    return by_thread(layer.mlp_norm, gate_up.flatten(2, 3), down)


def by_thread(norm: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The `Weights` of products.cuh for C clusters: [C, ranks, warps, loads, 32 lanes, 4 words, 2].

    norm: [H]; first: [C, the rank that finishes these channels, channels, H]; second: [C, H, channels].
    A word is two neighbours in an 8 by 8 block of a matrix, and a warp's lanes hold the 32 words of that block.
    """
    clusters = len(first)
    # Each becomes [C, ranks, warps, blocks, 8, 8]. A rank has an eighth of H, and a warp a block of that.
    second = second.reshape(clusters, RANKS, WARPS, 8, -1, 8).transpose(3, 4)
    norm = norm.view(RANKS, WARPS, 1, 1, 8).expand(clusters, -1, -1, -1, 8, -1)
    # Here a warp has all of its rank's eighth, for the channels that the rank of its own number finishes.
    first = first.reshape(clusters, RANKS, -1, 8, RANKS, WARPS, 8).permute(0, 4, 1, 2, 5, 3, 6).flatten(3, 4)
    first = torch.cat([first, torch.zeros_like(first[:, :, :1])], dim=2)  # the last warp has no rank to serve
    words = torch.cat([second, norm, first], dim=3).view(clusters, RANKS, WARPS, -1, 32, 2)
    words = F.pad(words, (0, 0, 0, 0, 0, -words.shape[3] % 4))
    return words.unflatten(3, (-1, 4)).transpose(4, 5).contiguous()
