"""What a file in families/ declares. The rest of specdec asks these classes, and never a family's name."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image
from transformers import PreTrainedConfig

from specdec.layers.rotary import ROPE_TYPES, Rotary
from specdec.layers.shape import LayerShape
from specdec.ops.routing import ExpertShape
from specdec.targets.config import TargetConfig
from specdec.targets.decoder import Decoder
from specdec.targets.frontend import Tiles
from specdec.targets.vision import VisionTower


class Family:
    """A language model. `text` is transformers' config of it."""

    decoder: type[Decoder] = Decoder
    qk_norm = False
    qkv_bias = False  # even where the config has no attention_bias
    max_window = sys.maxsize  # the most tokens of a request that one step can verify

    def layer_shape(self, text: PreTrainedConfig) -> LayerShape:
        bias = getattr(text, "attention_bias", False)
        return LayerShape(
            hidden=text.hidden_size,
            intermediate=self.intermediate(text),
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_dim=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
            eps=text.rms_norm_eps,
            qk_norm=self.qk_norm,
            qkv_bias=bias or self.qkv_bias,
            out_bias=bias,
            mlp_bias=getattr(text, "mlp_bias", False),
            experts=self.experts(text),
        )

    def intermediate(self, text: PreTrainedConfig) -> int:
        return text.intermediate_size

    def experts(self, text: PreTrainedConfig) -> ExpertShape | None:
        return None

    def layer_types(self, text: PreTrainedConfig) -> list[str]:
        return getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers

    def rotary(self, text: PreTrainedConfig, head_dim: int) -> Rotary:
        return Rotary(text, head_dim)

    def max_positions(self, text: PreTrainedConfig) -> int:
        return text.max_position_embeddings

    def why_generic(self, text: PreTrainedConfig) -> str | None:
        if text.hidden_act != "silu":
            return f"specdec's decoder lacks the activation {text.hidden_act!r}"
        kind = text.rope_parameters.get("rope_type", "default")
        return None if kind in ROPE_TYPES else f"specdec's decoder lacks the RoPE scaling {kind!r}"

    def prepare_transformers(self, device: torch.device) -> None:
        """Called before transformers' own model of the family is built for `device`."""


class ImageFamily(ABC):
    """A vision tower in front of a language model, whose family is that of the `text_config`."""

    tower: type[VisionTower]
    processor_is_optional = False  # whether a checkpoint without its files serves for text
    loads_as_causal_lm = False  # whether transformers loads the language model alone, so an adapter may be for that
    renamed_modules: Mapping[str, str] = {}  # from patterns of their names in older adapters to transformers' names now

    @abstractmethod
    def load_processor(self, config: TargetConfig, tokenizer: Any) -> Any:
        """It has a `chat_template`, an `image_token` and transformers' `image_processor`."""

    @abstractmethod
    def lay_out_images(self, processor: Any, text: str, images: Sequence[Image]) -> tuple[str, Tiles]:
        """The text with each image's marker expanded to its tokens, and the tiles that the tower reads."""

    @abstractmethod
    def page_tokens(self, processor: Any, edge: int) -> int:
        """Room for a prompt with one page, which has up to `edge` pixels a side."""
