import random

import pytest
import torch
from ops.test_linear_kernel import assert_near, case

from specdec.ops import nvrtc
from specdec.ops.card import HOPPER
from specdec.ops.formats import FP8, Quantized
from specdec.ops.quantized_linear import cuda, kernel
from specdec.ops.quantized_linear.tiling import Tiling, choose_tiling
from specdec.ops.table import load_ops


@pytest.fixture
def hopper(device):
    if torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("the kernel is for Hopper")
    torch.manual_seed(0)
    return device


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tiling", "rows", "channels", "depth"),
    [
        (Tiling(16, 64), 1, 2, 64),
        (Tiling(16, 64, 3), 13, 70, 192),  # one split gets no tokens to add up
        (Tiling(32, 192), 33, 1000, 2624),
        (Tiling(64, 128, 3), 127, 404, 9216),
        (Tiling(96, 192), 97, 200, 192),
        (Tiling(128, 128, 5), 128, 1004, 4160),
        (Tiling(128, 192, 2), 129, 520, 576),
        (Tiling(192, 192), 401, 520, 2560),
        (Tiling(256, 128, 3), 700, 130, 4096),
    ],
)
def test_every_kind_of_tiling_gives_the_product_in_the_order_of_its_splits(tiling, rows, channels, depth, hopper):
    arguments, _, exact = case("nvfp4", rows, channels, depth, hopper)
    actual = cuda.multiply(*arguments, tiling)
    assert_near(actual, exact)
    assert torch.equal(cuda.multiply(*arguments, Tiling(16, 64, tiling.splits)), actual)


@pytest.mark.gpu
def test_every_code_is_expanded_exactly_with_every_scale(hopper):
    """Row r has the bytes from r on, and each byte gets every finite scale."""
    codes = (torch.arange(256, device=hopper)[:, None] + torch.arange(1024, device=hopper)).to(torch.uint8)
    scales = torch.arange(128, device=hopper).clamp(max=126).to(torch.uint8).repeat(256, 1).view(FP8)
    weight = Quantized(codes, torch.ones(256, device=hopper), scales, torch.bfloat16)
    identity = torch.eye(2048, dtype=torch.bfloat16, device=hopper)
    assert torch.equal(cuda.multiply(identity, weight, None).float(), weight.unscaled().T)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "exact"), [(1, True), (33, False), (1000, False)])
def test_the_op_takes_this_kernel_even_for_a_slice_of_a_weight(rows, exact, hopper, monkeypatch):
    ops = load_ops("cuda")
    monkeypatch.delattr(kernel, "quantized_linear")
    (x, weight, bias), _, expected = case("nvfp4", rows, 963, 576, hopper)
    actual = ops.quantized_linear(x, weight[3:], None if bias is None else bias[3:], exact=exact)
    assert_near(actual, expected[:, 3:])


def test_any_layer_gets_a_tiling_that_fits_and_an_exact_one_keeps_its_order():
    draw, usual_orders = random.Random(0), []
    for _ in range(100):
        layer = 2 * int(140000 ** draw.random()), int(600 ** draw.random()), draw.choice([78, 114, 132])
        counts = [1, *(int(40000 ** draw.random()) for _ in range(6))]
        exact, usual = ([choose_tiling(rows, *layer, mode) for rows in counts] for mode in (True, False))
        assert len({tiling.splits for tiling in exact}) == 1
        usual_orders.append({tiling.splits for tiling in usual})
        for tiling in exact + usual:
            assert tiling.code_stages >= 2 and tiling.shared_bytes <= HOPPER.shared_bytes
    assert any(len(orders) > 1 for orders in usual_orders)


@pytest.mark.parametrize("tiling", [Tiling(16, 64, 3), Tiling(256, 128)])
def test_the_kernel_compiles_for_hopper(tiling):
    assert nvrtc.compile_cubin(tiling.source(), "sm_90a")[:4] == b"\x7fELF"
