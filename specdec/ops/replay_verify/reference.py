import torch
from torch import Tensor

from specdec.ops.batch import Batch, lineage
from specdec.ops.causal_conv.reference import causal_conv
from specdec.ops.delta import FLUSH_AFTER, Convolution, DeltaInputs, Ring, chain_mask, inverse_norm, solve_window
from specdec.ops.precision import widen


def replay_verify(inputs: DeltaInputs, ring: Ring, batch: Batch, convolution: Convolution | None = None) -> Tensor:
    """The delta rule's output [N, value heads, V], in the type of qkv, for rows of `batch.width` tokens each.

    A row starts from the state after `batch.starts` tokens, and its entries join the ring from there on. A row
    with more than FLUSH_AFTER committed entries also writes that state to its checkpoint, so `replay_commit`
    must run before the slot's next pass. Rows that share a slot spoil that slot and nothing else.

    In a tree, a node follows its ancestors. With a `convolution`, qkv goes through `causal_conv` first.
    """
    if convolution is not None:
        inputs = inputs._replace(qkv=causal_conv(inputs.qkv, *convolution, batch))
    slots, starts, width, device = batch.slots, batch.starts, batch.width, batch.slots.device
    steps = torch.arange(width, device=device)
    mask = chain_mask(width, device) if batch.ancestors is None else lineage(batch.ancestors)[:, None]

    state, total = replay(ring, slots, starts)
    flushes = starts - ring.folded[slots] > FLUSH_AFTER
    ring.checkpoint[slots[flushes]] = state[flushes]
    out, u, totals = solve_window(state, mask, *(x.unflatten(0, (-1, width)).transpose(1, 2) for x in inputs.terms()))

    keys = inputs.heads()[1].unflatten(0, (-1, width))
    updates = u.transpose(1, 2) * inverse_norm(widen(keys)).repeat_interleave(inputs.shape.group, dim=2)
    entries = slots[:, None], slice(None), (starts[:, None] + steps) % ring.size
    ring.keys[entries] = keys
    ring.updates[entries] = updates.to(ring.updates.dtype)
    ring.totals[entries] = totals[..., 0].mT + total.masked_fill(flushes[:, None], 0)[:, None]
    return out.transpose(1, 2).flatten(0, 1).to(inputs.qkv.dtype)


def replay(ring: Ring, slots: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The states [R, value heads, K, V] after `lengths` tokens, and the sums of g since their checkpoints."""
    indices = ring.folded[slots, None] + torch.arange(FLUSH_AFTER + ring.window, device=slots.device)
    entries, stale = (slots[:, None], slice(None), indices % ring.size), (indices >= lengths[:, None])[..., None]
    total = ring.totals[slots, :, (lengths - 1) % ring.size].masked_fill(stale[:, 0], 0)
    updates = (total[:, None] - ring.totals[entries]).exp()[..., None] * ring.updates[entries]
    keys = widen(ring.keys[entries]).repeat_interleave(updates.shape[2] // ring.keys.shape[1], dim=2)
    keys, updates = (x.masked_fill(stale[..., None], 0).transpose(1, 2) for x in (keys, updates))
    return (keys.mT @ updates).addcmul_(ring.checkpoint[slots], total.exp()[..., None, None]), total
