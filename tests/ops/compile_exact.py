"""Compiles the exact kernels for a card and a head size: `python -m ops.compile_exact 90 64`."""

import re
import sys

import torch
from ops.compiling import compile_for, report
from ops.delta_cases import rows_batch

from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import ScanCache
from specdec.ops.batch import Batch
from specdec.ops.delta import DeltaInputs, DeltaShape
from specdec.ops.table import exact_ops, load_ops


def sum_layouts(compiled):
    """How the operand of each float sum is dealt out to threads, which orders that sum."""
    code = compiled.asm["ttgir"]
    names = re.findall(r'"tt\.reduce".*\n.*\n.*arith\.addf.*\n.*\n.*: \(tensor<\w+, (#\w+)>', code)
    return [re.search(rf"^{name} = (.*)", code, re.MULTILINE)[1] for name in names]


def call_attention(ops, width, dim, tree=False):
    ints, cache = torch.zeros(width + 1, dtype=torch.int64), torch.empty(64, 4, dim, dtype=torch.bfloat16)
    batch = Batch(ints[:1], ints[:1], ints[:2], width, ints, ints, ints[:width], ints.new_empty(1, 100), 64)
    batch.ancestors = ints[None, :width] if tree else None
    ops.attention(cache.new_empty(width, 16, dim), cache, cache, batch, True, None)


def call_scan(ops):
    shape, batch = DeltaShape(16, 32, 128, 128), rows_batch([0], [0], [16])
    qkv, gates = (torch.empty(16, width, dtype=torch.bfloat16) for width in (shape.channels, 32))
    cache = ScanCache(CacheLayout(1, 0, 0, 0, qkv.device, qkv.dtype), 1, shape, 16, ops)
    for batch.is_prefill, batch.ancestors in ((True, None), (False, None), (False, torch.ones(1, 16).long())):
        cache.verify(0, DeltaInputs(shape, qkv, gates, gates, torch.empty(32), torch.empty(32)), batch)


if __name__ == "__main__":
    capability, dim = map(int, sys.argv[1:])
    compile_for(capability, lambda compiled: report(compiled, hash=compiled.hash, sums=sum_layouts(compiled)))
    ops = exact_ops(load_ops("triton"))
    call_attention(ops, 16, dim, tree=True)
    call_attention(ops, 2000, dim)
    call_scan(ops)
    ops.linear(*torch.empty(2, 64, 4096, dtype=torch.bfloat16), None)
