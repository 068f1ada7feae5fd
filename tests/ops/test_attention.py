from dataclasses import replace

import pytest
import torch
from ops.cases import assert_close, on_gpu, paged_inputs

from specdec.ops.attention import exact, kernel, reference
from specdec.ops.batch import locate
from specdec.ops.formats import FP8

MASKS = [(True, None), (False, None), (True, 21), (False, 5)]


@pytest.fixture(autouse=True)
def short_sequences_are_split(monkeypatch):
    choose = kernel.choose_launch
    monkeypatch.setattr(kernel, "choose_launch", lambda *sizes: choose(*sizes)._replace(keys_per_split=64))


def dense_attention(q, keys, values, batch, causal, window, scale=None, cap=None, sinks=None):
    """Row by row in float64, straight from the definition."""
    outs = []
    for slot, start, query in zip(batch.slots, batch.starts.tolist(), q.split(batch.offsets.diff().tolist())):
        at = torch.arange(start + len(query), device=q.device)
        cells = locate(batch.page_table, batch.page_size, slot[None], at)
        k, v = (x[cells].double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query.double(), k) * (scale or q.shape[2] ** -0.5)
        if cap:
            scores = cap * torch.tanh(scores / cap)
        distance = at[start:, None] - at
        if causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if window is not None:
            scores.masked_fill_(distance.abs() >= window, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=2)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(at)], v).flatten(1))
    return torch.cat(outs).to(q.dtype)


@pytest.mark.parametrize(("causal", "window"), [*MASKS, (True, 1)])
@pytest.mark.parametrize("rows", [[(0, 37), (50, 1), (15, 18)], [(0, 4), (28, 4), (61, 4)], [(0, 1), (1500, 1)]])
def test_reference_matches_the_definition(rows, causal, window):
    inputs = paged_inputs(rows, 9, 3, 8, 16, torch.float32, "cpu")
    assert_close(reference.attention(*inputs, causal, window), dense_attention(*inputs, causal, window))


@pytest.mark.parametrize(("causal", "window"), MASKS)
@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "dim", "page_size", "dtype"),
    [
        ([(0, 1), (63, 1), (64, 1)], 4, 2, 8, 32, torch.float32),
        ([(0, 7), (33, 1), (28, 11)], 3, 1, 80, 16, torch.float32),
        ([(150, 8)], 2, 2, 96, 128, torch.float16),
    ],
)
def test_kernel_matches_the_reference(rows, heads, kv_heads, dim, page_size, dtype, causal, window, device):
    inputs = paged_inputs(rows, heads, kv_heads, dim, page_size, dtype, device)
    assert_close(kernel.attention(*inputs, causal, window), reference.attention(*inputs, causal, window))


@pytest.mark.parametrize(("causal", "window"), [*MASKS, (True, 1), (True, 150), (False, 150)])
@pytest.mark.parametrize(("rows", "splits"), [([(130, 100), (0, 2)], 1), ([(300, 9), (0, 2)], 2)])
def test_programs_that_span_many_tiles_of_keys(rows, splits, causal, window, device, monkeypatch):
    monkeypatch.setattr(kernel, "MAX_SPLITS", splits)
    inputs = paged_inputs(rows, 3, 1, 16, 64, torch.float16, device)
    assert_close(kernel.attention(*inputs, causal, window), dense_attention(*inputs, causal, window))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "dim", "dtype"),
    [
        ([(0, 100), (700, 3), (64, 64)], 9, 3, 64, torch.float32),
        ([(50, 1)], 9, 3, 64, torch.bfloat16),
        ([(5000, 8)], 9, 3, 64, torch.bfloat16),
        ([(50, 32), (4999, 32)], 9, 3, 64, torch.bfloat16),
        ([(1500 + row, 1) for row in range(256)], 9, 3, 64, torch.bfloat16),
        ([(0, 2500), (0, 1), (1000, 777)], 9, 3, 64, torch.bfloat16),
        ([(20000, 1), (2000, 1)], 16, 4, 256, torch.bfloat16),
        ([(20000, 16), (2000, 16)], 16, 4, 256, torch.bfloat16),
        ([(0, 900), (100, 50)], 16, 4, 256, torch.bfloat16),
    ],
)
def test_real_sizes(rows, heads, kv_heads, dim, dtype, device):
    inputs = paged_inputs(rows, heads, kv_heads, dim, 64, dtype, device)
    for mask in [*MASKS, (True, 1000)]:  # not parameters, or each of several workers would compile the same kernel
        assert_close(kernel.attention(*inputs, *mask), dense_attention(*inputs, *mask))


@pytest.mark.gpu
def test_cells_beyond_32_bit_offsets(device):
    q, keys, _, batch = paged_inputs([(200, 1)], 9, 3, 64, 64, torch.bfloat16, device)
    skipped_pages = 2**31 // keys[:64].numel() + 1
    cache = keys.new_empty(skipped_pages * 64 + len(keys), 3, 64)
    cache[-len(keys) :] = keys
    far = replace(batch, page_table=batch.page_table + skipped_pages)
    assert_close(kernel.attention(q, cache, cache, far, True, None), dense_attention(q, keys, keys, batch, True, None))


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("module", [reference, kernel])
def test_a_gate_scales_the_output(module, splits, device, monkeypatch):
    monkeypatch.setattr(kernel, "MAX_SPLITS", splits)
    inputs = paged_inputs([(30, 7), (3, 1)], 4, 2, 8, 16, torch.float32, device)
    gate = torch.randn(len(inputs[0]), 8, 8, device=device)[:, 1::2]
    expected = dense_attention(*inputs, True, None) * gate.flatten(1).sigmoid()
    assert_close(module.attention(*inputs, True, None, gate), expected)


@pytest.mark.parametrize(("scale", "cap", "sunk"), [(0.7, None, False), (0.7, 1.5, False), (None, None, True)])
@pytest.mark.parametrize(("module", "splits"), [(reference, 1), (kernel, 1), (kernel, 2)])
def test_scales_caps_and_sinks(module, splits, scale, cap, sunk, device, monkeypatch):
    monkeypatch.setattr(kernel, "MAX_SPLITS", splits)
    monkeypatch.setattr(reference, "SCORED_QUERIES", 4)
    inputs = paged_inputs([(130, 3), (0, 1)], 4, 2, 8, 32, torch.float32, device)
    sinks = torch.tensor([4.0, -torch.inf, 0.5, 2.0], device=device) if sunk else None
    scoring = {"scale": scale, "cap": cap, "sinks": sinks}
    assert_close(module.attention(*inputs, True, 40, **scoring), dense_attention(*inputs, True, 40, **scoring))


@pytest.mark.parametrize("module", [reference, kernel, exact])
@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "dim", "dtype"),
    [
        ([(0, 7), (130, 1)], 2, 1, 24, torch.float32),
        ([(70, 3)], 2, 2, 16, torch.float16),
        on_gpu([(5000, 1), (50, 1)], 9, 3, 64, torch.bfloat16),
        on_gpu([(20 * row, 16) for row in range(64)], 9, 9, 64, torch.bfloat16),
        on_gpu([(0, 900), (1000, 77)], 32, 8, 128, torch.bfloat16),
        on_gpu([(20000, 16), (2000, 16)], 16, 4, 256, torch.bfloat16),
    ],
)
def test_an_fp8_cache_is_read_as_the_numbers_it_holds(
    module, rows, heads, kv_heads, dim, dtype, device, fp8_conversions
):
    q, keys, values, batch = paged_inputs(rows, heads, kv_heads, dim, 64, dtype, device)
    keys, values = keys.to(FP8), values.to(FP8)
    expected = dense_attention(q, keys.float(), values.float(), batch, True, None)
    assert_close(module.attention(q, keys, values, batch, True, None), expected)
