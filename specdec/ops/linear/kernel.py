"""Triton would not beat cuBLAS here. But cuBLAS chooses its order of summation by the number of rows."""

from functools import cache

import torch
from torch import Tensor

from specdec.ops.formats import Quantized
from specdec.ops.linear import reference
from specdec.ops.quantized_linear.kernel import quantized_linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, exact: bool = False) -> Tensor:
    """An `exact` product is that of quantized weights, whose codes may be of any float type."""
    if not exact:
        return reference.linear(x, weight, bias)
    matrix = Quantized(weight, unit_scales(len(weight), weight.device), None, weight.dtype)
    return quantized_linear(x, matrix, bias, exact=True)


@cache
def unit_scales(channels: int, device: torch.device) -> Tensor:
    return torch.ones(channels, device=device)
