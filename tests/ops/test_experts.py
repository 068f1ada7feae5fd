"""The kernels of a mixture against their references. engine/test_mixtures_gpu.py has the real sizes."""

import pytest
import torch
from ops.cases import among_nans, assert_close
from ops.expert_cases import KERNELS, REFERENCES, assert_same_routing, in_format, worst_error
from quant.test_kernels import faithful_interpreter  # noqa: F401 - a fixture


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "normalized"), [(1, 128, 8, True), (7, 6, 3, False), (3, 2, 2, True)]
)
def test_routing_matches_the_reference_even_at_ties(tokens, experts, k, normalized, device, monkeypatch):
    monkeypatch.setattr("specdec.ops.route.kernel.CHUNK", 16)
    logits = among_nans(torch.randint(-4, 4, (tokens, experts), device=device) / 2)
    assert_same_routing(KERNELS.route(logits, k, normalized), REFERENCES.route(logits, k, normalized))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_padding_row_of_nans_still_takes_real_experts(device):
    routing = KERNELS.route(torch.full((2, 6), torch.nan, device=device), 3, True)
    assert routing.counts.sum() == 6 and routing.counts.max() == 2


@pytest.mark.parametrize(
    ("format", "tokens", "gated", "dtype"),
    [
        ("plain", 1, True, torch.float32),
        ("plain", 19, False, torch.float32),
        ("plain", 70, True, torch.bfloat16),  # in the large tiles
        ("fp8", 18, True, torch.bfloat16),
        ("fp8_weights", 3, False, torch.float16),
        ("tiled", 3, False, torch.bfloat16),
        ("tiled_weights", 3, True, torch.float32),
        ("nvfp4", 2, False, torch.bfloat16),
        ("nvfp4_weights", 2, True, torch.bfloat16),
    ],
)
def test_the_product_matches_the_reference_and_reads_no_idle_expert(format, tokens, gated, dtype, device):
    """All tokens share expert 3, and none has expert 1. Every tile has ragged edges."""
    experts, k, rows, depth = 5, 2, 40, 144
    logits = torch.randn(tokens, experts, device=device) + torch.tensor([0, -99, 0, 99, 0], device=device)
    routing = REFERENCES.route(logits, k, True)
    x = torch.randn(tokens if gated else tokens * k, depth, device=device).to(dtype)
    x, weight = in_format(x, (torch.randn(experts * rows, depth, device=device) / 12).to(dtype), format)
    (weight if format == "plain" else weight.row_scales)[rows : 2 * rows] = torch.nan
    actual, expected = (ops.expert_linear(x, weight, routing, gated) for ops in (KERNELS, REFERENCES))
    assert actual.shape == (tokens * k, rows // (1 + gated))
    assert worst_error(actual, expected) < (1e-5 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("format", ["tiled", "tiled_weights"])
def test_a_dense_product_applies_tile_scales(format, device):
    """Its depth is split in two."""
    x, weight = in_format(*(torch.randn(rows, 1040, device=device).half() for rows in (3, 70)), format)
    assert worst_error(*(ops.quantized_linear(x, weight, None) for ops in (KERNELS, REFERENCES))) < 0.005


@pytest.mark.parametrize("with_shared", [False, True])
def test_mixing_matches_the_reference(with_shared, device):
    outputs, shared, x, gate = (torch.randn(rows, 40, device=device) / 2 for rows in (12, 4, 4, 1))
    given = outputs, torch.rand(4, 3, device=device), *((shared, x, gate) if with_shared else (None, x, None))
    assert_close(KERNELS.mix_experts(*given), REFERENCES.mix_experts(*given))
