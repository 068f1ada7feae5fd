"""Compiles the kernels that touch an FP8 cache, for some cards: `python -m ops.compile_fp8_cache 89 90`."""

import re
import sys

import torch
from ops.compiling import call_attention, compile_for, report

from specdec.ops.batch import Batch
from specdec.ops.formats import FP8
from specdec.ops.table import load_ops


def report_fetches(compiled):
    """A tile of FP8 that is not fetched 16 bytes at a time shows as loads of one or two."""
    ptx = compiled.asm["ptx"]
    narrow, wide = re.search(r"(ld|st)\.global\S*\.[bu](8|16)\b", ptx), re.search(r"cp\.async.*\], (0x10|16)\b", ptx)
    slow = re.search(r"cvt(\.rn)?\.bf16\.f16", ptx)  # an SM does 16 of these a clock
    report(compiled, narrow=bool(narrow), wide=bool(wide), slow=bool(slow))


if __name__ == "__main__":
    ops, ints = load_ops("triton"), torch.empty(16, dtype=torch.int64)
    q, cache = torch.empty(16, 32, 128, dtype=torch.bfloat16), torch.empty(64, 8, 128, dtype=FP8)
    batch = Batch(ints[:1], ints[:1], ints[:2], 16, ints, ints, ints, ints.new_empty(1, 100), 64)
    for capability in map(int, sys.argv[1:]):
        compile_for(capability, report_fetches, "rope_write|attention|compact")
        ops.rope_write(q, q[:, :8], q[:, :8], torch.empty(16, 128), None, None, 1e-6, cache, cache, ints)
        ops.compact_pages(cache[None], batch, ints[None])
        call_attention(q.dtype, 16, 32, 8, 128, cache_dtype=FP8)
        call_attention(q.dtype, 16, 16, 4, 256, cache_dtype=FP8)
        call_attention(q.dtype, 16, 16, 4, 256, tree=True, cache_dtype=FP8)
        call_attention(q.dtype, 16, 9, 9, 64, rows=96, cache_dtype=FP8)
