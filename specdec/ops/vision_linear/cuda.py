"""Launches kernel.cu for BF16 on Hopper, and leaves the rest to the Triton kernel."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from specdec.ops import nvrtc
from specdec.ops.card import card_of
from specdec.ops.linear.cuda import can_copy, serves
from specdec.ops.linear.tiling import LINE, MOST_SHARED_BYTES, instruction
from specdec.ops.vision_linear import kernel

ROWS = 128  # of a tile
WIDTHS = (192, 128, 64)  # its channels
CLUSTER = 2  # blocks that share their weights
THREADS = 384


def vision_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False, add_to: Tensor | None = None
) -> Tensor:
    rows, (channels, depth) = len(x), weight.shape
    if not (x.dtype == torch.bfloat16 and channels % 8 == 0 and can_copy(x) and can_copy(weight) and serves(x.device)):
        return kernel.vision_linear(x, weight, bias, gelu, add_to)
    out = x.new_empty(rows, channels) if add_to is None else add_to
    assert out.is_contiguous()
    clusters = card_of(x.device).processors // CLUSTER
    width = choose_width(rows, channels, clusters)
    maps = nvrtc.tensor_map(x, ROWS), nvrtc.tensor_map(weight, width // CLUSTER)
    launch = load(source(width, gelu, add_to is not None), x.device)
    launch((CLUSTER * clusters, 1, 1), [bias, out, rows, channels, -(-depth * x.itemsize // LINE)], maps)
    return out


def choose_width(rows: int, channels: int, clusters: int) -> int:
    """That with which the busiest block ends soonest. It changes no sum. A narrow tile reads x more often."""

    def cost(width: int) -> int:
        tiles = -(-rows // (CLUSTER * ROWS)) * -(-channels // width)
        return -(-tiles // clusters) * (width + 24)

    return min(WIDTHS, key=cost)


@cache
def source(width: int, gelu: bool, adds: bool) -> str:
    definitions = {
        "ROWS": ROWS,
        "CHANNELS": width,
        "CLUSTER": CLUSTER,
        "GELU": int(gelu),
        "ADDS": int(adds),
        "STAGES": (MOST_SHARED_BYTES // LINE - 8 * 17) // (ROWS + width),  # beside the results and the barriers
        "SHARED_BYTES": MOST_SHARED_BYTES,
        "WGMMA(sums, a, b)": instruction("bf16", width),
    }
    return nvrtc.assemble(definitions, [*nvrtc.HOPPER_HEADERS, Path(__file__).with_name("kernel.cu")])


@cache
def load(source: str, device: torch.device) -> nvrtc.Kernel:
    return nvrtc.Kernel(nvrtc.build(source, "sm_90a"), "vision_linear", THREADS, MOST_SHARED_BYTES, device, early=True)
