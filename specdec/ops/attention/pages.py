"""How attention's kernels find their keys. Both functions may run before `wait_for_inputs`."""

import triton
import triton.language as tl

from specdec.ops.launch import INTERPRETED

PREFETCHED_KEYS = tl.constexpr(256)


@triton.jit
def cell_of(pages: tl.tensor, key: tl.tensor, end: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Of the first key of a tile. A pipelined loop also asks for tiles past its `end`, which it then does not read.

    Triton would take a plain load through shared memory, with two more barriers for every tile.
    """
    entry = pages + tl.minimum(key, end - 1) // PAGE_SIZE
    if INTERPRETED:
        page = tl.load(entry)
    else:
        page = tl.inline_asm_elementwise("ld.global.nc.s64 $0, [$1];", "=l,l", [entry], tl.int64, True, 1)
    return page * PAGE_SIZE + key % PAGE_SIZE


@triton.jit
def prefetch(
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Asks for the first keys and values of [begin, end) in the L2 cache, where later writes still reach them."""
    if not INTERPRETED:
        key = tl.minimum(begin + tl.arange(0, PREFETCHED_KEYS), end - 1)
        head = ((tl.load(pages + key // PAGE_SIZE) * PAGE_SIZE + key % PAGE_SIZE) * KV_HEADS + kv_head) * DIM
        code: tl.constexpr = "prefetch.global.L2 [$1]; prefetch.global.L2 [$2]; mov.b32 $0, 0;"
        for line in tl.static_range(0, DIM, 64):
            tl.inline_asm_elementwise(code, "=r,l,l", [keys + head + line, values + head + line], tl.int32, False, 1)
