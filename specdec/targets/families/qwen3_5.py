"""Qwen3.5: Gated DeltaNet layers with a gated attention layer after every few, behind a vision tower with M-RoPE."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from specdec.layers.norm import RMSNorm
from specdec.layers.rotary import MultimodalRotary
from specdec.layers.shape import LayerShape
from specdec.ops.delta import MAX_WINDOW, DeltaShape
from specdec.ops.precision import widen
from specdec.targets.decoder import Decoder
from specdec.targets.family import Family
from specdec.targets.qwen_vision import QwenImages


class Qwen35Decoder(Decoder):
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """This family's norms multiply by 1 + w. We add the 1 here, in float32, since BF16 would round w away."""
        for name, weight in self.named_parameters():
            if name.endswith(("norm.weight", "A_log", "dt_bias")):
                weight.data = widen(weight.data)
        super().load(tensors)
        for module in self.modules():
            if isinstance(module, RMSNorm):
                module.weight.data += 1


class Qwen35Text(Family):
    decoder = Qwen35Decoder
    qk_norm = True
    max_window = MAX_WINDOW
    modeling = "transformers.models.qwen3_5.modeling_qwen3_5"

    def layer_shape(self, text: PreTrainedConfig) -> LayerShape:
        heads = text.linear_num_key_heads, text.linear_num_value_heads
        delta = DeltaShape(*heads, text.linear_key_head_dim, text.linear_value_head_dim, text.linear_conv_kernel_dim)
        return replace(super().layer_shape(text), gated=True, delta=delta)

    def rotary(self, text: PreTrainedConfig, head_dim: int) -> MultimodalRotary:
        return MultimodalRotary(text, head_dim, default_sections=(11, 11, 10), interleaved=True)

    def why_generic(self, text: PreTrainedConfig) -> None:
        """On transformers' layers, a recurrent state could not be rolled back."""

    def prepare_transformers(self, device: torch.device) -> None:
        """transformers binds fla's GPU kernels if it can import them, and on a CPU they warn and then fail."""
        if device.type == "cpu" and "fla" not in sys.modules:
            sys.modules["fla"] = None  # type: ignore[assignment]
            try:
                import_module(self.modeling)
            finally:
                del sys.modules["fla"]


class Qwen35(QwenImages):
    loads_as_causal_lm = True
