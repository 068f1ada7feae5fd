"""The layers of DFlash, DSpark and EAGLE-3, in the keys of a transformers config."""

from typing import Any

from transformers import Qwen3Config

from specdec.errors import SpecdecError, first_line, require
from specdec.layers.shape import LayerShape

FULL, SLIDING = "full_attention", "sliding_attention"


def check_shape(shape: LayerShape) -> None:
    require(shape.heads % shape.kv_heads == 0, "The drafter's heads must be a multiple of its kv_heads.")
    require(shape.head_dim % 2 == 0, f"The drafter's head_dim is {shape.head_dim}: rotation needs an even one.")


def qwen3_config(fields: dict[str, Any], name: object) -> Any:
    """transformers knows the older spellings of RoPE's settings. Qwen3's config holds all that Llama's does."""
    try:
        return Qwen3Config(**fields)
    except Exception as error:  # transformers' validators share no base class
        raise SpecdecError(f"{name} has a config.json that transformers refuses ({first_line(error)}).") from error


def shape_of(config: Any, qk_norm: bool, mlp_bias: bool = False) -> LayerShape:
    sizes = config.hidden_size, config.intermediate_size, config.num_attention_heads, config.num_key_value_heads
    biases = config.attention_bias, config.attention_bias, mlp_bias
    return LayerShape(*sizes, config.head_dim, config.rms_norm_eps, qk_norm, *biases)


def shape_json(shape: LayerShape) -> dict[str, Any]:
    return {
        "hidden_act": "silu",
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "attention_bias": shape.qkv_bias,
        "rms_norm_eps": shape.eps,
    }
