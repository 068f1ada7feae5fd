import torch

from specdec.ops.tree import RAREST, DraftTree, Tree


def prune_tree(guesses: DraftTree, nodes: int, levels: int) -> Tree:
    """The `nodes` likeliest paths of a drafter's own tree, the anchor included, none of them deeper than `levels`.

    Only children of what was taken are offered, so cycles, unknown parents and NaN scores just leave guesses out.
    Equal siblings make one node, which gets the children of the first and of the last of them.
    """
    (rows, count), device = guesses.tokens.shape, guesses.tokens.device
    scores, is_root = guesses.scores.float(), guesses.parents == -1
    logprobs = scores - scores.gather(1, guesses.parents.clamp(0, count - 1)).masked_fill(is_root, 0)
    logprobs = torch.where(logprobs > RAREST, logprobs.clamp(max=0), -torch.inf)  # each given its parent
    tokens, parents, depths = torch.zeros(3, nodes, rows, 1, dtype=torch.int64, device=device)
    ancestors, bits = torch.ones_like(parents), 1 << torch.arange(nodes, device=device)
    index = torch.arange(count, device=device)

    # By guess: its path's log-probability while it is on offer, and the node that it would follow.
    offered, offered_by = logprobs.masked_fill(~is_root, -torch.inf), torch.zeros_like(guesses.parents)
    for node in range(1, nodes):
        score, best = offered.max(dim=1, keepdim=True)
        found, token = score > -torch.inf, guesses.tokens.gather(1, best)
        parent = offered_by.gather(1, best) * found
        tokens[node], parents[node] = token * found, torch.where(found, parent, -1)
        depths[node], ancestors[node] = depths.gather(0, parent[None])[0] + 1, ancestors.gather(0, parent[None])[0]
        ancestors[node] |= bits[node]

        same = (offered > -torch.inf) & (offered_by == parent) & (guesses.tokens == token)
        first, last = torch.where(same, index, count).amin(1, True), torch.where(same, index, -1).amax(1, True)
        opens = ((guesses.parents == first) | (guesses.parents == last)) & found & (depths[node] < levels)
        offered = torch.where(opens, score + logprobs, offered.masked_fill(same, -torch.inf))
        offered_by = offered_by.masked_fill(opens, node)
    drafts, parents, depths, ancestors = (x[..., 0].T.contiguous() for x in (tokens[1:], parents, depths, ancestors))
    return Tree(drafts, parents, depths, ancestors, levels + 1)
