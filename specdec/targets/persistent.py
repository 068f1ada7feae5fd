"""A small decoder's step for one request as one kernel, and which decoders and steps can run so."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import cast

import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout, KVCache
from specdec.layers.linear import Linear
from specdec.layers.mlp import MLP
from specdec.layers.shape import LayerShape
from specdec.ops.batch import Batch
from specdec.ops.persistent.cuda import PersistentLayers, fitting_variant
from specdec.ops.persistent.layout import DIM, HEADS, HIDDEN, INTERMEDIATE, KV_HEADS, MOST_TOKENS, LayerWeights, Variant
from specdec.targets.decoder import Decoder, DecoderLayer
from specdec.targets.exact import multiplies_in_cuda

log = logging.getLogger(__name__)
tell_once = cache(log.info)  # a command makes many engines

SHAPE = LayerShape(HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, DIM, eps=0, qk_norm=False)  # with any eps


class PersistentDecoder:
    def __init__(self, decoder: Decoder, variant: Variant, feature_layers: Sequence[int]) -> None:
        self.rotary, self.ops = decoder.config.rotary, decoder.ops
        weights = [weights_of(cast(DecoderLayer, layer)) for layer in decoder.layers]
        self.layers = PersistentLayers(variant, weights, decoder.norm.weight, feature_layers)

    def serves(self, batch: Batch) -> bool:
        return not batch.is_prefill and len(batch.slots) == 1 and batch.width <= MOST_TOKENS

    def __call__(self, x: Tensor, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor]:
        """As `Decoder.forward`."""
        return self.layers(x, self.rotary(batch.positions, self.ops), batch, cache.entries)


def persistent_decoder(
    decoder: Decoder, layout: CacheLayout, feature_layers: Sequence[int]
) -> PersistentDecoder | None:
    """None where the kernel does not serve."""
    if not can_persist(decoder, layout) or not multiplies_in_cuda(decoder.ops, layout.device):
        return None
    config = decoder.config
    if (variant := fitting_variant(config.layers, config.shape.eps, layout.device)) is None:
        tell_once("Launching each layer's kernels, since this GPU has too few processors for the persistent one")
        return None
    tell_once("Using the persistent kernel for steps with one request")
    return PersistentDecoder(decoder, variant, feature_layers)


def can_persist(decoder: Decoder, layout: CacheLayout) -> bool:
    config = decoder.config
    return (
        not layout.exact  # the kernel sums in an order of its own
        and type(decoder) is Decoder
        and replace(config.shape, eps=0) == SHAPE
        and config.layers % 2 == 0
        and not any(config.windows)
        and len(config.rotary.frequencies) == DIM // 2
        and layout.dtype == layout.cache_dtype == torch.bfloat16
        and all(type(layer) is Linear for name, layer in decoder.layers.named_modules() if name.endswith("_proj"))
    )


def weights_of(layer: DecoderLayer) -> LayerWeights:
    attention, mlp = layer.self_attn, cast(MLP, layer.mlp)
    return LayerWeights(
        attention_norm=layer.input_layernorm.weight,
        qkv=attention.qkv_proj.weight,
        out=attention.o_proj.weight,
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=mlp.gate_up_proj.weight,
        down=mlp.down_proj.weight,
    )
