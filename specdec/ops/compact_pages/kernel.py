import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.launch import launcher, wait_for_inputs

CHANNELS = 256  # of one program


@triton.jit
def move_entries(
    entries: tl.tensor, sources: tl.tensor, places: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Of entries [?, WIDTH], copy `channel` from each of `sources` to its place, if that is another."""
    moves = (sources != places)[:, None] & (channel < WIDTH)[None, :]
    moved = tl.load(entries + sources[:, None] * WIDTH + channel[None, :], moves)
    tl.debug_barrier()  # one node's place may be where another comes from
    tl.store(entries + places[:, None] * WIDTH + channel[None, :], moved, moves)


@triton.jit(do_not_specialize=["cell_count", "width", "longest"])
def compact_pages_kernel(
    cache: tl.tensor,
    cells: tl.tensor,
    nodes: tl.tensor,
    cell_count: int,
    width: int,
    longest: int,
    WIDTH: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, layer, place = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_P)
    node = tl.load(nodes + row * longest + place, place < longest, 0)
    sources, places = (
        tl.load(cells + node, place < longest, 0),
        tl.load(cells + row * width + place, place < longest, 0),
    )
    channel = tl.program_id(2) * BLOCK_C + tl.arange(0, BLOCK_C)
    move_entries(cache + layer * cell_count * WIDTH, sources, places, channel, WIDTH)


def compact_pages(cache: Tensor, batch: Batch, nodes: Tensor) -> None:
    assert cache.is_contiguous(), "the cache is dense"
    (layers, cells, heads, dim), (rows, longest) = cache.shape, nodes.shape
    block_p = max(16, triton.next_power_of_2(longest))
    launcher(compact_pages_kernel, rows, layers, triton.cdiv(heads * dim, CHANNELS))(
        cache,
        batch.cells,
        nodes.contiguous(),
        cells,
        batch.width,
        longest,
        heads * dim,
        block_p,
        CHANNELS,
        num_warps=block_p // 4,
    )
