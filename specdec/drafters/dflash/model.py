"""DFlash and DFlash2. The model has no cache and no loss: training and decoding give it different `Attend`s."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from specdec.drafters.dflash.config import DFlashConfig
from specdec.drafters.dflash.selector import CandidateSelector
from specdec.layers.attention import Attend, Attention
from specdec.layers.linear import Linear
from specdec.layers.mlp import MLP
from specdec.layers.norm import RMSNorm
from specdec.ops.formats import InputFormat
from specdec.ops.precision import widen
from specdec.ops.table import Ops, load_ops


class LocalConv(nn.Module):
    """Mixes neighbouring slots before and after a sublayer, with taps that depend on the input."""

    def __init__(self, config: DFlashConfig, ops: Ops) -> None:
        super().__init__()
        hidden, taps = config.shape.hidden, config.conv_kernel_size
        self.block_size, self.taps, self.ops = config.slots, taps, ops
        self.base_kernel = nn.Parameter(torch.zeros(2, taps, hidden))
        self.kernel_projection = Linear(hidden, 2 * taps * hidden // config.conv_group_size, bias=False)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor], into: InputFormat | None = None) -> Tensor:
        delta = self.kernel_projection(x).unflatten(-1, (2, self.taps, -1))  # [N, side, tap, group]
        x = sublayer(self.ops.local_conv(x, self.base_kernel[0], delta[:, 0], self.block_size, into))
        return self.ops.local_conv(x, self.base_kernel[1], delta[:, 1], self.block_size)


class DFlashLayer(nn.Module):
    def __init__(self, config: DFlashConfig, index: int, ops: Ops) -> None:
        super().__init__()
        shape = config.shape
        self.input_layernorm = RMSNorm(shape.hidden, shape.eps, ops)
        self.self_attn = Attention(shape, index, *config.mask_of(index), ops)
        self.post_attention_layernorm = RMSNorm(shape.hidden, shape.eps, ops)
        self.mlp = MLP(shape, ops)
        self.attention_conv = LocalConv(config, ops) if config.is_dflash2 else None
        self.mlp_conv = LocalConv(config, ops) if config.is_dflash2 else None

    def forward(self, x: Tensor, residual: Tensor | None, attend: Attend) -> tuple[Tensor, Tensor]:
        if self.attention_conv is None or self.mlp_conv is None:
            x, residual = self.input_layernorm(x, residual, self.self_attn.input_format)
            x, residual = self.post_attention_layernorm(self.self_attn(x, attend), residual, self.mlp.input_format)
            return self.mlp(x), residual
        x, residual = self.input_layernorm(x, residual)
        x = self.attention_conv(x, lambda mixed: self.self_attn(mixed, attend), self.self_attn.input_format)
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp_conv(x, self.mlp, self.mlp.input_format), residual


class DFlashModel(nn.Module):
    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.config, self.rotary, shape, ops = config, config.rotary(), config.shape, load_ops("reference")
        self.fc = Linear(len(config.target_layer_ids) * shape.hidden, shape.hidden, bias=False)
        self.hidden_norm = RMSNorm(shape.hidden, shape.eps, ops)
        self.layers = nn.ModuleList(DFlashLayer(config, index, ops) for index in range(len(config.layer_types)))
        self.norm = RMSNorm(shape.hidden, shape.eps, ops)
        self.candidate_selector: Any = CandidateSelector(config) if config.is_dflash2 else None

    def context(self, features: Tensor, into: InputFormat | None = None) -> Tensor:
        """The target's features [N, n * H] to what every layer makes its context keys and values from, [N, H]."""
        return self.hidden_norm(self.fc(features), None, into)[0]

    def embed(self, blocks: Tensor, embedding: Tensor) -> Tensor:
        """Tokens [R, T], an anchor and then mask tokens in each row, to [R * T, H]."""
        x = embedding[blocks.flatten()]
        return x if self.config.input_embedding_scale is None else x * self.config.input_embedding_scale

    def forward(self, blocks: Tensor, attend: Attend) -> Tensor:
        """[R * slots, H] to the final states [R, block_size - 1, H] that draft the tokens after the anchor."""
        return self.slot_states(blocks, attend)[:, 1 - self.config.block_size :]

    def slot_states(self, blocks: Tensor, attend: Attend) -> Tensor:
        # In training the first layer gets the same kinds of input as the rest, so one compiled layer serves them all.
        x, residual = (blocks * 0, widen(blocks)) if self.training else (blocks, None)
        for layer in self.layers:
            x, residual = layer(x, residual, attend)
        return self.norm(x, residual)[0].unflatten(0, (-1, self.config.slots))

    def scale_logits(self, logits: Tensor) -> Tensor:
        if self.config.output_multiplier is not None:
            logits = logits * self.config.output_multiplier
        if cap := self.config.final_logit_softcapping:
            logits = torch.tanh(logits / cap) * cap
        return logits
