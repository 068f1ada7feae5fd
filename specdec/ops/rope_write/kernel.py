"""Each token has up to three programs, for its values, keys and queries, so that none waits for another's reads."""

import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.formats_kernel import FP8_MAX, round_fp8
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, present: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.float8e4nv:
        x = round_fp8(tl.clamp(x.to(tl.float32), -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL))
    tl.store(pointers, x, present)


@triton.jit
def rotate_heads(
    source: tl.tensor,
    destination: tl.tensor,
    rotation: tl.tensor,
    norm: tl.tensor,
    head_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head, channel = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    present, turns, leads = (head < HEADS) & (channel < DIM), channel < 2 * HALF, channel < HALF
    partner = (channel + HALF) % (2 * HALF)  # not by `where`, after which Triton 3.9 loads one channel at a time
    angle = channel - tl.where(leads, 0, HALF)
    own = tl.load(source + head * head_stride + channel, present, 0.0).to(tl.float32)
    other = tl.load(source + head * head_stride + partner, present & turns, 0.0).to(tl.float32)
    cos = tl.load(rotation + angle, turns, 1.0).to(tl.float32)
    sin = tl.load(rotation + HALF + angle, turns, 0.0).to(tl.float32)
    if norm is not None:
        own_gain = tl.load(norm + channel, channel < DIM, 0.0).to(tl.float32)
        other_gain = tl.load(norm + partner, turns, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
        own, other = own * scale * own_gain, other * scale * other_gain
    store(destination + head * DIM + channel, own * cos + other * tl.where(leads, -sin, sin), present)


@triton.jit(do_not_specialize_on_alignment=["cells"])
def rope_write_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    rotation: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cells: tl.tensor,
    out: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    k_stride: int,
    k_head_stride: int,
    v_stride: int,
    v_head_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rotation += token * (2 * HALF)
    in_cache = tl.load(cells + token).to(tl.int64) * (KV_HEADS * DIM)
    if part == 0:
        head, channel = tl.arange(0, BLOCK_KV)[:, None], tl.arange(0, BLOCK_D)[None, :]
        present = (head < KV_HEADS) & (channel < DIM)
        value = tl.load(v + token * v_stride + head * v_head_stride + channel, present)
        store(values + in_cache + head * DIM + channel, value, present)
    elif part == 1:
        key, cached = k + token * k_stride, keys + in_cache
        rotate_heads(key, cached, rotation, k_norm, k_head_stride, eps, KV_HEADS, DIM, HALF, BLOCK_KV, BLOCK_D)
    else:
        query, rotated = q + token * q_stride, out + token * (HEADS * DIM)
        rotate_heads(query, rotated, rotation, q_norm, q_head_stride, eps, HEADS, DIM, HALF, BLOCK_Q, BLOCK_D)


def rope_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    keys: Tensor,
    values: Tensor,
    cells: Tensor,
) -> Tensor:
    assert keys.is_contiguous() and values.is_contiguous(), "the cache is dense"
    q, k, v = dense_rows(q), dense_rows(k), dense_rows(v)
    tokens, heads, dim = q.shape
    kv_heads = k.shape[1]
    out = q.new_empty(tokens, heads, dim)
    launcher(rope_write_kernel, tokens, 3 if heads else 2)(
        q,
        k,
        v,
        rotation.contiguous(),
        None if q_norm is None else q_norm.contiguous(),
        None if k_norm is None else k_norm.contiguous(),
        keys,
        values,
        cells.contiguous(),
        out,
        *q.stride()[:2],
        *k.stride()[:2],
        *v.stride()[:2],
        eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        HALF=rotation.shape[1] // 2,
        BLOCK_Q=triton.next_power_of_2(max(heads, 1)),
        BLOCK_KV=triton.next_power_of_2(kv_heads),
        BLOCK_D=triton.next_power_of_2(dim),
    )
    return out
