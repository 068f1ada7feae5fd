"""Attention's weights, and apart from them the way that it reaches its keys."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from specdec.cache.pages import KVCache
from specdec.layers.linear import Linear
from specdec.layers.norm import RMSNorm
from specdec.layers.shape import LayerShape
from specdec.ops.batch import Batch
from specdec.ops.formats import InputFormat
from specdec.ops.table import Ops

# (layer, q, k, v), each [N, heads, D] before norm and rotation, to [N, heads * D]; a gated layer adds `gate`
Attend = Callable[..., Tensor]


class Attention(nn.Module):
    def __init__(self, shape: LayerShape, index: int, causal: bool, window: int | None, ops: Ops) -> None:
        super().__init__()
        self.shape, self.index, self.causal, self.window = shape, index, causal, window
        self.head_counts = [size // shape.head_dim for size in shape.qkv_sizes]
        self.qkv_proj = Linear(shape.hidden, sum(shape.qkv_sizes), shape.qkv_bias)
        self.o_proj = Linear(shape.heads * shape.head_dim, shape.hidden, shape.out_bias)
        self.q_norm = RMSNorm(shape.head_dim, shape.eps, ops) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape.head_dim, shape.eps, ops) if shape.qk_norm else None

    @property
    def input_format(self) -> InputFormat | None:
        return self.qkv_proj.input_format

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        heads = self.qkv_proj(x).unflatten(-1, (-1, self.shape.head_dim))
        q, k, v = heads.split_with_sizes(self.head_counts, dim=1)
        if self.shape.gated:
            return self.o_proj(attend(self, q[:, ::2], k, v, gate=q[:, 1::2]))
        return self.o_proj(attend(self, q, k, v))

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For tokens that are looked at but do not look: a drafter's context."""
        projected = self.qkv_proj.channels_from(self.shape.qkv_sizes[0], x)
        k, v = projected.unflatten(-1, (2, -1, self.shape.head_dim)).unbind(1)
        return k, v

    def head_norms(self) -> tuple[Tensor | None, Tensor | None]:
        if self.q_norm is None or self.k_norm is None:
            return None, None
        return self.q_norm.weight, self.k_norm.weight


@dataclass
class PagedAttention:
    """The `Attend` of decoding: new keys go into the cache, and queries read it."""

    ops: Ops
    cache: KVCache
    batch: Batch
    rotation: Tensor

    def __call__(self, layer: Attention, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
        keys, values = self.cache.keys[layer.index], self.cache.values[layer.index]
        q = self.write(layer, q, k, v)
        return self.ops.attention(
            q, keys, values, self.batch, layer.causal, layer.window, gate, layer.o_proj.input_format
        )

    def write(self, layer: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self.cache.keys[layer.index], self.cache.values[layer.index]
        q_norm, k_norm = layer.head_norms()
        eps, cells = layer.shape.eps, self.batch.cells
        return self.ops.rope_write(q, k, v, self.rotation, q_norm, k_norm, eps, keys, values, cells)
