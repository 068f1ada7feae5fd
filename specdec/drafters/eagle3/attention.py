"""The `Attend` of training. It keeps keys as decoding does, but in a table that is copied and never changed."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.trainable import TrainingBatch
from specdec.layers.attention import Attention
from specdec.layers.rotary import Rotary
from specdec.ops.rope_write.reference import rotate


class Rows:
    """A batch's K rows: the C of its context, and then for each of S rounds one for each of its A anchors.

    An anchor's first row has the state of the position before it. It sees the context before that position.
    """

    def __init__(self, batch: TrainingBatch, rounds: int, rotary: Rotary) -> None:
        self.batch, self.context, self.anchors = batch, len(batch.positions), len(batch.anchors)
        ahead = torch.arange(rounds, device=batch.anchors.device)
        self.positions = torch.cat([batch.positions, (batch.anchors - 1 + ahead[:, None]).flatten()])
        self.rotation, row = rotary(self.positions), torch.arange(len(self.positions), device=ahead.device)
        before = (batch.begins[:, None] <= row) & (row < batch.anchor_rows[:, None] - 1)
        own = (row >= self.context) & ((row - self.context) % self.anchors == row[: self.anchors, None])
        self.of_anchor = before | own  # [A, K]

    def of_round(self, index: int) -> slice:
        return slice(self.context + index * self.anchors, self.context + (index + 1) * self.anchors)

    def visible(self, queries: slice, window: int | None) -> Tensor:
        """For the context [C, C], and for a round [A, K]. Rounds still to come lie ahead, and so are hidden."""
        at = self.positions[queries, None]
        if queries.start:
            related, key_at = self.of_anchor, self.positions
        else:
            key_at = self.positions[queries]
            begins = torch.arange(self.context, device=at.device) - key_at
            related = begins[:, None] == begins
        visible = related & (key_at <= at)
        return visible if window is None else visible & (key_at > at - window)


@dataclass
class RoundAttention:
    """Every round has the same shapes, and calling it again gives the same, as activation checkpointing needs."""

    rows: Rows
    queries: slice  # of the K rows
    earlier: dict[int, Tensor]  # by layer, the keys and values [K, 2, kv heads, D] so far, and zeros after them
    tables: dict[int, Tensor] = field(default_factory=dict)  # the same, with those of `queries`

    def __call__(self, layer: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, visible = self.write(layer, q, k, v), self.rows.visible(self.queries, layer.window)
        # Not all of PyTorch's fast kernels take a mask together with shared key heads.
        table = self.tables[layer.index][: visible.shape[1]]
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in table.unbind(1))
        q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))  # [1, heads, rows, D]
        return F.scaled_dot_product_attention(q, k, v, visible)[0].transpose(0, 1).flatten(1)

    def write(self, layer: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (q_norm, k_norm), eps, rotation = layer.head_norms(), layer.shape.eps, self.rows.rotation[self.queries]
        new = torch.stack([rotate(k, rotation, k_norm, eps), v], dim=1)
        earlier = self.earlier[layer.index] if self.earlier else new.new_zeros(len(self.rows.positions), *new.shape[1:])
        self.tables[layer.index] = earlier.slice_scatter(new, 0, self.queries.start, self.queries.stop)
        return rotate(q, rotation, q_norm, eps)
