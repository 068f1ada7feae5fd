"""Launches kernel.cu, which runs all of a small decoder's layers for one request. The decoder is its reference."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from specdec.ops import nvrtc
from specdec.ops.batch import Batch
from specdec.ops.persistent import layout
from specdec.ops.persistent.layout import HEADS, HIDDEN, MOST_TOKENS, RANKS, TILE, WARPS, LayerWeights, Variant


class PersistentLayers:
    """It has a copy of the weights, and mailboxes that serve one launch at a time."""

    def __init__(
        self, variant: Variant, layers: Sequence[LayerWeights], final_norm: Tensor, feature_layers: Sequence[int]
    ) -> None:
        self.variant, self.final_norm, self.feature_count = variant, final_norm, len(feature_layers)
        self.attention_weights = torch.stack([layout.pack_attention(layer) for layer in layers])
        self.mlp_weights = torch.stack([layout.pack_mlp(layer, variant) for layer in layers])
        places = {layer: place for place, layer in enumerate(feature_layers)}
        with final_norm.device:
            self.feature_places = torch.tensor([places.get(layer, -1) for layer in range(len(layers))])
            self.mail = torch.zeros(MOST_TOKENS // TILE, 2, 2 + HEADS, RANKS, 32 * WARPS, dtype=torch.int64)

    def __call__(self, x: Tensor, rotation: Tensor, batch: Batch, entries: Tensor) -> tuple[Tensor, Tensor]:
        """As `Decoder.forward`, for a batch of one row. entries: [2 * layers, cells, kv heads, D], the keys first."""
        assert len(batch.slots) == 1 and len(x) <= MOST_TOKENS
        hidden, features = x.new_empty(len(x), HIDDEN), x.new_empty(len(x), self.feature_count * HIDDEN)
        own = self.attention_weights, self.mlp_weights, self.final_norm, self.feature_places, self.mail
        given = x, rotation, batch.slots, batch.starts, batch.cells, batch.ancestors, batch.page_table
        dense = [None if tensor is None else tensor.contiguous() for tensor in given]
        sizes = len(x), batch.page_table.shape[1], batch.page_size.bit_length() - 1, entries.shape[1]
        arguments = [*own, *dense, entries, hidden, features, *sizes, self.feature_count]
        load(self.variant, x.device)((RANKS * self.variant.clusters, 1, 1), arguments)
        return hidden, features


def fitting_variant(layers: int, eps: float, device: torch.device) -> Variant | None:
    """The clusters wait for each other, so all must be on the GPU at once."""
    variants = (Variant(layers, eps, groups) for groups in layout.GROUP_COUNTS)
    return next((own for own in variants if load(own, device).most_clusters(RANKS) >= own.clusters), None)


@cache
def load(variant: Variant, device: torch.device) -> nvrtc.Kernel:
    cubin = nvrtc.build(variant.source(), "sm_90a")
    return nvrtc.Kernel(cubin, "decoder", 32 * WARPS, layout.SHARED_BYTES, device, early=True)
