import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.batch import Batch, lineage
from specdec.ops.formats import Activations, InputFormat
from specdec.ops.precision import widen
from specdec.ops.quantize.reference import quantize

# Rows are gathered from their pages a few at a time, so that the copy stays in the processor's cache.
GATHERED_TOKENS = 2048
SCORED_QUERIES = 1024  # at a time, where the scores are written out


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    causal: bool,
    window: int | None,
    gate: Tensor | None = None,
    into: InputFormat | None = None,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Activations:
    """Attend from each row's new tokens to its whole sequence, whose new keys are in the cache already.

    q: [N, heads, D]; keys, values: [cells, kv heads, D]; returns [N, heads * D].
    Keys and values are in q's type, or in FP8, which widens to it exactly.
    A query sees the keys with |query - key| < window, and if `causal` none after itself.
    In a tree, a node sees no other nodes than its ancestors, and distances are those along its path.
    The sigmoid of `gate` [N, heads, D], possibly a strided view, scales the result.
    Scores are multiplied by `scale`, by default 1 / sqrt(D), and then bent by a tanh so that none passes `cap`.
    `sinks` [heads] are the scores of one more key, whose value is 0.
    """
    rows, length = batch.history.shape
    _, kv_heads, dim = keys.shape
    counts = batch.offsets.diff()[:, None]
    columns = torch.arange(batch.width, device=q.device)
    padded = columns.minimum(counts - 1)  # [R, T]; short rows repeat their last query
    query_at = (batch.starts[:, None] + padded)[:, :, None]
    key_at = torch.arange(length, device=q.device)
    visible = key_at <= (query_at if causal else (batch.starts[:, None] + counts - 1)[:, :, None])
    if batch.ancestors is not None:
        node, indices = key_at - batch.starts[:, None], batch.indices.view(rows, -1)
        within = node.clamp(0, batch.width - 1)  # the cached keys are seen as the anchor is
        visible = visible & lineage(batch.ancestors).take_along_dim(within[:, None], dim=2)
        query_at, key_at = indices[:, :, None], torch.where(node < 0, key_at, indices.gather(1, within))[:, None]
    if window is not None:
        visible = visible & ((query_at - key_at).abs() < window)

    # The heads that share a key head become more queries of it, so that keys are never repeated.
    group = q.shape[1] // kv_heads
    queries = q[batch.offsets[:-1, None] + padded].view(rows, batch.width, kv_heads, group, dim)
    queries = queries.permute(0, 2, 3, 1, 4).flatten(2, 3)  # [R, kv heads, group * T, D]
    visible = visible.expand(-1, batch.width, -1).repeat(1, group, 1)[:, None]
    step = max(1, GATHERED_TOKENS // length)
    parts = []
    for query, cells, mask in zip(queries.split(step), batch.history.split(step), visible.split(step), strict=True):
        k, v = (x.index_select(0, cells.flatten()).view(-1, length, kv_heads, dim) for x in (keys, values))
        k, v = k.to(q.dtype).transpose(1, 2), v.to(q.dtype).transpose(1, 2)
        if cap or sinks is not None:
            parts.append(attend_in_steps(query, k, v, mask, scale or dim**-0.5, cap, sinks))
        else:
            parts.append(F.scaled_dot_product_attention(query, k, v, mask, scale=scale))
    out = torch.cat(parts).unflatten(2, (group, batch.width)).permute(0, 3, 1, 2, 4).flatten(2)
    out = out.flatten(0, 1) if len(q) == rows * batch.width else out[columns < counts]
    return quantize(out if gate is None else out * gate.flatten(1).sigmoid(), into)


def attend_in_steps(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """PyTorch's own attention has no cap and no sinks. q: [R, kv heads, group * T, D]; k, v: [R, kv heads, L, D]."""
    k, v, outs = widen(k), widen(v), []
    if sinks is not None:
        sinks = sinks.to(k.dtype).repeat_interleave(q.shape[1] * q.shape[2] // len(sinks)).view(*q.shape[1:3], 1)
    for first in range(0, q.shape[2], SCORED_QUERIES):
        part = slice(first, first + SCORED_QUERIES)
        scores = widen(q[:, :, part]) @ k.mT * scale
        if cap:
            scores = torch.tanh(scores / cap) * cap
        scores = scores.masked_fill(~visible[:, :, part], -torch.inf)
        total = scores.logsumexp(dim=-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks[:, part])
        outs.append((scores - total).exp() @ v)
    return torch.cat(outs, dim=2).to(q.dtype)
