import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.delta import MAX_WINDOW
from specdec.ops.launch import dense_rows, launcher, wait_for_inputs

TOKENS, CHANNELS = 16, 128  # of one program


@triton.jit
def step_back(path: tl.tensor, step: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """The node STEPS before `step`, whose ancestors are the bits of `path`. Before the anchor come -1, -2 and so on."""
    for _ in tl.static_range(STEPS):
        path &= (tl.full(step.shape, 1, tl.int64) << tl.maximum(step, 0).to(tl.int64)) - 1
        highest = (path.to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023  # the float's exponent
        step = tl.where(step > 0, highest, step - 1)
    return step


@triton.jit(do_not_specialize_on_alignment=["slots", "starts", "offsets"])
def causal_conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    ancestors: tl.tensor,
    x_stride: int,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    ONE_TILE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    wait_for_inputs()
    tile, row = tl.program_id(1), tl.program_id(2)
    channel = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    begin, start = tl.load(offsets + row), tl.load(starts + row).to(tl.int32)
    length = (tl.load(offsets + row + 1) - begin).to(tl.int32)
    inputs, past = x + begin * x_stride + channel, history + tl.load(slots + row) * SIZE * WIDTH + channel
    step = tile * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    present = (step < length) & (channel < WIDTH)

    if ancestors is not None:
        node = tl.arange(0, BLOCK_T)
        path = tl.load(ancestors + begin + node, node < length, 1)
    total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for tap in tl.static_range(TAPS):
        source = step - (TAPS - 1 - tap)
        if ancestors is not None:
            source = step_back(path, node, TAPS - 1 - tap)[:, None]
        values = tl.load(inputs + source.to(tl.int64) * x_stride, present & (source >= 0), 0.0).to(tl.float32)
        if tap < TAPS - 1:
            earlier = present & (source < 0) & (start + source >= 0)
            values += tl.load(past + (start + source) % SIZE * WIDTH, earlier, 0.0).to(tl.float32)
        total += values * tl.load(weight + channel * TAPS + tap, channel < WIDTH, 0.0).to(tl.float32)
    tl.store(out + (begin + step) * WIDTH + channel, total * tl.sigmoid(total), present)

    # Only a row's first tile reads the history, so it alone can know when the history may be overwritten.
    tl.debug_barrier()
    if ONE_TILE:
        tl.store(past + (start + step) % SIZE * WIDTH, values, present & (step >= length - SIZE))
    elif tile == 0:
        for first in range(tl.maximum(length - SIZE, 0), length, BLOCK_T):
            recent = first + tl.arange(0, BLOCK_T)[:, None]
            wanted = (recent < length) & (channel < WIDTH)
            kept = tl.load(inputs + recent.to(tl.int64) * x_stride, wanted)
            tl.store(past + (start + recent) % SIZE * WIDTH, kept, wanted)


def causal_conv(x: Tensor, weight: Tensor, history: Tensor, batch: Batch) -> Tensor:
    x, (channels, taps) = dense_rows(x), weight.shape
    out, tokens = x.new_empty(x.shape), max(TOKENS, triton.next_power_of_2(taps))
    if (ancestors := batch.ancestors) is not None:  # any node may read the history, so they share a tile
        assert batch.width <= MAX_WINDOW, "a float64 holds the ancestors exactly"
        ancestors, tokens = ancestors.contiguous(), max(tokens, triton.next_power_of_2(batch.width))
    sizes = channels, taps, history.shape[1], batch.width <= tokens, tokens, CHANNELS
    rows = batch.slots, batch.starts, batch.offsets, ancestors
    grid = triton.cdiv(channels, CHANNELS), triton.cdiv(batch.width, tokens), len(batch.slots)
    launcher(causal_conv_kernel, *grid)(x, weight.contiguous(), history, out, *rows, x.stride(0), *sizes)
    return out
