"""Compiles what each op would launch on a card: `python -m ops.compile_every_op 90 bfloat16`."""

import sys

import torch
from ops.compiling import call_attention, compile_for, report

from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import RECURRENT_CACHES
from specdec.ops.batch import Batch, Slots
from specdec.ops.delta import DeltaInputs, DeltaShape
from specdec.ops.formats import FP8, TILE, InputFormat, Quantized
from specdec.ops.recycle.reference import Trust
from specdec.ops.table import load_ops
from specdec.ops.tree import DraftTree, Growth, Hint


def call_recurrent_ops(dtype, window=16):
    ops, shape, ints = load_ops("triton"), DeltaShape(16, 32, 128, 128), torch.empty(2, dtype=torch.int64)
    batch = Batch(ints[:1], ints[:1], ints, window, ints, ints, ints, ints, 64)
    qkv, gates = torch.empty(window, shape.channels, dtype=dtype), torch.empty(window, 32, dtype=dtype)
    for kind in RECURRENT_CACHES.values():
        cache = kind(CacheLayout(1, 0, 0, 0, qkv.device, dtype), 1, shape, window, ops)
        out = cache.verify(0, DeltaInputs(shape, qkv, gates, gates, torch.empty(32), torch.empty(32)), batch)
        cache.commit(batch)
    cache.convolve(0, qkv, qkv.new_empty(shape.channels, shape.taps), batch)
    ops.gated_norm(out, out.flatten(1), torch.empty(128), 1e-6)


def call_tree_ops(dtype, nodes=64, k=16):
    ops, ints, floats = load_ops("triton"), torch.empty(1, 31, k, dtype=torch.int64), torch.empty(1, 31, k, k)
    row, chain = ints[0, 0, :1], ints[:, :, 0]
    state = Slots(chain, row, row, floats[0, 0, 0], row, chain, 64, 99)
    tree = ops.grow_tree(
        ops.window(state, row, 32, None, None), ints, floats, Hint(chain, floats[..., 0, 0]), nodes, Growth()
    )
    guesses = ints.new_empty(1, 610)
    ops.prune_tree(DraftTree(guesses, guesses, guesses.float()), nodes, 7)
    ops.extend_beam(floats[0, 0, :1, :10], guesses[:, :100].float(), guesses[:, :100], row.float(), row, row, 10)
    window = ops.window(state, row, nodes, tree.drafts, tree.depths)
    path, batch = ops.tree_path(tree, window.tokens, window.tokens, chain), window.batch
    batch.ancestors, q, cache = tree.ancestors, *(torch.empty(nodes, heads, 64, dtype=dtype) for heads in (9, 3))
    ops.attention(q, cache, cache, batch, True, None)
    ops.compact_pages(cache[None], batch, path.nodes)

    batch.width, shape = 32, DeltaShape(16, 32, 128, 128)
    states = RECURRENT_CACHES["replay"](CacheLayout(1, 0, 0, 0, q.device, dtype), 1, shape, 32, ops)
    states.convolve(0, q.new_empty(32, shape.channels), q.new_empty(shape.channels, shape.taps), batch)
    states.compact(batch, path.nodes)


def call_expert_ops(dtype, has_fp8, hidden=2048, inner=768, experts=128, k=8):
    """Both sizes of tile, and both products."""
    ops = load_ops("triton")
    for tokens, gated in ((16, True), (1000, False)):
        x, routing = (
            torch.empty(tokens, hidden, dtype=dtype),
            ops.route(torch.empty(tokens, experts).to(dtype), k, True),
        )
        inputs, rows = (x, 2 * inner) if gated else (x.new_empty(tokens * k, inner), hidden)
        weight = x.new_empty(experts * rows, inputs.shape[1])
        ops.expert_linear(inputs, weight, routing, gated)
        if has_fp8 and gated:
            scales = torch.empty(len(weight)), None, dtype, torch.empty(len(weight), hidden // TILE)
            tiled = Quantized(torch.empty_like(weight, dtype=FP8), *scales)
            ops.expert_linear(ops.quantize(inputs, InputFormat()), tiled, routing, gated)
    ops.mix_experts(x.new_empty(tokens * k, hidden), routing.weights, x, x, x[:1])


def call_every_op(dtype, has_fp8, hidden=2560, vocabulary=248320, k=16):
    ops = load_ops("triton")
    ints, floats = torch.empty(16, dtype=torch.int64), torch.empty(16)
    x, logits, codebook = (torch.empty(16, width, dtype=dtype) for width in (hidden, vocabulary, 256))
    q, kv, norm = torch.empty(16, 16, 256, dtype=dtype), torch.empty(16, 4, 256, dtype=dtype), torch.empty(256)
    window = ints.new_empty(16, k)
    ops.accept(window, window, ints, window, ints, ints, window.bool())
    ops.add_norm(x, x.float(), x[0].float(), 1e-6)
    ops.cross_entropy(logits, ints)
    ops.kl(logits, logits, ints, logits[0])
    ops.cutoff(logits, floats, ints, floats, floats)
    ops.join_features([(x, x.float()), (x, None)])
    ops.layer_norm(x, x[0], x[0], 1e-6)
    ops.local_conv(x, x[:2], x.new_empty(16, 2, hidden // 16), 16)
    ops.look_back(window, ints, ints, 63)
    ops.lookup(window.int(), window.int(), window, ints, ints, 31)
    ops.pick(logits, floats, ints, ints, floats)
    pairs = floats.new_empty(1, 16, k, k)
    ops.recycle(ints.new_empty(2, 3, 64), ints, window[None], pairs, ints, floats, ints, ints, Trust())
    ops.rope_write(q, kv, kv, torch.empty(16, 64), norm, None, 1e-6, kv, kv, ints)
    ops.selector_walk(
        window[None].to(dtype), window[None], codebook[None], codebook, codebook, ints, floats, ints, ints
    )
    ops.silu_mul(x)
    ops.top_k(logits, k)
    ops.rotation(ints, floats, 1.0)
    ops.vision_attention(x.new_empty(1, 1024, 3, 12, 64))
    ops.vision_linear(x, x, x[0, :16], gelu=True)
    call_attention(dtype, 1, 9, 3, 64)
    call_attention(dtype, 1, 16, 8, 128, cap=50.0, sinks=floats)
    call_attention(dtype, 1000, 16, 4, 256)
    call_attention(dtype, 16, 16, 4, 256, gated=True)
    if has_fp8:
        call_attention(dtype, 16, 16, 4, 256, pages=16, gated=True, into=InputFormat())
        rounded = ops.quantize(x, InputFormat())
        ops.quantized_linear(rounded, rounded, None)
    call_recurrent_ops(dtype)
    call_tree_ops(dtype)
    call_expert_ops(dtype, has_fp8)


if __name__ == "__main__":
    capability = int(sys.argv[1])
    compile_for(capability, report)
    call_every_op(getattr(torch, sys.argv[2]), has_fp8=capability >= 89)
