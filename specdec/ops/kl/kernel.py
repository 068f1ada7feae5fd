import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.launch import launcher

CHUNK = 4096
WARPS = 8
ABSENT = tl.constexpr(-1e30)  # finite, so that the difference of two is no NaN


@triton.jit
def load_pair(
    logits: tl.tensor, teacher: tl.tensor, offsets: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    inside = token < VOCABULARY
    shift = tl.where(inside, 0.0, ABSENT)
    if offsets is not None:
        shift += tl.load(offsets + token, inside, 0).to(tl.float32)
    ours, theirs = tl.load(logits + token, inside, 0), tl.load(teacher + token, inside, 0)
    return ours.to(tl.float32) + shift, theirs.to(tl.float32) + shift


@triton.jit(do_not_specialize_on_alignment=["labels"])
def kl_kernel(
    logits: tl.tensor,
    teacher: tl.tensor,
    labels: tl.tensor,
    offsets: tl.tensor,
    losses: tl.tensor,
    cross_entropies: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    teacher += row * VOCABULARY
    label_logit, _ = load_pair(logits, teacher, offsets, tl.load(labels + row), VOCABULARY)

    # q is the drafter's and p the teacher's. `gap` sums their logits' difference, weighted as `p_total` is.
    q_peak, p_peak = tl.full([], ABSENT, tl.float32), tl.full([], ABSENT, tl.float32)
    q_total, p_total, gap = tl.zeros([], tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        q, p = load_pair(logits, teacher, offsets, first + tl.arange(0, BLOCK), VOCABULARY)
        new_q_peak, new_p_peak = tl.maximum(q_peak, tl.max(q, 0)), tl.maximum(p_peak, tl.max(p, 0))
        weights, fading = tl.exp(p - new_p_peak), tl.exp(p_peak - new_p_peak)
        q_total = q_total * tl.exp(q_peak - new_q_peak) + tl.sum(tl.exp(q - new_q_peak), 0)
        p_total = p_total * fading + tl.sum(weights, 0)
        gap = gap * fading + tl.sum(weights * (p - q), 0)
        q_peak, p_peak = new_q_peak, new_p_peak
    q_norm, p_norm = q_peak + tl.log(q_total), p_peak + tl.log(p_total)
    tl.store(losses + row, gap / p_total - p_norm + q_norm)
    tl.store(cross_entropies + row, q_norm - label_logit)

    tl.debug_barrier()  # the label's logit is read by other threads than the one that overwrites it
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        q, p = load_pair(logits, teacher, offsets, token, VOCABULARY)
        tl.store(logits + token, tl.exp(q - q_norm) - tl.exp(p - p_norm), token < VOCABULARY)


def kl(logits: Tensor, teacher: Tensor, labels: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    assert logits.is_contiguous(), "the gradient is written in place"
    rows, vocabulary = logits.shape
    losses, cross_entropies = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    block = min(CHUNK, triton.next_power_of_2(vocabulary))
    launcher(kl_kernel, rows, early=False)(
        logits,
        teacher.contiguous(),
        labels.contiguous(),
        offsets,
        losses,
        cross_entropies,
        vocabulary,
        block,
        num_warps=WARPS,
    )
    return losses, cross_entropies
