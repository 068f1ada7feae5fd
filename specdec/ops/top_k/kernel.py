"""Exact top-k for one read of the logits: the k largest lie in the k groups of columns with the largest maxima."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import dense_rows, launcher, wait_for_inputs
from specdec.ops.ranking import UNRANKED, to_columns, to_ranks

CHUNK = 4096


@triton.jit
def group_maxima_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    stride: int,
    VOCABULARY: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * BLOCK_G + tl.arange(0, BLOCK_G)
    column = group[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
    members = tl.load(logits + row * stride + column, column < VOCABULARY, -float("inf"))
    tl.store(maxima + row * GROUPS + group, tl.max(members.to(tl.float32), 1), group < GROUPS)


@triton.jit
def best_columns(ranks: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """[BLOCK_K] the columns of the K highest ranks, best first. Unfilled places lie beyond any vocabulary."""
    best = tl.full([BLOCK_K], UNRANKED, tl.int64)
    for place in range(K):
        highest = tl.max(ranks)
        best = tl.where(tl.arange(0, BLOCK_K) == place, highest, best)
        ranks = tl.where(ranks == highest, UNRANKED, ranks)
    return to_columns(best)


@triton.jit
def select_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    stride: int,
    VOCABULARY: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    group = tl.arange(0, BLOCK_G)
    group_maxima = tl.load(maxima + row * GROUPS + group, group < GROUPS, 0.0)
    best_groups = best_columns(to_ranks(group_maxima, group, group < GROUPS), K, BLOCK_K)

    column = best_groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
    members = tl.load(logits + column, column < VOCABULARY, 0.0)
    best = best_columns(to_ranks(members, column, column < VOCABULARY), K, BLOCK_K)

    place = tl.arange(0, BLOCK_K)
    tl.store(values + row * K + place, tl.load(logits + best, place < K), place < K)
    tl.store(columns + row * K + place, best, place < K)


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    logits = dense_rows(logits)
    rows, vocabulary = logits.shape
    assert 0 < k <= vocabulary, f"cannot take {k} of {vocabulary} logits"
    group_size = triton.next_power_of_2(math.isqrt(vocabulary // k))  # about as many groups as members of the best k
    groups = triton.cdiv(vocabulary, group_size)
    block_g, block_k = triton.next_power_of_2(groups), triton.next_power_of_2(k)
    chunk_groups = min(CHUNK // group_size, block_g)

    maxima = logits.new_empty(rows, groups, dtype=torch.float32)
    values = logits.new_empty(rows, k)
    columns = logits.new_empty(rows, k, dtype=torch.int64)
    layout = logits.stride(0), vocabulary, groups, group_size
    launcher(group_maxima_kernel, rows, triton.cdiv(groups, chunk_groups))(logits, maxima, *layout, chunk_groups)
    launcher(select_kernel, rows)(logits, maxima, values, columns, *layout, k, block_g, block_k)
    return values, columns
