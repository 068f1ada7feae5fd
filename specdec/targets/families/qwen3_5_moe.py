"""Qwen3.5's mixtures of experts, such as Qwen3.5-35B-A3B. Their vision tower is that of the dense models."""

from transformers import PreTrainedConfig

from specdec.ops.routing import ExpertShape
from specdec.targets.families.qwen3_5 import Qwen35Text


class Qwen35MoeText(Qwen35Text):
    modeling = "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe"

    def experts(self, text: PreTrainedConfig) -> ExpertShape:
        sizes = text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size
        return ExpertShape(*sizes, shared=text.shared_expert_intermediate_size)

    def intermediate(self, text: PreTrainedConfig) -> int:
        """No layer is dense, so this only sizes a new drafter: as wide as what a token passes through."""
        return text.num_experts_per_tok * text.moe_intermediate_size + text.shared_expert_intermediate_size
