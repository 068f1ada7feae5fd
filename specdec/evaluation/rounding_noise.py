"""Rounded activations widen a near-tie.

A last-bit difference between two passes can tip a value to its next 8- or 4-bit code, and that tips more of them in the
next layer. The passes then differ by as much as the rounding itself moves the logits, which is measured here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from specdec.layers.quantized import QuantizedLinear
from specdec.quant.layers import quantized_layers
from specdec.targets.target import Target

PLACES_AT_ONCE = 128  # a long output's logits would take gigabytes
LEADING_TOKENS = 16
# A gap is between two logits, and the probe's differs from the run's: twice one logit's noise, and four times that.
DEVIATIONS = 8


def head_rows(head: nn.Module, tokens: list) -> Tensor:
    """Float64 [len(tokens), H], without expanding the rest of a quantized head."""
    if not isinstance(head, QuantizedLinear):
        return head.get_parameter("weight")[tokens].double()
    return torch.cat([replace(head.matrix[token : token + 1], dtype=torch.float64).expand() for token in tokens])


def rounding_allowances(target: Target, states: Tensor, probe: Callable[[], Tensor]) -> Tensor:
    """What to add to the bound at each of `states` [P, H], which `probe` makes afresh. 0 without such rounding."""
    layers = [layer for layer in quantized_layers(target.decoder) if layer.rounding is not None]
    if not layers or target.dtype == torch.float64:  # whose last bits are too small to tip anything
        return torch.zeros(len(states), device=states.device)
    head, count = target.decoder.lm_head, min(LEADING_TOKENS, target.config.vocab_size)
    leading = [head(part).float().topk(count) for part in states.split(PLACES_AT_ONCE)]
    with unrounded(layers):
        parts = zip(leading, probe().split(PLACES_AT_ONCE), strict=True)
        errors = [rounded.values - head(part).float().gather(1, rounded.indices) for rounded, part in parts]
    return DEVIATIONS * torch.cat(errors).std(1)


@contextmanager
def unrounded(layers: list[QuantizedLinear]) -> Iterator[None]:
    formats = [layer.rounding for layer in layers]
    try:
        for layer in layers:
            layer.rounding = None
        yield
    finally:
        for layer, format in zip(layers, formats):
            layer.rounding = format
