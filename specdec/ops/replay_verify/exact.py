"""The delta rule token by token in float32, so that a state does not depend on the passes that led to it.

Prompts, chains and trees share one compiled kernel, and so one order of its sums. It uses a `Ring` in its own way:
`totals` holds each token's decay as a factor, `updates` is float32, and every step updates the checkpoint.
"""

import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.causal_conv.kernel import causal_conv
from specdec.ops.delta import Convolution, DeltaInputs, Ring
from specdec.ops.delta_kernel import input_arguments, inverse_norm, log_decay
from specdec.ops.launch import launcher, wait_for_inputs

COLUMNS = 32  # of the state, in one program; it has one warp, whose sums wait for no other


@triton.jit
def load_entry(
    keys: tl.tensor,
    updates: tl.tensor,
    decays: tl.tensor,
    entry: tl.tensor,
    dim: tl.tensor,
    column: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    k, update = tl.load(keys + entry * K + dim, dim < K, 0.0), tl.load(updates + entry * V + column, column < V, 0.0)
    return k, update, tl.load(decays + entry)


@triton.jit
def replay(state: tl.tensor, k: tl.tensor, update: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """The state after a token of the ring, rounded as it was when that token was first read."""
    return tl.fma(k.to(tl.float32)[:, None], update[None, :], state * decay)


@triton.jit
def load_token(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    token: tl.tensor,
    present: tl.tensor,
    in_keys: tl.tensor,
    in_values: tl.tensor,
    qkv_stride: int,
    a_stride: int,
    b_stride: int,
) -> tuple[tl.tensor, ...]:
    line = token * qkv_stride
    return (
        tl.load(q + line, in_keys & present, 0.0),
        tl.load(k + line, in_keys & present, 0.0),
        tl.load(v + line, in_values & present, 0.0),
        tl.load(a + token * a_stride, present, 0.0),
        tl.load(b + token * b_stride, present, 0.0),
    )


@triton.jit(
    do_not_specialize=["is_prefill", "is_tree"],
    do_not_specialize_on_alignment=["a", "b", "slots", "starts", "offsets", "ancestors"],
)
def exact_scan_kernel(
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
    decays: tl.tensor,
    folded: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    ancestors: tl.tensor,
    out: tl.tensor,
    is_prefill: int,
    is_tree: int,
    SIZE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    wait_for_inputs()
    head, row = tl.program_id(1), tl.program_id(2)
    key_head, slot, start = head // (HEADS // KEY_HEADS), tl.load(slots + row), tl.load(starts + row).to(tl.int32)
    offset = tl.load(offsets + row)
    count = (tl.load(offsets + row + 1) - offset).to(tl.int32)
    dim, column = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    tile = checkpoint + (slot * HEADS + head) * (K * V) + dim[:, None] * V + column[None, :]
    in_tile = (dim < K)[:, None] & (column < V)[None, :]
    keys += (slot * KEY_HEADS + key_head) * SIZE * K
    updates += (slot * HEADS + head) * SIZE * V
    decays += (slot * HEADS + head) * SIZE

    # Both loops load a turn ahead. They only load, since a sum outside its loop might be compiled to another order.
    rate, bias = tl.load(a_log + head), tl.load(dt_bias + head)
    q_at, v_at = qkv + key_head * K + dim, qkv + 2 * KEY_HEADS * K + head * V + column
    sources = q_at, q_at + KEY_HEADS * K, v_at, a + head, b + head
    layout = dim < K, column < V, qkv_stride, a_stride, b_stride
    next_token = load_token(*sources, offset, count > 0, *layout)

    state = tl.load(tile, in_tile & (start > 0), 0.0)
    if is_prefill == 0:
        first = tl.load(folded + slot).to(tl.int32)
        next_entry = load_entry(keys, updates, decays, first % SIZE, dim, column, K, V)
        for index in range(first, start):
            this_entry = next_entry
            next_entry = load_entry(keys, updates, decays, (index + 1) % SIZE, dim, column, K, V)
            state = replay(state, *this_entry)
        tl.store(tile, state, in_tile)

    held = tl.zeros_like(offset)  # the nodes that `state` has read, as bits
    for step in range(count):
        token = offset + step
        if is_tree != 0:
            path = tl.load(ancestors + token)
            if path != held | (path >> step << step):  # this node does not follow the last one
                tl.debug_barrier()  # other threads wrote what is read here
                state = tl.load(tile, in_tile, 0.0)
                for node in range(step):
                    if (path >> node) & 1 == 1:
                        earlier = load_entry(keys, updates, decays, (start + node) % SIZE, dim, column, K, V)
                        state = replay(state, *earlier)
            held = path

        q, k, v, own_a, own_b = next_token
        next_token = load_token(*sources, token + 1, step + 1 < count, *layout)
        q, k, v = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
        beta, decay = tl.sigmoid(own_b.to(tl.float32)), tl.exp(log_decay(own_a, rate, bias))
        q_scale, k_scale = inverse_norm(q, 0) * K**-0.5, inverse_norm(k, 0)
        state *= decay
        update = beta * (v - k_scale * tl.sum(k[:, None] * state, 0)) * k_scale
        state = tl.fma(k[:, None], update[None, :], state)
        tl.store(out + (token * HEADS + head) * V + column, q_scale * tl.sum(q[:, None] * state, 0), column < V)
        if is_prefill == 0:  # programs that share a key or a decay all write it, since each may read it back
            entry = (start + step) % SIZE
            tl.store(keys + entry * K + dim, k, dim < K)
            tl.store(updates + entry * V + column, update, column < V)
            tl.store(decays + entry, decay)
    if is_prefill != 0:
        tl.store(tile, state, in_tile)


def replay_verify(inputs: DeltaInputs, ring: Ring, batch: Batch, convolution: Convolution | None = None) -> Tensor:
    """It takes a prefill too, and leaves that in the checkpoint. The caller moves `ring.folded`."""
    if convolution is not None:
        inputs = inputs._replace(qkv=causal_conv(inputs.qkv, *convolution, batch))
    _, heads, key_dim, value_dim = ring.checkpoint.shape
    out = inputs.qkv.new_empty(len(inputs.qkv), heads, value_dim)
    is_tree = batch.ancestors is not None
    ancestors = batch.slots if batch.ancestors is None else batch.ancestors  # None would compile a second kernel
    rows = [x.contiguous() for x in (batch.slots, batch.starts, batch.offsets, ancestors)]
    sizes = ring.size, inputs.shape.key_heads, heads, key_dim, value_dim, triton.next_power_of_2(key_dim), COLUMNS
    launcher(exact_scan_kernel, triton.cdiv(value_dim, COLUMNS), heads, len(batch.slots), fuses=False)(
        *input_arguments(inputs), *ring, *rows, out, int(batch.is_prefill), int(is_tree), *sizes, num_warps=1
    )
    return out
