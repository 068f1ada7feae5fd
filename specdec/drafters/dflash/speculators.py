"""Between the DFlash authors' layout and that of the `speculators` package, whose tensors have the same names."""

from pathlib import Path
from typing import Any

from specdec.drafters.dflash.config import DFLASH2_KEYS, SCALE_KEYS, DFlashConfig
from specdec.drafters.dflash.foreign_keys import refuse_unsupported
from specdec.drafters.layer_config import FULL
from specdec.drafters.speculators import speculators_header
from specdec.errors import require
from specdec.targets.config import TargetConfig

OWN_KEYS = ("architectures", "dflash_config", "num_target_layers", "is_causal")


def to_authors_json(raw: dict[str, Any], name: str | Path) -> dict[str, Any]:
    kind, layers, ids = (
        raw.get(key) for key in ("speculators_model_type", "transformer_layer_config", "aux_hidden_state_layer_ids")
    )
    require(kind in ("dflash", "dflash2", "dspark"), f"{name} is a {kind!r} speculator, which specdec does not read.")
    require(isinstance(layers, dict), f"{name} has no transformer_layer_config in its config.json: add it.")
    require(
        isinstance(ids, list) and all(isinstance(layer, int) and layer > 0 for layer in ids),
        f"{name} has aux_hidden_state_layer_ids {ids!r} in its config.json: give a list of integers from 1.",
    )
    assert isinstance(layers, dict) and isinstance(ids, list)
    refuse_unsupported(raw, name, target_hidden_size=layers.get("hidden_size"))
    own = {"block_size": raw.get("block_size", 8), "mask_token_id": raw.get("mask_token_id")}
    own |= {"target_layer_ids": [layer - 1 for layer in ids], "sample_from_anchor": raw.get("sample_from_anchor")}
    own |= {key: raw.get(key) for key in DFLASH2_KEYS if kind == "dflash2"}
    return {key: value for key, value in layers.items() if key not in (*OWN_KEYS, "model_type")} | {
        "architectures": ["DFlash2DraftModel" if kind == "dflash2" else "DFlashDraftModel"],
        "dflash_config": own,
        "is_causal": False if raw.get("sliding_window_non_causal", kind == "dflash2") else None,
    }


def check_expressible(config: DFlashConfig, name: object, other_layout: str = "dflash") -> None:
    fix = f"which the speculators layout cannot hold: use export.layout={other_layout}."
    require(not (config.is_causal and FULL in config.layer_types), f"{name} has causal full layers, {fix}")
    for key in SCALE_KEYS:
        neutral = (None, 0) if key == "final_logit_softcapping" else (None, 1)
        require(getattr(config, key) in neutral, f"{name} has {key}, {fix}")


def to_speculators_json(config: DFlashConfig, target: TargetConfig) -> dict[str, Any]:
    authors, kind = config.to_json(), "dflash2" if config.is_dflash2 else "dflash"
    return {
        "architectures": authors["architectures"],
        **speculators_header(kind, config.block_size - 1, target),
        "transformer_layer_config": {key: value for key, value in authors.items() if key not in OWN_KEYS},
        "aux_hidden_state_layer_ids": [layer + 1 for layer in config.target_layer_ids],
        "block_size": config.slots,
        "mask_token_id": config.mask_token_id,
        "draft_vocab_size": config.vocab_size,
        "sample_from_anchor": config.sample_from_anchor,
        # vLLM takes this for the mask of every layer, and speculators only for that of the sliding ones.
        "sliding_window_non_causal": config.common_causality is False,
    } | {key: getattr(config, key) for key in DFLASH2_KEYS if config.is_dflash2}
