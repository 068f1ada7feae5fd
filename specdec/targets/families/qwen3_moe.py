"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B."""

from transformers import PreTrainedConfig

from specdec.ops.routing import ExpertShape
from specdec.targets.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    def experts(self, text: PreTrainedConfig) -> ExpertShape | None:
        layers, step = range(text.num_hidden_layers), text.decoder_sparse_step
        dense = frozenset(index for index in layers if index in text.mlp_only_layers or (index + 1) % step)
        sizes = text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size
        return ExpertShape(*sizes, text.norm_topk_prob, dense_layers=dense) if text.num_experts else None

    def layer_types(self, text: PreTrainedConfig) -> list[str]:
        return ["sliding_attention" if text.sliding_window else "full_attention"] * text.num_hidden_layers
