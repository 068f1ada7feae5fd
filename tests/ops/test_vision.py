"""The ops of Idefics3's tower."""

import pytest
import torch
from ops.cases import assert_close, on_gpu

from specdec.ops import nvrtc
from specdec.ops.table import load_ops
from specdec.ops.vision_linear import cuda

REFERENCE = load_ops("reference")


@pytest.mark.parametrize(
    ("rows", "hidden", "dtype"), [(1, 7, torch.float32), (9, 72, torch.float16), on_gpu(2187, 1152, torch.bfloat16)]
)
def test_layer_norm_matches_the_reference(rows, hidden, dtype, device):
    x = 5 + 3 * torch.randn(rows, hidden, dtype=dtype, device=device)
    weight, bias = torch.randn(2, hidden, dtype=dtype, device=device)
    assert_close(load_ops("triton").layer_norm(x, weight, bias, 0.1), REFERENCE.layer_norm(x, weight, bias, 0.1))


@pytest.mark.parametrize(
    ("tiles", "patches", "heads", "dim", "dtype"),
    [
        (2, 81, 2, 12, torch.float32),
        (1, 128, 1, 16, torch.float16),
        on_gpu(3, 1024, 12, 64, torch.bfloat16),
        on_gpu(3, 729, 16, 72, torch.bfloat16),
    ],
)
def test_attention_matches_the_reference(tiles, patches, heads, dim, dtype, device):
    qkv = 2 * torch.randn(tiles, patches, 3, heads, dim, dtype=dtype, device=device)
    assert_close(load_ops("triton").vision_attention(qkv), REFERENCE.vision_attention(qkv.double()).to(dtype))


@pytest.mark.parametrize("ending", ["none", "gelu", "add"])
@pytest.mark.parametrize(
    ("backend", "rows", "channels", "depth", "dtype"),
    [
        ("triton", 70, 9, 40, torch.float32),
        ("triton", 3, 130, 64, torch.float16),
        on_gpu("triton", 2187, 1152, 588, torch.bfloat16),
        on_gpu("cuda", 1, 8, 8, torch.bfloat16),
        on_gpu("cuda", 2187, 4304, 1152, torch.bfloat16),
        on_gpu("cuda", 9000, 1152, 4304, torch.bfloat16),
        on_gpu("cuda", 13312, 768, 768, torch.bfloat16),
    ],
)
def test_the_product_matches_the_reference(backend, rows, channels, depth, dtype, ending, device):
    x, weight, bias, residual = (
        torch.randn(shape, dtype=dtype, device=device)
        for shape in ((rows, depth), (channels, depth), (channels,), (rows + 1, channels))
    )
    weight, bias, last = weight / depth**0.5, None if ending == "none" else bias, residual[-1].clone()
    wide = x.double(), weight.double(), None if bias is None else bias.double()
    expected = REFERENCE.vision_linear(*wide, ending == "gelu", residual[:-1].double() if ending == "add" else None)
    out = load_ops(backend).vision_linear(x, weight, bias, ending == "gelu", residual[:-1] if ending == "add" else None)
    assert_close(out, expected.to(dtype))
    assert torch.equal(residual[:-1], out) == (ending == "add") and torch.equal(residual[-1], last)


@pytest.mark.parametrize(("width", "gelu", "adds"), [(192, True, False), (64, False, True)])
def test_the_cuda_kernel_compiles(width, gelu, adds):
    assert nvrtc.compile_cubin(cuda.source(width, gelu, adds), "sm_90a")[:4] == b"\x7fELF"
