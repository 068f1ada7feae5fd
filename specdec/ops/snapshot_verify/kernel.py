import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.delta import DeltaInputs
from specdec.ops.delta_kernel import input_arguments, inverse_norm, log_decay
from specdec.ops.launch import launcher, wait_for_inputs

COLUMNS = 32  # of the state, in one program


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["a", "b", "slots", "starts"])
def snapshot_verify_kernel(
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    qkv_stride: int,
    a_stride: int,
    b_stride: int,
    snapshots: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    width: int,
    WINDOW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    wait_for_inputs()
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    key_head = head // (HEADS // KEY_HEADS)
    dim, column = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    present = (dim < K)[:, None] & (column < V)[None, :]
    tiles = snapshots + (tl.load(slots + row) * WINDOW * HEADS + head) * K * V + dim[:, None] * V + column[None, :]
    start = tl.load(starts + row)
    state = tl.load(tiles + start % WINDOW * HEADS * K * V, present, 0.0)
    for step in range(width):
        token = row * width + step
        line = qkv + token * qkv_stride
        q = tl.load(line + key_head * K + dim, dim < K, 0.0).to(tl.float32)
        k = tl.load(line + (KEY_HEADS + key_head) * K + dim, dim < K, 0.0).to(tl.float32)
        v = tl.load(line + 2 * KEY_HEADS * K + head * V + column, column < V, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
        g = log_decay(tl.load(a + token * a_stride + head), tl.load(a_log + head), tl.load(dt_bias + head))
        q, k = q * inverse_norm(q, 0) * K**-0.5, k * inverse_norm(k, 0)
        state *= tl.exp(g)
        state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]
        tl.store(out + (token * HEADS + head) * V + column, tl.sum(q[:, None] * state, 0), column < V)
        tl.store(tiles + (start + step + 1) % WINDOW * HEADS * K * V, state, present)


def snapshot_verify(inputs: DeltaInputs, snapshots: Tensor, batch: Batch) -> Tensor:
    _, window, heads, key_dim, value_dim = snapshots.shape
    out = inputs.qkv.new_empty(len(inputs.qkv), heads, value_dim)
    sizes = window, inputs.shape.key_heads, heads, key_dim, value_dim, triton.next_power_of_2(key_dim), COLUMNS
    launcher(snapshot_verify_kernel, triton.cdiv(value_dim, COLUMNS), heads, len(batch.slots))(
        *input_arguments(inputs), snapshots, batch.slots, batch.starts, out, batch.width, *sizes
    )
    return out
