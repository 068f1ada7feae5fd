"""Each token chooses its experts, and then each expert gathers its tokens. Neither needs a sort or an atomic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import dense_rows, launcher, wait_for_inputs
from specdec.ops.ranking import to_ranks
from specdec.ops.routing import Routing
from specdec.ops.top_k.kernel import best_columns

CHUNK = 512


@triton.jit
def choose_experts_kernel(
    logits: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    stride: int,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    NORMALIZED: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, expert, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    logits += token * stride
    scores = tl.load(logits + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    chosen = best_columns(to_ranks(scores, expert, expert < EXPERTS), K, BLOCK_K)
    highest = tl.max(scores, 0)
    shares = tl.exp(tl.load(logits + chosen, place < K, -float("inf")).to(tl.float32) - highest)
    total = tl.sum(shares if NORMALIZED else tl.exp(scores - highest), 0)
    tl.store(choices + token * K + place, chosen.to(tl.int32), place < K)
    tl.store(weights + token * K + place, shares / total, place < K)


@triton.jit(do_not_specialize=["tokens"])
def gather_pairs_kernel(
    choices: tl.tensor, pairs: tl.tensor, counts: tl.tensor, tokens: int, K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    wait_for_inputs()
    expert, count = tl.program_id(0), 0
    for first in range(0, tokens * K, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = tl.load(choices + pair, pair < tokens * K, -1) == expert
        tl.store(pairs + expert * tokens + count + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, count)


def route(logits: Tensor, k: int, normalized: bool) -> Routing:
    logits, (tokens, experts) = dense_rows(logits), logits.shape
    weights, choices = (logits.new_empty(tokens, k, dtype=dtype) for dtype in (torch.float32, torch.int32))
    pairs, counts = choices.new_empty(experts, tokens), choices.new_empty(experts)
    blocks = triton.next_power_of_2(experts), triton.next_power_of_2(k)
    launcher(choose_experts_kernel, tokens)(
        logits, choices, weights, logits.stride(0), experts, k, normalized, *blocks, num_warps=1
    )
    launcher(gather_pairs_kernel, experts)(choices, pairs, counts, tokens, k, CHUNK)
    return Routing(weights, pairs, counts)
