import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.causal_conv.kernel import causal_conv
from specdec.ops.delta import FLUSH_AFTER, Convolution, DeltaInputs, Ring
from specdec.ops.delta_kernel import input_arguments, inverse_norm, log_decay
from specdec.ops.launch import launcher, wait_for_inputs

COLUMNS, WARPS = 32, 4  # of one program; more columns of the state spill registers
SMALLEST_DOT = 16


@triton.jit
def key_dot(keys: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + keys @ x, for float32 x. BF16 keys are exact as they are, and meet x in two parts of their type."""
    if keys.dtype == tl.bfloat16:
        high = x.to(tl.bfloat16)
        return tl.dot(keys, high, tl.dot(keys, (x - high.to(tl.float32)).to(tl.bfloat16), total))
    else:
        return tl.dot(keys.to(tl.float32), x, total, input_precision="tf32x3")


@triton.jit
def gram(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.dot(x, tl.trans(y), input_precision="tf32x3")


@triton.jit
def invert(lower: tl.tensor, t: tl.tensor, s: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The inverse of I + lower, by joining diagonal blocks in pairs. A power series would cancel for similar keys."""
    inverse = tl.where(t == s, 1.0, 0.0) - tl.where((t ^ s) == 1, lower, 0.0)
    for level in tl.static_range(1, LEVELS):
        corner = tl.dot(tl.where((t ^ s) >> level == 1, lower, 0.0), inverse, input_precision="tf32x3")
        inverse -= tl.dot(inverse, corner, input_precision="tf32x3")
    return inverse


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["a", "b", "slots", "starts"])
def replay_verify_kernel(
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    qkv_stride: int,
    a_stride: int,
    b_stride: int,
    checkpoint: tl.tensor,
    keys: tl.tensor,
    updates: tl.tensor,
    totals: tl.tensor,
    folded: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    ancestors: tl.tensor,
    out: tl.tensor,
    width: int,
    SIZE: tl.constexpr,
    FLUSH_AFTER: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_J: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    wait_for_inputs()
    part, head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    key_head, slot, start = head // (HEADS // KEY_HEADS), tl.load(slots + row), tl.load(starts + row).to(tl.int32)
    dim, column = tl.arange(0, BLOCK_K), part * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    tile, in_tile = (
        checkpoint + ((slot * HEADS + head) * K + dim[:, None]) * V + column,
        (dim[:, None] < K) & (column < V),
    )
    state = tl.load(tile, in_tile, 0.0)
    keys += (slot * KEY_HEADS + key_head) * SIZE * K
    updates += (slot * HEADS + head) * SIZE * V
    totals += (slot * HEADS + head) * SIZE

    first = tl.load(folded + slot).to(tl.int32)
    index = first + tl.arange(0, BLOCK_J)
    entry, live = index % SIZE, index < start
    total = tl.load(totals + (start + SIZE - 1) % SIZE, start > first, 0.0)
    old_keys = tl.load(keys + entry[:, None] * K + dim[None, :], live[:, None] & (dim[None, :] < K), 0.0)
    old_updates = tl.load(updates + entry[:, None] * V + column, live[:, None] & (column < V), 0.0).to(tl.float32)
    weights = tl.exp(total - tl.load(totals + entry, live, 0.0))

    step = tl.arange(0, BLOCK_T)
    t, s, token, present = step[:, None], step[None, :], row * width + step, step < width
    lines, in_keys, in_values = (
        qkv + token[:, None] * qkv_stride,
        (t < width) & (dim[None, :] < K),
        (t < width) & (column < V),
    )
    q = tl.load(lines + key_head * K + dim[None, :], in_keys, 0.0)
    k = tl.load(lines + (KEY_HEADS + key_head) * K + dim[None, :], in_keys, 0.0)
    v = tl.load(lines + 2 * KEY_HEADS * K + head * V + column, in_values, 0.0).to(tl.float32)
    beta = tl.sigmoid(tl.load(b + token * b_stride + head, present, 0.0).to(tl.float32))[:, None]
    g = log_decay(tl.load(a + token * a_stride + head, present, 0.0), tl.load(a_log + head), tl.load(dt_bias + head))
    if ancestors is None:
        mask = (s <= t) & (t < width)
    else:
        mask = (tl.load(ancestors + token, present, 0)[:, None] >> s) & 1 == 1

    sums = tl.sum(tl.where(mask, g[None, :], 0.0), 1)
    q_scale, k_scale = inverse_norm(q, 1)[:, None] * K**-0.5, inverse_norm(k, 1)
    decay = tl.exp(tl.where(mask, sums[:, None] - sums[None, :], -float("inf"))) * k_scale[None, :]
    inverse = invert(tl.where(s < t, beta * k_scale[:, None] * decay * gram(k, k), 0.0), t, s, LEVELS)
    scores = q_scale * decay * gram(q, k)

    state = key_dot(tl.trans(old_keys), weights[:, None] * old_updates, tl.exp(total) * state)
    flushes = start - first > FLUSH_AFTER
    if flushes:
        tl.store(tile, state, in_tile)
    zeros, carried = tl.zeros([BLOCK_T, BLOCK_V], tl.float32), tl.exp(sums)[:, None]
    u = tl.dot(inverse, beta * (v - carried * k_scale[:, None] * key_dot(k, state, zeros)), input_precision="tf32x3")
    o = tl.dot(scores, u, carried * q_scale * key_dot(q, state, zeros), input_precision="tf32x3")
    tl.store(out + (token[:, None] * HEADS + head) * V + column, o, in_values)

    fresh = (start + step) % SIZE
    tl.store(updates + fresh[:, None] * V + column, u * k_scale[:, None], in_values)
    if part == 0:
        tl.store(totals + fresh, tl.where(flushes, 0.0, total) + sums, present)
        if head % (HEADS // KEY_HEADS) == 0:
            tl.store(keys + fresh[:, None] * K + dim[None, :], k, in_keys)


def replay_verify(inputs: DeltaInputs, ring: Ring, batch: Batch, convolution: Convolution | None = None) -> Tensor:
    if convolution is not None:
        inputs = inputs._replace(qkv=causal_conv(inputs.qkv, *convolution, batch))
    _, heads, key_dim, value_dim = ring.checkpoint.shape
    out = inputs.qkv.new_empty(len(inputs.qkv), heads, value_dim)
    extents = batch.width, FLUSH_AFTER + ring.window, key_dim, min(value_dim, COLUMNS)
    blocks = [max(SMALLEST_DOT, triton.next_power_of_2(extent)) for extent in extents]
    rows = batch.slots, batch.starts, None if batch.ancestors is None else batch.ancestors.contiguous()
    sizes = ring.size, FLUSH_AFTER, inputs.shape.key_heads, heads, key_dim, value_dim, (batch.width - 1).bit_length()
    launcher(replay_verify_kernel, triton.cdiv(value_dim, blocks[-1]), heads, len(batch.slots))(
        *input_arguments(inputs), *ring, *rows, out, batch.width, *sizes, *blocks, num_warps=WARPS
    )
    return out
