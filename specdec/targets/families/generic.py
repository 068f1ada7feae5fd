"""What the config of a family that we have no decoder for tells of it."""

from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PreTrainedConfig,
    Qwen3Config,
)

from specdec.errors import require
from specdec.layers.rotary import Rotary
from specdec.layers.shape import LayerShape
from specdec.targets.family import Family

ATTENTION_KINDS = {"full_attention", "sliding_attention"}
# These act only on long sequences, so the trial at loading would not show them.
LONG_RANGE_KEYS = ("attention_chunk_size", "attn_temperature_tuning", "index_topk")


class Generic(Family):
    """Its shape and rotary are only the defaults of a new drafter: the model has its own."""

    def layer_shape(self, text: PreTrainedConfig) -> LayerShape:
        hidden, heads = text.hidden_size, first_size(text, "num_attention_heads")
        return LayerShape(
            hidden=hidden,
            intermediate=first_size(text, "intermediate_size", "ffn_dim", "n_inner") or 4 * hidden,
            heads=heads,
            kv_heads=first_size(text, "num_key_value_heads") or heads,
            head_dim=(first_size(text, "head_dim") or hidden // heads) // 2 * 2,
            eps=getattr(text, "rms_norm_eps", None) or 1e-6,
        )

    def layer_types(self, text: PreTrainedConfig) -> list[str]:
        return ["full_attention"] * text.num_hidden_layers  # a window is read from its layer's mask

    def rotary(self, text: PreTrainedConfig, head_dim: int) -> Rotary:
        theta = max(rope.get("rope_theta") or 10_000.0 for rope in ropes_of(text))
        return Rotary(Qwen3Config(rope_parameters={"rope_type": "default", "rope_theta": theta}), head_dim)

    def max_positions(self, text: PreTrainedConfig) -> int:
        """Past its original length, longrope changes every angle, so a token and a window would differ."""
        longropes = [rope for rope in ropes_of(text) if rope.get("rope_type") == "longrope"]
        limits = [rope["original_max_position_embeddings"] for rope in longropes]
        return min([first_size(text, "max_position_embeddings") or 2048, *limits])


def ropes_of(text: PreTrainedConfig) -> list[dict[str, Any]]:
    given = getattr(text, "rope_parameters", None) or {}
    return [rope for rope in given.values() if isinstance(rope, dict)] or [given]  # some have one per kind of layer


def refuse_by_name(name: str | Path, source: PreTrainedConfig) -> None:
    text, it = source.get_text_config(), f"{name} is a {source.model_type!r} model"
    fix = "use a causal language model made of attention layers."
    # Some language models, such as Mistral's newer ones, are published only behind a vision tower.
    loaders = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    model = next((classes[type(source)] for classes in loaders if type(source) in classes), None)
    causal = model is not None and not source.is_encoder_decoder
    sized = all(first_size(text, key) for key in ("hidden_size", "num_hidden_layers", "vocab_size"))
    require(causal and sized, f"{it}, which is not supported: {fix}")
    others = sorted(set(getattr(text, "layer_types", None) or ()) - ATTENTION_KINDS)
    require(not others, f"{it}, whose {' and '.join(others)} layers are not supported: {fix}")
    # Layer types say more than the class: Granite 4 has one class for its hybrids and its plain transformers.
    stateful = getattr(model, "_is_stateful", False) and not getattr(text, "layer_types", None)
    require(not stateful, f"{it}, whose recurrent state cannot be rolled back after a refused draft: {fix}")
    for key in LONG_RANGE_KEYS:
        require(not getattr(text, key, None), f"{it}, whose {key} is not supported: use another model.")
    require(first_size(text, "num_attention_heads"), f"{it}, which has no attention: use one that has.")


def first_size(config: PreTrainedConfig, *keys: str) -> int:
    """0 if none of the keys has one."""
    sizes = (vars(config).get(config.attribute_map.get(key, key)) or getattr(config, key, None) for key in keys)
    return next((size for size in sizes if isinstance(size, int) and size > 0), 0)
