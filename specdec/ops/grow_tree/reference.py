import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.batch import Window
from specdec.ops.pick.noise import gumbel
from specdec.ops.tree import RAREST, Growth, Hint, Tree, levels_of


def grow_tree(block: Window, candidates: Tensor, scores: Tensor, hint: Hint | None, nodes: int, growth: Growth) -> Tree:
    """The `nodes` likeliest paths from each anchor of `block`, from a drafter's candidates and any hint.

    candidates: [R, S, K] for the S places after the anchor. scores: [R, S, K, K], of each candidate (the last axis)
    after each of the place before; the first place reads row 0. They get the noise that the target will draw with.

    A hinted token that is also a candidate is one node, with the greater of its two chances. After one that is not,
    the drafter goes on as if from the first candidate.
    """
    levels, rows, device = levels_of(candidates.shape[1], hint, nodes), len(block.anchors), block.anchors.device
    options, chances = lattice(block, candidates, scores, hint, levels, growth)
    count, row = options.shape[2], torch.arange(rows, device=device)
    tokens, parents, depths = torch.zeros(3, rows, nodes, dtype=torch.int64, device=device)
    ancestors, bits = torch.ones_like(parents), 1 << torch.arange(nodes, device=device)

    frontier = chances.new_full((rows, nodes, count), -torch.inf)  # the paths one longer than a node's
    frontier[:, 0] = chances[:, 0, -1]
    for node in range(1, nodes):
        chance, best = frontier.flatten(1).max(dim=1)
        parent, option, found = best // count, best % count, chance > -torch.inf
        level = depths[row, parent]
        frontier[row, parent, option] = -torch.inf
        frontier[:, node] = chance[:, None] + chances[row, level + 1, option]
        tokens[:, node] = torch.where(found, options[row, level, option], 0)
        parents[:, node], depths[:, node] = torch.where(found, parent, -1), level + 1
        ancestors[:, node] = ancestors[row, parent] | bits[node]
    return Tree(tokens[:, 1:], parents, depths, ancestors, levels + 1)


def lattice(
    block: Window, candidates: Tensor, scores: Tensor, hint: Hint | None, levels: int, growth: Growth
) -> tuple[Tensor, Tensor]:
    """Each level's options [R, levels + 1, K + 1], and their log-probabilities after each of the level before.

    The last option is the hint's token, and only follows itself. The anchor counts as one. The last level is empty.
    """
    rows, k, device = len(block.anchors), candidates.shape[2], block.anchors.device
    options = torch.full((rows, levels + 1, k + 1), -1, device=device)
    chances = torch.full((rows, levels + 1, k + 1, k + 1), -torch.inf, device=device)
    if hint is not None:
        hinted = min(levels, hint.tokens.shape[1])
        options[:, :hinted, k], chances[:, :hinted, k, k] = hint.tokens[:, :hinted], hint.logprobs[:, :hinted]
    drafted = min(levels, candidates.shape[1])
    candidates, scores = candidates[:, :drafted], scores[:, :drafted].float()
    indices = block.batch.starts[:, None, None] + 1 + torch.arange(drafted, device=device)[:, None]
    noise = block.temperature[:, None, None] * gumbel(block.seeds[:, None, None], indices, candidates)
    logprobs = ((scores + noise[:, :, None]) / growth.temperature).log_softmax(dim=-1) - growth.miss
    logprobs = logprobs.masked_fill(logprobs.isnan(), -torch.inf)
    by_hint = chances[:, :drafted, k, k, None]
    same = (candidates == options[:, :drafted, k, None]) & (by_hint > RAREST)
    before = F.pad(same.long().argmax(dim=-1), (1, -1))
    after_hint = logprobs.take_along_dim(before[..., None, None], dim=2)[:, :, 0]
    options[:, :drafted, :k], chances[:, :drafted, :k, :k] = candidates, logprobs
    chances[:, :drafted, k, k] = torch.cat([by_hint, after_hint.masked_fill(~same, -torch.inf)], dim=-1).amax(-1)
    chances[:, :drafted, k, :k] = after_hint.masked_fill(same, -torch.inf)
    return options, torch.where(chances > RAREST, chances.clamp(max=0), -torch.inf)
