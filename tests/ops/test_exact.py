"""The exact kernels' order of summation. In float32, whose last bits show any change of it."""

import random
import re

import pytest
import torch
from ops.cases import assert_close, paged_inputs
from ops.compiling import fits, kernels_of
from ops.delta_cases import delta_inputs, random_trees, recurrence, rows_batch, take

from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import ScanCache
from specdec.ops import nvrtc
from specdec.ops.attention import exact
from specdec.ops.attention.exact_tree import path_cells
from specdec.ops.batch import Batch, lineage, locate
from specdec.ops.card import HOPPER
from specdec.ops.delta import DeltaShape
from specdec.ops.linear.tiling import MOST_SHARED_BYTES, PersistentTiling, choose_tiling
from specdec.ops.table import exact_ops, load_ops

pytestmark = pytest.mark.usefixtures("ordered_products")

OPS, REFERENCES = exact_ops(load_ops("triton")), load_ops("reference")
CACHED, NEW = 310, 24  # with first splits of 32 keys, those of 64 begin at 256 and at 320


class Sequence:
    """The last NEW tokens of a sequence, read in any pass."""

    def __init__(self, window, device):
        self.q, self.keys, self.values, self.batch = paged_inputs([(CACHED, NEW)], 2, 1, 8, 64, torch.float32, device)
        self.gate, self.window, self.device = torch.randn(NEW, 2, 8, device=device), window, device

    def whole(self, ops=OPS):
        return ops.attention(self.q, self.keys, self.values, self.batch, True, self.window, self.gate)

    def chains(self, *spans):
        """One row for each (first token, count). Returns the tokens too."""
        tokens = torch.cat([first + torch.arange(count) for first, count in spans]).to(self.device)
        firsts, counts = zip(*spans)
        batch = rows_batch([int(self.batch.slots)] * len(spans), [CACHED + at for at in firsts], counts, self.device)
        batch.indices, batch.page_table, batch.page_size = CACHED + tokens, self.batch.page_table, 64
        return tokens, OPS.attention(
            self.q[tokens], self.keys, self.values, batch, True, self.window, self.gate[tokens]
        )

    def tree(self, first, width):
        """The last node's path holds the sequence's tokens, and the other nodes noise."""
        ancestors, table = random_trees(1, width).to(self.device), (self.batch.page_table, 64)
        depths, path = lineage(ancestors)[0].sum(1) - 1, lineage(ancestors)[0, -1].nonzero()[:, 0]
        starts, offsets = (torch.tensor(x, device=self.device) for x in ([CACHED + first], [0, width]))
        cells = locate(*table, self.batch.slots, starts + torch.arange(width, device=self.device))
        batch = Batch(
            self.batch.slots, starts, offsets, width, starts + depths, depths, cells, *table, False, ancestors
        )
        keys, values, tokens = self.keys.clone(), self.values.clone(), first + depths
        for moved, cache in ((keys, self.keys), (values, self.values)):
            moved[cells] = torch.randn_like(moved[cells])
            moved[cells[path]] = cache[cells[: len(path)]]
        out = OPS.attention(self.q[tokens], keys, values, batch, True, self.window, self.gate[tokens])
        return tokens[path], out[path]


@pytest.fixture
def short_splits(monkeypatch):
    monkeypatch.setattr(exact, "first_split_keys", lambda dim: 32)


@pytest.mark.parametrize("window", [None, 45])
def test_attention_is_the_same_in_a_prompt_a_step_a_chain_and_a_tree(window, device, short_splits, monkeypatch):
    sequence = Sequence(window, device)
    with monkeypatch.context() as patch:
        patch.setattr(exact, "needs_no_splits", lambda *_: True)
        expected = sequence.whole()
    assert_close(expected, sequence.whole(REFERENCES))
    for tokens, out in (sequence.chains((10, 1), (7, 5)), sequence.tree(8, 8), sequence.tree(10, 3)):
        assert len(tokens) > 1 and torch.equal(out, expected[tokens])


def test_a_trees_paths_are_those_of_the_reference(device):
    batch = rows_batch([1, 0], [70, 3], [9, 9], device)
    batch.ancestors, batch.cells = random_trees(2, 9).to(device), torch.randperm(18, device=device)
    batch.indices = (batch.starts[:, None] + lineage(batch.ancestors).sum(2) - 1).flatten()
    assert torch.equal(path_cells(batch), batch.path_cells)


def test_attention_changes_if_the_splits_move(device, short_splits, monkeypatch):
    sequence = Sequence(None, device)
    _, expected = sequence.chains((9, 2))
    monkeypatch.setattr(exact, "first_split_keys", lambda dim: 64)
    _, out = sequence.chains((9, 2))
    assert_close(out, expected)
    assert not torch.equal(out, expected)


@pytest.mark.parametrize("dim", [64, 80, 128, 256, 512])
@pytest.mark.parametrize("size", [2, 4])
def test_every_width_has_the_same_tile_of_keys(dim, size):
    assert len({exact.exact_launch(queries, dim, size, HOPPER).keys for queries in (1, 17, 256, 257, 10**5)}) == 1


def test_a_scan_is_the_same_in_a_prompt_a_step_a_chain_and_a_tree(device):
    shape = DeltaShape(1, 2, 8, 12)
    inputs = delta_inputs(shape, 20, torch.float32, device)
    cache = ScanCache(CacheLayout(2, 0, 0, 0, device, torch.float32), 1, shape, 8, OPS)
    for part in cache.parts:
        part.fill_(torch.nan)

    def read(slot, start, tokens, is_prefill=False, ancestors=None):
        batch = rows_batch([slot], [start], [len(tokens)], device)
        batch.is_prefill, batch.ancestors = is_prefill, ancestors
        out = (cache.prefill if is_prefill else cache.verify)(0, take(inputs, tokens), batch)
        if ancestors is not None:
            cache.compact(batch, lineage(ancestors)[0, -1].nonzero().T)
        if not is_prefill:
            cache.commit(batch)
        return out

    expected = read(0, 0, list(range(10)), is_prefill=True)
    assert_close(expected, torch.stack([out for out, _ in recurrence(take(inputs, slice(10)))]).float())
    tree = torch.tensor([[0b1, 0b11, 0b101, 0b1011, 0b10101]], device=device)
    parts = [
        read(1, 0, [0, 1], is_prefill=True),
        read(1, 2, [2], is_prefill=True),
        read(1, 3, [3, 4, 15])[:2],  # tokens from 15 on are wrong drafts
        read(1, 5, [5]),
        read(1, 6, [6, 16, 7, 17, 8], ancestors=tree)[::2],
        read(1, 9, [9]),
    ]
    assert torch.equal(torch.cat(parts), expected)


def test_a_rows_product_is_the_same_among_any_others(device):
    x, weight, bias = (torch.randn(*sizes, device=device) for sizes in ((40, 520), (24, 520), (24,)))
    expected = OPS.linear(x, weight, bias)
    assert_close(expected / 23, REFERENCES.linear(x, weight, bias) / 23)
    for rows in (slice(7, 8), slice(3, 30)):
        assert torch.equal(OPS.linear(x[rows], weight, bias), expected[rows])


def test_the_cuda_products_order_follows_from_the_weight():
    draw = random.Random(0)
    for _ in range(300):
        operands, channels = draw.choice(["bf16", "fp8"]), 4 * int(70000 ** draw.random())
        steps, processors = int(400 ** draw.random()), draw.choice([78, 114, 132])
        counts = [1, *(int(40000 ** draw.random()) for _ in range(12))]
        tilings = [choose_tiling(operands, rows, channels, steps, processors, True) for rows in counts]
        assert len({tiling.splits for tiling in tilings}) == 1
        for rows, tiling in zip(counts, tilings):
            along, across, _ = tiling.grid(rows, channels)
            if isinstance(tiling, PersistentTiling):
                assert 0 < along <= processors
            else:
                assert along // tiling.splits * tiling.tokens >= rows and across * tiling.channels >= channels
            assert tiling.steps * tiling.splits >= steps and tiling.shared_bytes <= MOST_SHARED_BYTES


def test_the_cuda_product_of_a_prompt_compiles():
    tiling = choose_tiling("bf16", 8192, 4096, 192, 132, True)
    assert isinstance(tiling, PersistentTiling) and tiling.splits == 2
    assert nvrtc.compile_cubin(tiling.source(), "sm_90a")[:4] == b"\x7fELF"


def test_the_compiler_keeps_one_order_for_every_kind_of_pass():
    kernels = [kernel for kernel in kernels_of("ops.compile_exact", 90, 64) if kernel["kernel"] != "path_cells_kernel"]
    attention, nodes, scan = (
        [k for k in kernels if k["kernel"] == f"exact_{name}_kernel"] for name in ("attention", "node", "scan")
    )
    # A prompt's program spills some of its second set of sums, so that two share an SM.
    assert all(fits(kernel, 128) and kernel["waits"] and not kernel["fused"] for kernel in kernels), kernels
    assert len(scan) == 3 and len({kernel["hash"] for kernel in scan}) == 1
    # Warps may be more, as long as they share no row.
    layouts = [re.sub(r"warpsPerCTA = \[\d+, 1\]", "", own) for kernel in attention + nodes for own in kernel["sums"]]
    assert len(layouts) == len({kernel["hash"] for kernel in attention + nodes}) == 3 and len(set(layouts)) == 1
