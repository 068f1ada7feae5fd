"""Inputs for the experts' kernels, in every format of weight."""

from dataclasses import replace

import torch

from specdec.ops.formats import TILE, InputFormat
from specdec.ops.table import load_ops
from specdec.quant.rounding import round_to_nearest

KERNELS, REFERENCES = load_ops("triton"), load_ops("reference")


def in_format(x, weight, format):
    """A format is plain, fp8, tiled or nvfp4. With `_weights` after it, x stays as it is."""
    kind, _, only_weights = format.partition("_")
    if kind == "plain":
        return x, weight
    matrix = round_to_nearest(weight, "nvfp4" if kind == "nvfp4" else "fp8")
    if kind == "tiled":
        matrix = replace(matrix, tile_scales=0.5 + torch.rand(len(weight), -(-x.shape[1] // TILE), device=x.device))
    into = InputFormat(torch.tensor([0.01], device=x.device) if kind == "nvfp4" else None)
    return REFERENCES.quantize(x, None if only_weights else into), matrix


def assert_same_routing(actual, expected):
    torch.testing.assert_close(actual.weights, expected.weights)
    assert torch.equal(actual.counts, expected.counts)
    used = torch.arange(expected.pairs.shape[1], device=expected.pairs.device) < expected.counts[:, None]
    assert torch.equal(actual.pairs[used], expected.pairs[used])


def worst_error(actual, expected):
    """Of a row, relative to its length."""
    return float(((actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max())
