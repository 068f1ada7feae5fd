"""The ops of trees: references against plain Python or against chains, and kernels against references."""

import heapq
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from ops.cases import assert_close, on_gpu, paged_inputs
from ops.delta_cases import rows_batch

from specdec.ops.batch import lineage
from specdec.ops.pick.noise import gumbel
from specdec.ops.table import load_ops
from specdec.ops.tree import DraftTree, Growth, Hint, Tree

REFERENCE, KERNELS, GROWTH = load_ops("reference"), load_ops("triton"), Growth(1.3, 0.1)
BOTH = pytest.mark.parametrize("ops", [REFERENCE, KERNELS], ids=["reference", "kernel"])


def random_tree(rows, width, device):
    parents, depths, ancestors = [[0] for _ in range(rows)], [[0] for _ in range(rows)], [[1] for _ in range(rows)]
    for row in range(rows):
        for node in range(1, width):
            parent = int(torch.randint(max(0, node - 1 - 3 * row), node, ()))  # the first row is a chain
            parents[row].append(parent)
            depths[row].append(depths[row][parent] + 1)
            ancestors[row].append(ancestors[row][parent] + (1 << node if node < 63 else -(1 << 63)))
    return Tree(None, *(torch.tensor(x, device=device) for x in (parents, depths, ancestors)), width)


def paths_of(tree, row):
    """Each node's tokens from the anchor on, having checked that the tree's tensors agree."""
    parents, paths, visible = tree.parents[row].tolist(), [()], lineage(tree.ancestors)[row].tolist()
    for node, (parent, token) in enumerate(zip(parents[1:], tree.drafts[row].tolist()), 1):
        assert parent < node and tree.depths[row, node] == tree.depths[row, max(parent, 0)] + 1 < tree.longest
        assert visible[node] == [seen or other == node for other, seen in enumerate(visible[max(parent, 0)])]
        paths += [(*paths[parent], token)] if parent >= 0 else []
    return paths


def likeliest_paths(block, candidates, scores, hint, row, nodes):
    """The log-probabilities of the best `nodes` paths and of their children, with a heap."""
    guesses = list(zip(hint.tokens[row].tolist(), hint.logprobs[row].tolist())) if hint else []
    options, found, heap = candidates[row].tolist(), {(): 0.0}, [(0.0, (), True)]
    for _ in range(nodes):
        if not heap:
            break
        cost, path, hinted = heapq.heappop(heap)
        level, children = len(path), {}
        if level < len(options):
            before = options[level - 1].index(path[-1]) if level and path[-1] in options[level - 1] else 0
            noise = gumbel(block.seeds[row], block.batch.starts[row] + level + 1, candidates[row, level])
            own = (scores[row, level, before].float() + block.temperature[row] * noise) / GROWTH.temperature
            children = dict(zip(options[level], (own.log_softmax(0) - GROWTH.miss).tolist()))
        guess, chance = guesses[level] if hinted and level < len(guesses) else (None, -math.inf)
        if chance > -math.inf:
            children[guess] = max(chance, children.get(guess, -math.inf))
        for token, own in children.items():
            found[*path, token] = own - cost
            heapq.heappush(heap, (cost - own, (*path, token), token == guess and chance > -math.inf))
    return found


def growth_inputs(rows, slots, k, hinted, device):
    with device:
        starts, temperature = torch.randint(5000, (rows,)), 1.5 * (torch.arange(rows) % 2)
        block = SimpleNamespace(anchors=starts, temperature=temperature, seeds=torch.randint(2**62, (rows,)))
        block.batch = SimpleNamespace(starts=starts)
        candidates = torch.rand(rows, slots, 2 * k).topk(k).indices
        scores = 3 * torch.randn(rows, slots, k, k)
        hint = Hint(torch.randint(2 * k + 1, (rows, hinted)), -0.5 * torch.rand(rows, hinted)) if hinted else None
    if hinted:
        hint.logprobs[-1, hinted // 2] = -torch.inf
    return block, candidates, scores, hint


@BOTH
@pytest.mark.parametrize(
    ("rows", "slots", "k", "hinted", "nodes"),
    [
        (2, 5, 3, 0, 64),
        (2, 4, 4, 7, 33),
        (2, 1, 1, 6, 8),
        (1, 2, 2, 0, 12),
        (2, 3, 1, 2, 2),
        on_gpu(8, 31, 16, 0, 64),
        on_gpu(8, 15, 16, 40, 32),
    ],
)
def test_growth_finds_the_likeliest_paths_in_order(ops, rows, slots, k, hinted, nodes, device):
    inputs = growth_inputs(rows, slots, k, hinted, device)
    tree = ops.grow_tree(*inputs, nodes, GROWTH)
    for row in range(rows):
        paths, chances = paths_of(tree, row), likeliest_paths(*inputs, row, 2 * nodes)
        assert len(set(paths)) == len(paths)
        expected = sorted(chances.values(), reverse=True)[:nodes]
        assert [chances[path] for path in paths] == pytest.approx(expected, abs=0.01)  # the kernel has fixed point


@BOTH
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_that_are_no_numbers_end_a_branch(ops, device):
    block, candidates, scores, _ = growth_inputs(3, 3, 2, 0, device)
    scores[0], scores[1, 1], scores[2, 0, :, 1] = torch.nan, -torch.inf, -torch.inf
    tree = ops.grow_tree(block, candidates, scores, None, 16, GROWTH)
    assert [len(paths_of(tree, row)) for row in range(3)] == [1, 3, 8]


def grown_tree(rows, count, device):
    """Distinct tokens in a random order, so that a parent may come after its child. Also each row's paths' scores."""
    tokens, parents, scores, paths = [], [], [], []
    for _ in range(rows):
        order, found = torch.randperm(count).tolist(), {(): 0.0}
        for token in order:
            before = list(found)[int(torch.randint(len(found), ()))]
            found[*before, token] = found[before] - 0.01 - float(torch.rand(()))
        by_token = sorted(list(found)[1:], key=lambda path: path[-1])
        tokens.append(list(range(count)))
        parents.append([(-1, *path)[-2] for path in by_token])
        scores.append([found[path] for path in by_token])
        paths.append(found)
    return DraftTree(*(torch.tensor(x, device=device) for x in (tokens, parents, scores))), paths


@BOTH
@pytest.mark.parametrize(
    ("count", "nodes", "levels"), [(90, 64, 9), (70, 9, 2), (3, 8, 7), (1, 2, 1), on_gpu(1024, 64, 7)]
)
def test_pruning_keeps_the_likeliest_paths_in_order(ops, count, nodes, levels, device):
    guesses, scores = grown_tree(2, count, device)
    tree = ops.prune_tree(guesses, nodes, levels)
    for row, found in enumerate(scores):
        expected = sorted((score for path, score in found.items() if len(path) <= levels), reverse=True)[:nodes]
        paths = paths_of(tree, row)
        assert len(set(paths)) == len(paths) and [found[path] for path in paths] == pytest.approx(expected, abs=1e-4)


@BOTH
def test_a_hinted_guess_that_is_in_the_tree_is_one_node_with_the_greater_chance(ops, device):
    with device:
        guesses = DraftTree(
            torch.tensor([[5, 6, 7]]), torch.tensor([[-1, -1, 1]]), torch.tensor([[-1, -3, -3.5]]).half()
        )
        hint = Hint(torch.tensor([[6, 8, 9]]), torch.tensor([[-0.1, -2, -torch.inf]]))
    assert paths_of(ops.prune_tree(guesses.with_branch(hint), 8, 3), 0) == [(), (6,), (6, 7), (5,), (6, 8)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_guesses_are_pruned_to_a_tree(dtype, device):
    with device:
        parents, scores = torch.randint(-3, 8, (4, 40)), torch.randint(-9, 3, (4, 40)).to(dtype)
        parents[:, 20:24] = torch.tensor([40, 64, 2**32 - 1, -(2**63)])
        scores[:, 5:8], scores[3] = torch.tensor([torch.nan, torch.inf, -torch.inf]), torch.nan
        guesses = DraftTree(torch.randint(-1, 3, (4, 40)), parents, scores)
    tree, expected = (ops.prune_tree(guesses, 12, 3) for ops in (KERNELS, REFERENCE))
    assert all(map(torch.equal, tree[:4], expected[:4]))
    paths = [paths_of(tree, row) for row in range(4)]
    assert all(len(set(row)) == len(row) for row in paths) and paths[3] == [()] and max(map(len, paths)) > 4


@BOTH
@pytest.mark.parametrize("width", [2, 9, 64])
def test_the_path_is_the_longest_walk_along_the_picks(ops, width, device):
    tree = random_tree(8, width, device)
    tree.parents[-1, -1] = -1
    window, picked, chain = (torch.randint(2, (8, n), device=device) for n in (width, width, 3))
    window[:4, 1:] = picked.gather(1, tree.parents.clamp(min=0))[:4, 1:]  # siblings are equal, and all are right
    path = ops.tree_path(tree, window, picked, chain)
    for row, (parents, tokens, picks) in enumerate(zip(tree.parents.tolist(), window.tolist(), picked.tolist())):
        walks = {0: [0]}
        for node, parent in enumerate(parents):
            if node and parent in walks and tokens[node] == picks[parent]:
                walks[node] = [*walks[parent], node]
        walk = max(walks.values(), key=len)
        nodes = walk + list(range(len(walk), width))
        refused = [tokens[node] for node in range(1, width) if parents[node] == walk[-1]][:1]
        foreseen = [*(guess == picks[node] for guess, node in zip(chain[row].tolist(), walk)), False].index(False)
        assert (path.nodes[row] - row * width).tolist() == nodes
        assert path.tokens[row].tolist() == ([tokens[node] for node in walk] + refused + [-1] * width)[:width]
        assert path.picked[row].tolist() == [picks[node] for node in nodes]
        assert [x % 2**64 for x in path.summary[row].tolist()] == [sum(1 << node for node in walk), 1 + foreseen]


def as_trees(batch, device):
    tree = random_tree(len(batch.slots), batch.width, device)
    return replace(batch, ancestors=tree.ancestors, indices=(batch.starts[:, None] + tree.depths).flatten())


@pytest.mark.parametrize("window", [None, 3, 70])
@pytest.mark.parametrize(
    ("starts", "width", "heads", "kv_heads", "dim", "dtype"),
    [
        ([0, 61], 64, 2, 1, 16, torch.float16),
        ([3, 30, 0], 7, 3, 1, 8, torch.float32),
        on_gpu([1, 1000, 127], 64, 9, 3, 64, torch.bfloat16),
        on_gpu([64, 2000], 32, 16, 4, 256, torch.bfloat16),
    ],
)
def test_attention_follows_ancestors(starts, width, heads, kv_heads, dim, dtype, window, device):
    q, keys, values, batch = paged_inputs([(s, width) for s in starts], heads, kv_heads, dim, 64, dtype, device)
    batch = as_trees(batch, device)
    expected = REFERENCE.attention(q, keys, values, batch, True, window)
    assert_close(KERNELS.attention(q, keys, values, batch, True, window), expected)

    start, out = starts[1], expected.view(len(starts), width, heads, dim)[1]
    for node, visible in enumerate(lineage(batch.ancestors)[1]):
        cells = torch.cat([batch.history[1, :start], batch.cells.view(-1, width)[1, visible]])[-(window or 10**6) :]
        k, v = (x[cells].float().repeat_interleave(heads // kv_heads, dim=1) for x in (keys, values))
        weights = (torch.einsum("hd,khd->hk", q[width + node].float(), k) / dim**0.5).softmax(-1)
        assert_close(out[node], torch.einsum("hk,khd->hd", weights, v).to(dtype))


@BOTH
@pytest.mark.parametrize(("width", "taps"), [(2, 4), (32, 4), (17, 2)])
def test_the_convolution_gives_each_node_the_output_of_its_own_path(ops, width, taps, device):
    x, weight = torch.randn(3, width, 130, device=device), torch.randn(130, taps, device=device)
    history = torch.randn(3, taps - 1 + 32, 130, device=device)
    batch, written = as_trees(rows_batch([2, 0, 1], [75, 1, 0], [width] * 3, device), device), history.clone()
    out = ops.causal_conv(x.flatten(0, 1), weight, written, batch).view_as(x)
    for row, (slot, start) in enumerate(zip(batch.slots.tolist(), batch.starts.tolist())):
        for node, visible in enumerate(lineage(batch.ancestors)[row]):
            chain = rows_batch([slot], [start], [int(visible.sum())], device)
            assert_close(out[row, node], REFERENCE.causal_conv(x[row, visible], weight, history.clone(), chain)[-1])
    REFERENCE.causal_conv(x.flatten(0, 1), weight, history, replace(batch, ancestors=None))
    assert torch.equal(written, history)


def random_paths(rows, width, longest, device):
    """Rising nodes, many of which stand where another is to go. The first row's are in place."""
    nodes = torch.arange(longest).repeat(rows, 1)
    for row in range(1, rows):
        length = longest - 2 * (row - 1)
        nodes[row, 1:length] = 1 + torch.randperm(width - 1)[: length - 1].sort().values
    return (nodes + width * torch.arange(rows)[:, None]).to(device)


@pytest.mark.parametrize(
    ("width", "longest", "heads", "dim"), [(9, 5, 1, 8), (64, 40, 3, 96), on_gpu(64, 32, 3, 64), on_gpu(32, 16, 4, 256)]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_compacting_pages(width, longest, heads, dim, dtype, device):
    _, keys, _, batch = paged_inputs([(s, width) for s in (0, 15, 30)], heads, heads, dim, 16, torch.float16, device)
    cache, nodes = torch.randn(2, *keys.shape, device=device).to(dtype), random_paths(3, width, longest, device)
    expected = cache.float()
    expected[:, batch.cells.view(3, -1)[:, :longest]] = expected[:, batch.cells[nodes]]
    for ops in (REFERENCE, KERNELS):
        ops.compact_pages(compacted := cache.clone(), batch, nodes)
        assert torch.equal(compacted.float(), expected)


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim", "longest"), [(1, 2, 16, 24, 20), on_gpu(16, 32, 128, 128, 16)]
)
def test_compacting_rings(key_heads, heads, key_dim, value_dim, longest, device):
    channels = 2 * key_heads * key_dim + heads * value_dim + 1
    sizes = (key_heads, 80, key_dim), (heads, 80, value_dim), (heads, 80), (35, channels)
    rings = [torch.randn(2, 4, *size, device=device) for size in sizes]
    batch, nodes = rows_batch([1, 3, 0], [5, 70, 1000], [32] * 3, device), random_paths(3, 32, longest, device)
    expected = [ring.clone() for ring in rings]
    REFERENCE.compact_rings(*expected, batch, nodes)
    assert not any(map(torch.equal, rings, expected))
    KERNELS.compact_rings(*rings, batch, nodes)
    assert all(map(torch.equal, rings, expected))
