"""EAGLE-3's config.json, in the flat layout of SpecForge and the EAGLE authors and in that of `speculators`."""

import logging
from collections.abc import Mapping
from typing import Any

from specdec.drafters.eagle3.config import FLAGS, Eagle3Config
from specdec.drafters.layer_config import FULL, SLIDING, qwen3_config, shape_json, shape_of
from specdec.drafters.speculators import is_speculators, speculators_header
from specdec.errors import SpecdecError, require
from specdec.targets.config import TargetConfig

log = logging.getLogger(__name__)

# At the top level these count as transformers' `hidden_states` do, where 0 is the embeddings. In `eagle_config` they
# are the layers whose outputs are read, and so one lower.
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
USUAL_DRAFTS = 7  # the rounds that SpecForge and the EAGLE authors train
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
# transformers would warn of the ids, and make windows that the trainers of a flat layout do not apply.
UNREAD = ("pad_token_id", "bos_token_id", "eos_token_id", "use_sliding_window")
# Other values make another model of the same tensors.
ONLY_VALUES = {
    "hidden_act": "silu",
    "logit_scale": 1,
    "parallel_draft_step": 1,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


def is_eagle3(raw: Mapping[str, Any]) -> bool:
    if "speculators_model_type" in raw:
        return raw["speculators_model_type"] == "eagle3"
    # The EAGLE authors' own call themselves plain Llamas.
    architectures = str(raw.get("architectures"))
    return "Eagle3" in architectures or ("LlamaForCausalLM" in architectures and "draft_vocab_size" in raw)


def is_deepspec(raw: Mapping[str, Any]) -> bool:
    """DeepSeek's are flat too, but start from the target's config and have keys of their own."""
    return raw.keys() >= {"target_layer_ids", "ttt_length"} and not is_speculators(raw)


def from_json(raw: dict[str, Any], name: object) -> Eagle3Config:
    """Either layout. Its `target_layer_ids` are empty where the file leaves them to the target's depth."""
    require(is_eagle3(raw), f"{name} is no EAGLE-3 drafter: give one, or choose the drafter= that it was trained as.")
    layer, nested = raw.get("transformer_layer_config") if is_speculators(raw) else raw, raw.get("eagle_config") or {}
    if not isinstance(layer, dict) or not isinstance(nested, dict):
        raise SpecdecError(f"{name} needs objects as transformer_layer_config and eagle_config: mend its config.json.")
    if is_speculators(raw):
        family, drafts = layer.get("model_type", "qwen3"), proposed_tokens(raw)
        if "norm_before_residual" not in raw:
            log.warning("%s has no norm_before_residual: it is off as in speculators, though vLLM turns it on.", name)
    elif is_deepspec(raw):
        family, drafts = raw.get("model_type"), raw["ttt_length"]
    else:
        family, drafts = "qwen3" if "Qwen3For" in str(raw["architectures"]) else "llama", raw.get("speculative_tokens")
    require(family in ("llama", "qwen3"), f"{name} has {family} layers: only llama and qwen3 are supported.")
    own = {key: value for keys in (layer, raw, nested) for key, value in keys.items() if value is not None}
    for key, only in ONLY_VALUES.items():
        require(own.get(key, only) == only, f"{name} has {key} {own.get(key)!r}: only {only!r} is supported.")
    counts = {key: layer.get(key) for key in SIZES} | {"speculative_tokens": USUAL_DRAFTS if drafts is None else drafts}
    for key, count in counts.items():
        require(type(count) is int and count > 0, f"{name} has {key} {count!r} in its config.json: give 1 or more.")
    for flag in FLAGS:
        require(own.get(flag) in (None, True, False), f"{name} has {flag} {own.get(flag)!r}: give true or false.")

    parsed = parse_layer(layer, family, name)
    return Eagle3Config(
        shape=shape_of(parsed, family == "qwen3", bool(layer.get("mlp_bias"))),
        windows=tuple(layer.get("sliding_window") if kind == SLIDING else None for kind in parsed.layer_types),
        vocab_size=parsed.vocab_size,
        max_positions=parsed.max_position_embeddings,
        rope_parameters={key: value for key, value in parsed.rope_parameters.items() if "mrope" not in key},
        block_size=1 + (drafts or USUAL_DRAFTS),
        target_layer_ids=layer_ids(raw, nested, name),
        target_hidden_size=own.get("target_hidden_size", parsed.hidden_size),
        **{flag: bool(own.get(flag)) for flag in FLAGS},
    )


def parse_layer(layer: dict[str, Any], family: str, name: object) -> Any:
    fields = {key: value for key, value in layer.items() if value is not None and key not in UNREAD}
    match fields.get("rope_scaling"):
        case {"type": "mrope"} | {"rope_type": "mrope"}:  # Qwen2.5-VL's, which is plain RoPE on text
            del fields["rope_scaling"]
    if family == "llama":
        heads = layer["num_attention_heads"]
        fields = {"head_dim": layer["hidden_size"] // heads, "num_key_value_heads": heads} | fields
    return qwen3_config(fields, name)


def proposed_tokens(raw: dict[str, Any]) -> Any:
    match raw:
        case {"speculators_config": {"proposal_methods": [{"speculative_tokens": count}, *_]}}:
            return count
    return None


def layer_ids(raw: dict[str, Any], nested: dict[str, Any], name: object) -> tuple[int, ...]:
    key = "target_layer_ids" if is_deepspec(raw) and not raw.get(LAYER_IDS) else LAYER_IDS
    ids, first = (raw[key], int(key == LAYER_IDS)) if raw.get(key) else (nested.get(key) or [], 0)
    require(
        isinstance(ids, list) and all(type(layer) is int and layer >= first for layer in ids),
        f"{name} has {key} {ids!r} in its config.json: give a list of integers from {first}.",
    )
    return tuple(layer - first for layer in ids)


def to_flat_json(config: Eagle3Config, draft_vocab_size: int | None) -> dict[str, Any]:
    """Without a `draft_vocab_size`, vLLM and SGLang take the target's head."""
    return {
        "architectures": ["Eagle3Qwen3ForCausalLM" if config.shape.qk_norm else "LlamaForCausalLMEagle3"],
        **layer_json(config),
        **own_json(config, draft_vocab_size),
        "eagle_config": {LAYER_IDS: list(config.target_layer_ids), "use_aux_hidden_state": True},
        "speculative_tokens": config.block_size - 1,
    }


def to_speculators_json(config: Eagle3Config, draft_vocab_size: int | None, target: TargetConfig) -> dict[str, Any]:
    return {
        "architectures": ["Eagle3DraftModel"],
        **speculators_header("eagle3", config.block_size - 1, target),
        "transformer_layer_config": layer_json(config),
        **own_json(config, draft_vocab_size),
    }


def own_json(config: Eagle3Config, draft_vocab_size: int | None) -> dict[str, Any]:
    return {
        "draft_vocab_size": draft_vocab_size,
        "target_hidden_size": config.target_hidden_size,
        LAYER_IDS: [layer + 1 for layer in config.target_layer_ids],
    } | {flag: getattr(config, flag) for flag in FLAGS}


def layer_json(config: Eagle3Config) -> dict[str, Any]:
    shape, window = config.shape, max(filter(None, config.windows), default=None)
    layer_types = [SLIDING if size else FULL for size in config.windows]
    return {
        "model_type": "qwen3" if shape.qk_norm else "llama",
        **shape_json(shape),
        "mlp_bias": shape.mlp_bias,
        "num_hidden_layers": len(config.windows),
        "num_aux_hidden_states": len(config.target_layer_ids),
        "rope_parameters": config.rope_parameters,
        "max_position_embeddings": config.max_positions,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": False,
    } | ({"layer_types": layer_types, "sliding_window": window, "use_sliding_window": True} if window else {})
