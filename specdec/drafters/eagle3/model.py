"""EAGLE-3 and 3.1. The model has no cache and no loss: training and decoding give it different `Attend`s.

A row is a state and the token that follows that state's position, and predicts the token after that. The state is made
of the target's features where the target has read that position, and is otherwise the result of the row before.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from specdec.drafters.eagle3.config import Eagle3Config
from specdec.layers.attention import Attend, Attention
from specdec.layers.linear import Linear
from specdec.layers.mlp import MLP
from specdec.layers.norm import RMSNorm
from specdec.ops.precision import widen
from specdec.ops.table import Ops


class Layer(nn.Module):
    """An ordinary one."""

    def __init__(self, config: Eagle3Config, index: int, ops: Ops) -> None:
        super().__init__()
        shape = config.shape
        self.input_layernorm = RMSNorm(shape.hidden, shape.eps, ops)
        self.self_attn = Attention(shape, index, causal=True, window=config.windows[index], ops=ops)
        self.post_attention_layernorm = RMSNorm(shape.hidden, shape.eps, ops)
        self.mlp = MLP(shape, ops)

    def attention_input(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self.input_layernorm(x, residual, self.self_attn.input_format)

    def forward(self, x: Tensor, residual: Tensor, attend: Attend | None) -> tuple[Tensor, Tensor]:
        """The output is the sum of the two results. With nothing to attend to, they are just the keys and values."""
        x, residual = self.attention_input(x, residual)
        if attend is None:
            return self.self_attn.keys_and_values(x)
        x, residual = self.post_attention_layernorm(self.self_attn(x, attend), residual, self.mlp.input_format)
        return self.mlp(x), residual


class FirstLayer(Layer):
    """It takes embeddings and states, and attends from the two side by side. Only the states go on as the residual."""

    def __init__(self, config: Eagle3Config, ops: Ops) -> None:
        super().__init__(config, 0, ops)
        shape, self.norm_before_residual = config.shape, config.norm_before_residual
        self.hidden_norm = RMSNorm(shape.hidden, shape.eps, ops)
        self.self_attn.qkv_proj = Linear(2 * shape.hidden, sum(shape.qkv_sizes), shape.qkv_bias)

    def attention_input(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed, residual = self.hidden_norm(states)
        both = torch.cat([self.input_layernorm(embeddings)[0], normed], dim=1)
        return both, widen(normed) if self.norm_before_residual else residual


class Eagle3(nn.Module):
    def __init__(self, config: Eagle3Config, ops: Ops) -> None:
        super().__init__()
        self.config, self.rotary, shape = config, config.rotary(), config.shape
        count, size = len(config.target_layer_ids), config.target_hidden_size
        self.input_norm = RMSNorm(count * size, shape.eps, ops) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(RMSNorm(size, shape.eps, ops) for _ in range(count if config.fc_norm else 0))
        self.fc = Linear(count * size, shape.hidden, bias=False)
        further = (Layer(config, index, ops) for index in range(1, len(config.windows)))
        self.layers: Any = nn.ModuleList([FirstLayer(config, ops), *further])
        self.norm = RMSNorm(shape.hidden, shape.eps, ops)

    def normed(self, features: Tensor) -> Tensor:
        """The target's features [N, n * H], as `fc` takes them to make states."""
        if self.fc_norm:
            parts = features.chunk(len(self.fc_norm), dim=1)
            return torch.cat([norm(part)[0] for norm, part in zip(self.fc_norm, parts, strict=True)], dim=1)
        return features if self.input_norm is None else self.input_norm(features)[0]

    def forward(self, embeddings: Tensor, states: Tensor, attend: Attend) -> tuple[Tensor, Tensor]:
        """Rows [N, H] to what the head reads, and the states of the rows that follow them."""
        x, residual = embeddings, states
        for layer in self.layers:
            x, residual = layer(x, residual, attend)
        hidden, output = self.norm(x, residual)
        return hidden, hidden if self.config.norm_output else output.to(hidden.dtype)

    def remember(self, embeddings: Tensor, states: Tensor, attend: Attend, write: Callable[..., Tensor]) -> None:
        """For rows that are only looked at. The last layer just hands its keys and values to `write`."""
        *earlier, last = self.layers
        x, residual = embeddings, states
        for layer in earlier:
            x, residual = layer(x, residual, attend)
        k, v = last(x, residual, None)
        write(last.self_attn, k[:, :0], k, v)
