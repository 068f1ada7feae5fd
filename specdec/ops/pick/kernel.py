"""An argmax in two stages, chunks of the vocabulary and then their winners, so that one row fills the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.card import card_of
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs
from specdec.ops.pick.noise_kernel import gumbel
from specdec.ops.ranking import UNRANKED, to_columns, to_ranks

CHUNK = 4096
# The noise would take more registers, and leave too few greedy programs to keep the memory busy. Other cards than
# Hopper, and Triton from 3.9 on, meet this limit only by spilling.
REGISTERS = 80 if [int(part) for part in triton.__version__.split(".")[:2]] < [3, 9] else None


@triton.jit(do_not_specialize_on_alignment=["temperatures", "seeds", "indices", "cutoffs"])
def chunk_winners_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    indices: tl.tensor,
    cutoffs: tl.tensor,
    winners: tl.tensor,
    stride: int,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = chunk * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * stride + token, token < VOCABULARY, -float("inf")).to(tl.float32)
    temperature = tl.load(temperatures + row).to(tl.float32)
    cutoff = -float("inf") if cutoffs is None else tl.load(cutoffs + row).to(tl.float32)
    best = tl.max(scores, 0)
    if temperature != 0:
        if best < cutoff:  # as in most chunks of a trained model's logits, which so need no noise
            best = -float("inf")
        else:
            noise = gumbel(tl.load(seeds + row), tl.load(indices + row), token)
            scores = tl.where(scores < cutoff, -float("inf"), scores) + temperature * noise
            best = tl.max(scores, 0)
    # NaN is not below the best either, so every chunk has a winner. It precedes the places past the vocabulary.
    winner = chunk * BLOCK + tl.min(tl.where(scores < best, BLOCK, tl.arange(0, BLOCK)), 0)
    tl.store(winners + row * tl.num_programs(1) + chunk, to_ranks(best, winner, True))


@triton.jit
def row_winner_kernel(winners: tl.tensor, tokens: tl.tensor, CHUNKS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    wait_for_inputs()
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    ranks = tl.load(winners + row * CHUNKS + chunk, chunk < CHUNKS, UNRANKED)
    tl.store(tokens + row, to_columns(tl.max(ranks, 0)))


def pick(logits: Tensor, temperature: Tensor, seeds: Tensor, indices: Tensor, cutoff: Tensor | None) -> Tensor:
    logits = dense_rows(logits)
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    winners = logits.new_empty(rows, chunks, dtype=torch.int64)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    launcher(chunk_winners_kernel, rows, chunks)(
        logits,
        temperature.contiguous(),
        seeds.contiguous(),
        indices.contiguous(),
        None if cutoff is None else cutoff.contiguous(),
        winners,
        logits.stride(0),
        vocabulary,
        CHUNK,
        maxnreg=REGISTERS if card_of(logits.device).is_hopper else None,
    )
    launcher(row_winner_kernel, rows)(winners, tokens, chunks, triton.next_power_of_2(chunks), num_warps=1)
    return tokens
