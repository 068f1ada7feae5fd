"""Our paged cache behind transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from specdec.cache.pages import CacheLayout, KVCache
from specdec.errors import require
from specdec.ops.batch import Batch
from specdec.ops.rope_write.reference import store
from specdec.ops.table import Ops

IMPLEMENTATION = "specdec"


@dataclass(frozen=True)
class CausalMask:
    """Stands in for a mask, so that each layer shows us its window. Not every family passes it in another way."""

    window: int | None

    def __getitem__(self, index: object) -> "CausalMask":
        """Gemma 4 cuts its masks to the queries that it keeps, which for us are all."""
        require(isinstance(index, tuple) and set(map(type, index)) == {slice}, "its attention has a mask of its own")
        return self


class GenericCache(KVCache):
    """One entry for each call of attention in a pass, made when it first comes, since layers may differ in shape."""

    def __init__(self, layout: CacheLayout, shapes: list[tuple[int, int]]) -> None:
        self.layout, self.keys, self.values = layout, (), ()
        for shape in shapes:
            self.add(*shape)

    def add(self, kv_heads: int, head_dim: int) -> None:
        added = KVCache(self.layout, 1, kv_heads, head_dim)
        self.keys, self.values = self.keys + added.keys, self.values + added.values


@dataclass
class PagedPass:
    """One forward pass. The model sees a single sequence of N tokens, which only attention takes apart."""

    ops: Ops
    cache: GenericCache
    batch: Batch
    calls: int = 0

    def store(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.calls == len(self.cache.keys):
            self.cache.add(*k.shape[1:])
        keys, values = self.cache.keys[self.calls], self.cache.values[self.calls]
        self.calls += 1
        store(keys, self.batch.cells, k)
        store(values, self.batch.cells, v)
        return keys, values


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    paged_pass: PagedPass | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, heads, N, D], already rotated. Returns [1, N, heads, D of the values]."""
    assert paged_pass is not None, "its layers do not hand their arguments on to attention"
    assert isinstance(attention_mask, CausalMask), "its attention has a mask of its own"
    unknown = [name for name, given in others.items() if isinstance(given, Tensor) and name != "position_ids"]
    require(not unknown, f"its attention takes {', '.join(unknown)}")

    dim = max(key.shape[-1], value.shape[-1])  # latent attention has narrower values; zeros change no product
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    q, k, v = (x if x.shape[-1] == dim else F.pad(x, (0, dim - x.shape[-1])) for x in (q, k, v))
    keys, values = paged_pass.store(k, v)
    scoring = {"scale": key.shape[-1] ** -0.5 if scaling is None else scaling, "cap": softcap, "sinks": s_aux}
    q, batch, window = q.to(paged_pass.cache.layout.dtype), paged_pass.batch, attention_mask.window
    out = paged_pass.ops.attention(q.contiguous(), keys, values, batch, causal=True, window=window, **scoring)
    return out.view(1, *q.shape)[..., : value.shape[-1]].to(query.dtype).contiguous(), None


def describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> CausalMask:
    require(not use_vmap, "its attention has a mask of its own")  # transformers sets this for a family's own rule
    return CausalMask(local_size)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
