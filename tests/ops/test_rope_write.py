import pytest
import torch
from ops.cases import among_nans, assert_close, on_gpu

from specdec.ops.formats import FP8
from specdec.ops.rope_write import kernel, reference


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "dim", "turned", "dtype"),
    [
        (1, 1, 1, 8, 8, torch.float32),
        (5, 9, 3, 80, 20, torch.float32),
        (3, 0, 3, 96, 96, torch.float16),
        on_gpu(1000, 9, 3, 64, 64, torch.bfloat16),
        on_gpu(33, 16, 4, 256, 64, torch.bfloat16),
    ],
)
def test_kernel_matches_the_reference(tokens, heads, kv_heads, dim, turned, dtype, normed, device):
    projection = among_nans(torch.randn(tokens, heads + 2 * kv_heads, dim, dtype=dtype, device=device))
    q, k, v = projection.split([heads, kv_heads, kv_heads], dim=1)
    angles = 10 * torch.randn(tokens, turned // 2, device=device)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = torch.randn(2, dim, device=device) if normed else (None, None)
    cells = torch.randperm(2 * tokens, device=device)[:tokens]
    cache = torch.randn(2, 2 * tokens, kv_heads, dim, dtype=dtype, device=device)
    expected_cache = cache.clone()

    expected = reference.rope_write(q, k, v, rotation, *norms, 0.1, *expected_cache, cells)
    assert_close(kernel.rope_write(q, k, v, rotation, *norms, 0.1, *cache, cells), expected)
    assert_close(cache[0], expected_cache[0])
    assert torch.equal(cache[1], expected_cache[1])


@pytest.mark.parametrize("module", [reference, kernel])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, on_gpu(torch.bfloat16)])
def test_fp8_takes_the_nearest_code_and_saturates(module, dtype, device, fp8_conversions):
    given = [0.0009, 0.001, 1.0625, 1.1875, -15.75, 470, -60000, torch.inf, torch.nan]  # with two ties
    wanted = [0, 2**-9, 1, 1.25, -16, 448, -448, 448, torch.nan]
    x, expected = torch.tensor([given, wanted], device=device)[..., None, None].expand(-1, -1, 3, 12)
    x, cache, cells = x.to(dtype), torch.zeros(2, 9, 3, 12, device=device).to(FP8), torch.randperm(9, device=device)
    unturned = torch.tensor([[1.0, 0.0]] * 9, device=device)
    module.rope_write(x[:, :0], x, x, unturned, None, None, 0.1, *cache, cells)
    stored = cache.float()[:, cells, :, 2:]  # turning the first two would multiply the infinity by 0
    torch.testing.assert_close(stored, expected[..., 2:].expand_as(stored), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("tokens", "dtype"), [(5, torch.float16), on_gpu(1000, torch.bfloat16)])
def test_fp8_keys_are_rounded_once_after_their_norm_and_rotation(tokens, dtype, device, fp8_conversions):
    q, k, v = among_nans(torch.randn(3, tokens, 3, 64, dtype=dtype, device=device))
    angles, norm = 10 * torch.randn(tokens, 32, device=device), torch.randn(64, device=device)
    rotation, cells = torch.cat([angles.cos(), angles.sin()], dim=1), torch.randperm(tokens, device=device)
    expected = torch.stack([reference.rotate(k.float(), rotation, norm, 0.1), v.float()]).to(FP8).float()
    for module in (reference, kernel):
        cache = torch.empty(2, tokens, 3, 64, dtype=FP8, device=device)
        out = module.rope_write(q, k, v, rotation, norm, norm, 0.1, *cache, cells)
        assert_close(out, reference.rotate(q, rotation, norm, 0.1))
        assert (cache.float()[:, cells] != expected).float().mean() < 1e-4  # a last bit may tip one
