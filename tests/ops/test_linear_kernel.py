import random
from dataclasses import replace

import pytest
import torch

from specdec.ops import nvrtc
from specdec.ops.formats import InputFormat
from specdec.ops.linear import cuda
from specdec.ops.linear.tiling import PersistentTiling, Tiling, choose_tiling
from specdec.ops.table import load_ops
from specdec.quant.rounding import round_to_nearest

REFERENCES = load_ops("reference")
SHARED_MEMORY = 227 * 1024


@pytest.fixture
def hopper(device):
    if torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("the kernel is for Hopper")
    return device


def case(operands, rows, channels, depth, device):
    """The op's arguments, the kernel's, and the product in float64."""
    x, weight = (torch.randn(n, depth, device=device) * torch.rand(n, 1, device=device) for n in (rows, channels))
    weight[:, :16] *= 1e-4  # a subnormal block scale
    x, weight = x.bfloat16(), (weight / depth**0.5).bfloat16()
    bias = torch.randn(channels, device=device).bfloat16() / 8 if rows % 2 else None
    if operands == "bf16":
        exact, parts = x.double() @ weight.double().T, (x, weight, None, None, None)
    else:
        weight = round_to_nearest(weight, operands)
        x = REFERENCES.quantize(x, InputFormat() if operands == "fp8" else None)
        codes, scales = (x.codes, x.row_scales) if operands == "fp8" else (x, None)
        exact = codes.double() @ weight.unscaled().double().T * weight.row_scales
        exact = exact if scales is None else exact * scales[:, None]
        parts = codes, weight.codes, weight.block_scales, scales, weight.row_scales
    return (x, weight, bias), (*parts, bias), exact if bias is None else exact + bias


def assert_near(actual, exact):
    assert (actual - exact).norm() < 0.004 * exact.norm()
    assert (actual - exact).abs().max() < 0.01 * exact.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tiling", "rows", "channels", "depth"),
    [
        (Tiling("bf16", 16, 8, 2), 1, 20, 72),
        (Tiling("bf16", 16, 80, 17, splits=4, room=40), 13, 404, 4104),
        (Tiling("bf16", 64, 24, 1, splits=8), 64, 100, 200),  # some splits have nothing to do
        (Tiling("fp8", 16, 144, 20), 16, 1000, 2560),
        (Tiling("fp8", 128, 144, 21), 127, 1004, 2576),
        (Tiling("fp8", 96, 80, 18, splits=4, room=60), 30, 380, 9216),
        (Tiling("fp8", 192, 96, 8), 401, 520, 1024),
        (Tiling("nvfp4", 16, 144, 10, groups=3), 16, 1000, 2560),
        (Tiling("nvfp4", 32, 80, 9, splits=4, teams=2), 19, 404, 9216),
        (Tiling("nvfp4", 8, 96, 9, splits=2, room=130, groups=2, teams=3), 3, 404, 4352),
    ],
)
def test_every_kind_of_tiling_gives_the_product(tiling, rows, channels, depth, hopper):
    _, parts, exact = case(tiling.operands, rows, channels, depth, hopper)
    actual = cuda.multiply(tiling.operands, *parts, tiling)
    assert_near(actual, exact)
    assert torch.equal(cuda.multiply(tiling.operands, *parts, replace(tiling, room=1)), actual)


@pytest.mark.gpu
@pytest.mark.parametrize("operands", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize(
    ("rows", "channels", "depth"),
    [(1, 960, 576), (16, 2560, 9216), (31, 12352, 2560), (128, 18432, 2560), (700, 2560, 4096), (3, 70, 1040)],
)
def test_the_ops_give_the_product_whichever_kernel_serves(operands, rows, channels, depth, hopper):
    arguments, _, exact = case(operands, rows, channels, depth, hopper)
    with torch.no_grad():
        assert_near((cuda.linear if operands == "bf16" else cuda.quantized_linear)(*arguments), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [300, 2701])
@pytest.mark.parametrize(
    "tiling",
    [
        PersistentTiling("bf16", 128, 256, 33, pair=2),
        PersistentTiling("bf16", 128, 192, 33, splits=4, processors=5),
        PersistentTiling("bf16", 64, 96, 33, splits=2, gated=True),
        PersistentTiling("fp8", 128, 160, 17, splits=2, pair=2),
        PersistentTiling("fp8", 128, 256, 17, gated=True, pair=2, processors=6),
    ],
)
def test_persistent_blocks_give_the_bits_of_clusters(tiling, rows, hopper):
    _, parts, exact = case(tiling.operands, rows, 2608, 2064, hopper)
    actual = cuda.multiply(tiling.operands, *parts, tiling)
    assert_near(actual, REFERENCES.silu_mul(exact) if tiling.gated else exact)
    clusters = Tiling(tiling.operands, 16, 32, 33, tiling.splits, gated=tiling.gated)
    assert torch.equal(cuda.multiply(tiling.operands, *parts, clusters), actual)


@pytest.mark.gpu
@pytest.mark.parametrize("operands", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize(("channels", "depth"), [(3072, 576), (1000, 2048), (36, 64)])
def test_a_gated_row_is_the_same_among_any_others(operands, channels, depth, hopper):
    (x, *layer), _, exact = case(operands, 901, channels, depth, hopper)
    with torch.no_grad():
        whole, *parts = (cuda.gated_linear(x[:rows], *layer, exact=True) for rows in (901, 1, 130))
        rounded = cuda.gated_linear(x, *layer, InputFormat(), exact=True)
    expected = REFERENCES.silu_mul(exact)
    assert (whole - expected).norm() < 0.006 * expected.norm()
    assert all(torch.equal(part, whole[: len(part)]) for part in parts)
    assert (rounded.expand() - expected).norm() < 0.04 * expected.norm()


@pytest.mark.gpu
def test_a_product_that_needs_a_gradient_gets_one(hopper):
    (x, weight, _), _, _ = case("bf16", 16, 64, 64, hopper)
    cuda.linear(x.requires_grad_(), weight, None).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))


@pytest.mark.parametrize("operands", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("start", [2, 4])
@torch.no_grad()
def test_a_slice_whose_scales_or_bias_are_not_aligned_goes_to_another_kernel(operands, start, monkeypatch):
    monkeypatch.setattr(cuda, "serves", lambda device: True)
    monkeypatch.setattr(cuda, "multiply", lambda *_, **__: "this")
    for module, name in ((cuda.plain, "linear"), (cuda.kernel, "quantized_linear"), (cuda.nvfp4, "multiply")):
        monkeypatch.setattr(module, name, lambda *_, **__: "another")
    (x, weight, bias), _, _ = case(operands, 3, start + 8, 256, "cpu")
    op = cuda.linear if operands == "bf16" else cuda.quantized_linear
    assert op(x, weight[start:], bias[start:]) == ("this" if start == 4 else "another")


def test_any_layer_gets_a_tiling_that_the_kernel_can_run():
    draw = random.Random(0)
    for _ in range(3000):
        operands = draw.choice(list(cuda.MOST_ROWS))
        rows, channels, steps = (int(most ** draw.random()) for most in (cuda.MOST_ROWS[operands] + 1, 70000, 400))
        gated = operands != "nvfp4" and channels % 2 == 0 and draw.random() < 0.5
        tiling = choose_tiling(
            operands, rows, 4 * channels, steps, draw.choice([78, 114, 132]), draw.random() < 0.5, gated
        )
        assert not isinstance(tiling, PersistentTiling) or (tiling.splits <= steps and tiling.channels <= 4 * channels)
        assert tiling.fp4 or tiling.shared_bytes <= SHARED_MEMORY  # else `scales_fit` passes it over
        assert 2 <= tiling.stages <= 32 and (tiling.stages % tiling.teams == 0 or tiling.stages >= tiling.steps)
        assert tiling.tokens % 8 == 0
        assert tiling.channels % (16 if tiling.fp4 or gated else 8) == 0 and tiling.splits <= 8
        assert tiling.tokens <= 192 and tiling.channels <= (256 if tiling.tokens <= 128 else 160)


@pytest.mark.parametrize(
    ("operands", "rows", "channels", "steps"),
    [("bf16", 1, 2560, 64), ("fp8", 192, 248320, 20), ("fp8", 8192, 18432, 20), ("nvfp4", 16, 248320, 10)],
)
def test_the_kernel_compiles_for_hopper(operands, rows, channels, steps):
    tiling = choose_tiling(operands, rows, channels, steps, 132, gated=channels == 18432)
    assert nvrtc.compile_cubin(tiling.source(), "sm_90a")[:4] == b"\x7fELF"
