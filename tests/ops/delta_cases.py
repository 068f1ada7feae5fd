"""Inputs for the delta rule's ops, and the token-by-token rule to hold them against."""

from dataclasses import replace
from itertools import islice

import torch
from ops.cases import among_nans

from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import ReplayCache
from specdec.ops.batch import Batch
from specdec.ops.delta import DeltaInputs, Ring, ring_size
from specdec.ops.replay_verify.reference import replay
from specdec.ops.table import load_ops


def rows_batch(slots, starts, counts, device="cpu"):
    slots, starts, counts = (torch.tensor(x, device=device) for x in (slots, starts, counts))
    offsets, unused = torch.cat([counts.new_zeros(1), counts.cumsum(0)]), counts.new_empty(0)
    return Batch(slots, starts, offsets, int(counts.max()), unused, unused, unused, unused, 16)


def delta_inputs(shape, tokens, dtype, device="cpu", rate=0.01, likeness=0.0):
    """Strided views. A state decays by about `rate` a token, and `likeness` is a direction that all tokens share."""
    qkv = torch.randn(tokens, shape.channels) + likeness * torch.randn(shape.channels)
    rows = qkv, torch.randn(tokens, shape.value_heads), 2 * torch.randn(tokens, shape.value_heads)
    a_log, dt_bias = (rate * (0.5 + torch.rand(shape.value_heads))).log(), torch.randn(shape.value_heads)
    return DeltaInputs(shape, *(among_nans(x.to(device, dtype)) for x in rows), a_log.to(device), dt_bias.to(device))


def take(inputs, tokens):
    return inputs._replace(qkv=inputs.qkv[tokens], a=inputs.a[tokens], b=inputs.b[tokens])


def recurrence(inputs, state=None):
    """The outputs of one sequence and the state after each of its tokens, in float64, sharing no code with the ops."""
    shape = inputs.shape
    qkv, a, b, a_log, dt_bias = (x.double() for x in inputs[1:])
    q, k = qkv[:, : 2 * shape.key_heads * shape.key_dim].unflatten(1, (2, -1, shape.key_dim)).unbind(1)
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    v = qkv[:, -shape.value_heads * shape.value_dim :].unflatten(1, (-1, shape.value_dim))
    decay, key_head = (1 + (a + dt_bias).exp()) ** -a_log.exp(), torch.arange(shape.value_heads) // shape.group
    state = qkv.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim) if state is None else state.double()
    for t in range(len(qkv)):
        state = state * decay[t, :, None, None]
        u = b[t, :, None].sigmoid() * (v[t] - torch.einsum("hk,hkv->hv", k[t, key_head], state))
        state = state + k[t, key_head, :, None] * u[:, None]
        yield torch.einsum("hk,hkv->hv", q[t, key_head], state) / shape.key_dim**0.5, state


def filled_ring(shape, window, counts, width, dtype, device="cpu"):
    """A ring with `counts` committed entries in shuffled slots, NaN everywhere else, and a batch of those slots."""
    slots, size, wide = len(counts) + 1, ring_size(window), torch.promote_types(dtype, torch.float32)
    ring = Ring(
        torch.full((slots, shape.value_heads, shape.key_dim, shape.value_dim), torch.nan, dtype=wide),
        torch.full((slots, shape.key_heads, size, shape.key_dim), torch.nan, dtype=dtype),
        torch.full(
            (slots, shape.value_heads, size, shape.value_dim),
            torch.nan,
            dtype=wide if dtype == torch.float16 else dtype,
        ),
        torch.full((slots, shape.value_heads, size), torch.nan, dtype=wide),
        torch.randint(1000, (slots,)),
    )
    used = torch.randperm(slots)[:-1].tolist()
    for slot, count in zip(used, counts):
        entries = (ring.folded[slot] + torch.arange(count)) % size
        ring.checkpoint[slot].normal_()
        for part, scale in (ring.keys, 1), (ring.updates, 0.1):
            part[slot, :, entries] = (scale * torch.randn(part.shape[1], count, part.shape[3])).to(part.dtype)
        ring.totals[slot, :, entries] = -0.05 * torch.rand(shape.value_heads, count, dtype=wide).cumsum(1)
    starts = (ring.folded[used] + torch.tensor(counts)).tolist()
    return Ring(*(x.to(device) for x in ring)), rows_batch(used, starts, [width] * len(used), device)


def states_of(cache, layer, slots, lengths):
    """The states [R, value heads, K, V] between steps, given the tokens that each slot has kept."""
    if isinstance(cache, ReplayCache):
        return replay(cache.rings[layer], slots, lengths)[0]
    return cache.load(layer, slots, lengths)


def random_trees(rows, width):
    masks = [[1] for _ in range(rows)]
    for row in masks:
        for node in range(1, width):
            row.append(row[int(torch.randint(max(0, node - 3), node, ()))] | 1 << node)
    return torch.tensor(masks)


def relative_error(actual, expected):
    """NaN must stand in the same places, where it is storage that neither has touched."""
    assert torch.equal(actual.isnan(), expected.isnan())
    actual, expected = actual.double().nan_to_num(), expected.double().nan_to_num()
    return float((actual - expected).norm() / expected.norm())


def drift(verify, shape, device, tokens=8000, rate=1e-3, likeness=0.0, checks=8):
    """The state's error against float64 at even steps of a run in BF16, with 8 to 16 of each window of 16 kept."""
    inputs = delta_inputs(shape, tokens + 32, torch.bfloat16, rate=rate, likeness=likeness)
    truth = recurrence(inputs)
    inputs = DeltaInputs(shape, *(x.to(device) for x in inputs[1:]))
    layout = CacheLayout(1, 0, 0, 0, torch.device(device), torch.bfloat16)
    cache = ReplayCache(layout, 1, shape, 16, replace(load_ops("reference"), replay_verify=verify))
    length, errors = 0, []
    while length < tokens:
        batch, kept = rows_batch([0], [length], [16], device), int(torch.randint(8, 17, ()))
        cache.verify(0, take(inputs, slice(length, length + 16)), batch)
        cache.commit(batch)
        length, (*_, (_, state)) = length + kept, islice(truth, kept)
        if length >= (len(errors) + 1) * tokens / checks:
            errors.append(relative_error(states_of(cache, 0, batch.slots, batch.starts + kept)[0].cpu(), state))
    return errors
