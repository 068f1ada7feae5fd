"""The cutoff without a sort: a search for its bits, one hexadecimal digit in each pass over the logits.

A float's key is its bits, turned so that keys and floats have one order. For each of the 16 digits that may come
next, a pass tallies the logits at or above that key: their number for top_k, and then their odds for top_p. The
digit is the highest whose tally reaches the goal. Every chunk of a row has its own tallies, which the next pass
adds up in a fixed order, so a row's cutoff depends neither on timing nor on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.cutoff import reference
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs

SMALLEST_CHUNK, LARGEST_CHUNK = 4096, 16384
COLDEST = tl.constexpr(reference.COLDEST)
LOG2_E = tl.constexpr(1.4426950408889634)
THREADS = tl.constexpr(128)
CONTROLS = ["temperatures", "top_ks", "top_ps", "min_ps"]


@triton.jit
def from_keys(keys: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The float32 values of uint32 keys, whose leading bits are those of `dtype`. Keys below -inf give -inf."""
    negative = keys < 0x80000000
    bits = tl.where(negative, keys ^ 0xFFFFFFFF, keys ^ 0x80000000)
    if dtype == tl.float16:
        values = (bits >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif dtype == tl.bfloat16:
        values = (bits >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.float32, bitcast=True)
    return tl.where(negative & (values != values), -float("inf"), values)


@triton.jit
def found_key(
    tallies: tl.tensor,
    done: tl.tensor,
    goal: tl.tensor,
    SHARE: tl.constexpr,
    CHUNKS: tl.constexpr,
    PASSES: tl.constexpr,
) -> tl.tensor:
    """The digits that `done` passes have settled, from tallies [PASSES, CHUNKS, 16]. A SHARE is one of the total."""
    place, digit = tl.arange(0, PASSES)[:, None], tl.arange(0, 16)[None, :]
    at = (place[:, None] * CHUNKS + tl.arange(0, CHUNKS)[None, :, None]) * 16 + digit[:, None]
    sums = tl.sum(tl.load(tallies + at, place[:, None] < done, 0.0), 1)
    if SHARE:
        goal *= tl.max(tl.max(sums, 1), 0)
    digits = tl.max(tl.where((sums >= goal) & (sums > 0), digit, 0), 1).to(tl.uint32)
    return tl.sum(digits << (28 - 4 * tl.arange(0, PASSES)).to(tl.uint32), 0)


@triton.jit
def load_tile(
    logits: tl.tensor, start: tl.tensor, tile: tl.tensor, beyond: float, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """[1, THREADS, RUN]. In this shape a thread keeps 16 tallies of its own, and the loop over tiles shares nothing."""
    RUN: tl.constexpr = 128 // logits.dtype.element_ty.primitive_bitwidth
    token = start + (tile * THREADS + tl.arange(0, THREADS)[None, :, None]) * RUN + tl.arange(0, RUN)[None, None, :]
    return tl.load(logits + token, token < VOCABULARY, beyond).to(tl.float32)


@triton.jit
def chunk_maxima_kernel(
    logits: tl.tensor, maxima: tl.tensor, stride: int, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    wait_for_inputs()
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    scores = tl.load(logits + row * stride + token, token < VOCABULARY, -float("inf")).to(tl.float32)
    tl.store(maxima + row * tl.num_programs(1) + chunk, tl.max(scores, 0))


@triton.jit(do_not_specialize=["done"], do_not_specialize_on_alignment=CONTROLS)
def tally_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    maxima: tl.tensor,
    minima: tl.tensor,
    counts: tl.tensor,
    masses: tl.tensor,
    stride: int,
    done: tl.tensor,
    WEIGH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    """One pass for top_k, or with WEIGH for top_p. The first of the latter also finds each chunk's floor for min_p."""
    wait_for_inputs()
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dtype: tl.constexpr = logits.dtype.element_ty
    RUN: tl.constexpr = 128 // dtype.primitive_bitwidth  # the adjacent logits that a thread reads at once
    logits += row * stride
    counts += row * PASSES * CHUNKS * 16
    masses += row * PASSES * CHUNKS * 16
    top_k, top_p = tl.load(top_ks + row).to(tl.float32), tl.load(top_ps + row).to(tl.float32)
    chunk_largest = tl.load(maxima + row * CHUNKS + chunk)

    if WEIGH:
        largest = tl.max(tl.load(maxima + row * CHUNKS + tl.arange(0, CHUNKS)), 0)
        scale = LOG2_E / tl.maximum(tl.load(temperatures + row).to(tl.float32), COLDEST)
        if done == 0:
            min_p, lowest = tl.load(min_ps + row).to(tl.float32), -float("inf")
            if (min_p > 0) | (top_p >= 1):  # else the nucleus ends first
                lows = tl.zeros([1, THREADS, RUN], tl.float32) + largest
                for tile in tl.range(CHUNK // (THREADS * RUN), loop_unroll_factor=4):
                    scores = load_tile(logits, chunk * CHUNK, tile, float("nan"), VOCABULARY)
                    lows = tl.where(tl.exp2((scores - largest) * scale) >= min_p, tl.minimum(lows, scores), lows)
                lowest = tl.min(lows)
            tl.store(minima + row * CHUNKS + chunk, lowest)
        tallies, goal, wanted = masses, top_p, top_p < 1
    else:
        tallies, goal, wanted = counts, top_k, top_k > 0

    if wanted:
        key = found_key(tallies, done, goal, WEIGH, CHUNKS, PASSES)
        kth = tl.zeros_like(key)
        if WEIGH and top_k > 0:
            kth = found_key(counts, PASSES, top_k, False, CHUNKS, PASSES)
        digit = tl.arange(0, 16)
        keys = key + (digit.to(tl.uint32)[:, None, None] << (28 - 4 * done).to(tl.uint32))
        bounds = from_keys(tl.maximum(keys, kth), dtype)
        sums = tl.zeros([16, THREADS], tl.float32)
        # A trained model's likely tokens are few, so most chunks soon have nothing to add.
        if (chunk_largest >= from_keys(tl.maximum(key, kth), dtype)) & (chunk * CHUNK < VOCABULARY):
            for tile in tl.range(CHUNK // (THREADS * RUN), loop_unroll_factor=4):
                scores = load_tile(logits, chunk * CHUNK, tile, -float("inf"), VOCABULARY)
                reached = (scores >= bounds).to(tl.float32)  # [16, THREADS, RUN]
                if WEIGH:
                    reached *= tl.exp2((scores - largest) * scale)
                sums += tl.sum(reached, 2)
        tl.store(tallies + (done * CHUNKS + chunk) * 16 + digit, tl.sum(sums, 1))


@triton.jit(do_not_specialize_on_alignment=CONTROLS[1:3])
def cutoff_kernel(
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    minima: tl.tensor,
    counts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    DTYPE: tl.constexpr,
    CHUNKS: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    top_k, top_p = tl.load(top_ks + row).to(tl.float32), tl.load(top_ps + row).to(tl.float32)
    at = row * PASSES * CHUNKS * 16
    kth = found_key(counts + at, tl.where(top_k > 0, PASSES, 0), top_k, False, CHUNKS, PASSES)
    nucleus = found_key(masses + at, tl.where(top_p < 1, PASSES, 0), top_p, True, CHUNKS, PASSES)
    lowest = tl.min(tl.load(minima + row * CHUNKS + tl.arange(0, CHUNKS)), 0)
    tl.store(out + row, tl.maximum(from_keys(tl.maximum(kth, nucleus), DTYPE), lowest))


def cutoff(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    logits = dense_rows(logits)
    rows, vocabulary = logits.shape
    chunk = min(LARGEST_CHUNK, max(SMALLEST_CHUNK, triton.next_power_of_2(vocabulary) // 16))
    chunks, passes = triton.next_power_of_2(triton.cdiv(vocabulary, chunk)), 2 * logits.itemsize
    controls = [control.contiguous() for control in (temperature, top_k, top_p, min_p)]
    maxima, minima = (logits.new_empty(rows, chunks, dtype=torch.float32) for _ in range(2))
    counts, masses = (maxima.new_empty(rows, passes, chunks, 16) for _ in range(2))
    out, stride = maxima.new_empty(rows), logits.stride(0)

    launcher(chunk_maxima_kernel, rows, chunks)(logits, maxima, stride, vocabulary, chunk, num_warps=8)
    tensors, sizes = (logits, *controls, maxima, minima, counts, masses), (vocabulary, chunk, chunks, passes)
    for weigh in (False, True):
        for done in range(passes):
            launcher(tally_kernel, rows, chunks)(*tensors, stride, done, weigh, *sizes)
    dtype = getattr(tl, str(logits.dtype).removeprefix("torch."))
    launcher(cutoff_kernel, rows)(*controls[1:3], minima, counts, masses, out, dtype, chunks, passes)
    return out
