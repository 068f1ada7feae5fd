"""A Gated DeltaNet layer's weights. What it remembers of a request is in the recurrent cache."""

import torch
from torch import Tensor, nn

from specdec.cache.recurrent import RecurrentCache
from specdec.layers.linear import Linear
from specdec.layers.shape import LayerShape
from specdec.ops.batch import Batch
from specdec.ops.delta import DeltaInputs
from specdec.ops.table import Ops


class GatedDeltaNet(nn.Module):
    def __init__(self, shape: LayerShape, index: int, ops: Ops) -> None:
        super().__init__()
        assert shape.delta is not None
        self.delta, self.index, self.sizes, self.ops = shape.delta, index, shape.in_proj_sizes, ops
        channels, heads = self.delta.channels, self.delta.value_heads
        self.in_proj = Linear(shape.hidden, sum(self.sizes), bias=False)
        self.conv1d = nn.Conv1d(channels, channels, self.delta.taps, groups=channels, bias=False)
        self.A_log, self.dt_bias = nn.Parameter(torch.zeros(heads)), nn.Parameter(torch.zeros(heads))
        self.norm = nn.RMSNorm(self.delta.value_dim, shape.eps)  # only its weight and eps: the op applies them
        self.out_proj = Linear(heads * self.delta.value_dim, shape.hidden, bias=False)

    def forward(self, x: Tensor, cache: RecurrentCache, batch: Batch) -> Tensor:
        qkv, z, b, a = self.in_proj(x).split_with_sizes(self.sizes, dim=1)
        inputs = DeltaInputs(self.delta, qkv, a, b, self.A_log, self.dt_bias)
        out = cache.mix(self.index, inputs, self.conv1d.weight[:, 0], batch)
        return self.out_proj(self.ops.gated_norm(out, z, self.norm.weight, self.norm.eps, self.out_proj.input_format))
