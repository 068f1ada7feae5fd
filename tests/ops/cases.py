"""Inputs and comparisons that the tests of the kernels share."""

import numpy as np
import pytest
import torch
import triton.language as tl

from specdec.ops.batch import Batch, locate

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
TYPES = {tl.float8e4nv: torch.float8_e4m3fn, tl.bfloat16: torch.bfloat16}
TYPES |= {tl.float16: torch.float16, tl.float32: torch.float32}


def on_gpu(*values):
    """A case that is too large for the interpreter, or in bfloat16, which it does not compute in."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def as_torch(data, dtype):
    return torch.from_numpy(np.ascontiguousarray(data).view(np.uint8).copy()).view(TYPES[dtype]).view(data.shape)


def convert(data, source, target, _rounding=None):
    bits = as_torch(data, source).float().to(TYPES[target]).flatten().view(torch.uint8).numpy()
    return bits.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def assert_close(actual, expected):
    tolerance = TOLERANCES[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def among_nans(x):
    """The same numbers as a view into wider rows that are otherwise NaN."""
    wide = x.new_full((*x.shape[:-1], x.shape[-1] + 32), torch.nan)
    return wide[..., 16:-16].copy_(x)


def paged_inputs(rows, heads, kv_heads, dim, page_size, dtype, device):
    """q, keys, values and the batch for rows of (cached, new) tokens on shuffled pages. Unused cells are NaN."""
    starts, counts = torch.tensor(rows).T.contiguous()
    lengths = starts + counts
    slot_count, slot_pages = len(rows) + 1, int(lengths.max()) // page_size + 2
    page_table = torch.randperm(slot_count * slot_pages).view(slot_count, slot_pages)
    slots = torch.randperm(slot_count)[: len(rows)]

    row, index = (torch.arange(int(lengths.max())) < lengths[:, None]).nonzero().T
    cells, is_new = locate(page_table, page_size, slots[row], index), index >= starts[row]
    cache = torch.full((2, page_table.numel() * page_size, kv_heads, dim), torch.nan, dtype=dtype, device=device)
    cache[:, cells] = torch.randn(2, len(cells), kv_heads, dim, dtype=dtype, device=device)
    # Sharp attention: an even average over a long row would be so near 0 that any result passed.
    q = among_nans(3 * torch.randn(int(counts.sum()), heads, dim, dtype=dtype, device=device))
    batch = Batch(
        slots=slots.to(device),
        starts=starts.to(device),
        offsets=torch.cat([counts.new_zeros(1), counts.cumsum(0)]).to(device),
        width=int(counts.max()),
        indices=index[is_new].to(device),
        positions=index[is_new].to(device),
        cells=cells[is_new].to(device),
        page_table=page_table.to(device),
        page_size=page_size,
    )
    return q, cache[0], cache[1], batch
