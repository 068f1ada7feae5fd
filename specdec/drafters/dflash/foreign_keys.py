"""The keys that vLLM, SGLang and other trainers put in a drafter's config.json, beside the DFlash authors' own."""

import json
from pathlib import Path
from typing import Any

from specdec.errors import require

# Each changes a drafter's maths in a way that we do not follow, unless it has one of these values or none.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "shift_label": (False,),
    "attention_value_scale": (1,),
    "logit_scale": (1,),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
    "no_rope_layers": ([],),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "attention_mode": ("gqa", "mha"),
    "use_attn_output_gate": (False,),
    "clip_attn_output": (),
    "clip_mlp_output": (),
    "use_gemma_norm": (False,),
    "zero_centered_gamma": (False, {}),
    "use_hc": (False,),
    "use_aux_hidden_state": (True,),
    "has_own_lm_head": (False,),
    "projector_type": (),
    "mtp_t1_residual": (False,),
}
MASK_KEYS = ("is_causal", "causal", "use_swa", "swa_window_size")


def refuse_unsupported(keys: dict[str, Any], name: str | Path, **expected: object) -> None:
    """`expected` are further keys, each with the one value that is supported."""
    for key, neutral in (UNSUPPORTED | {key: (value,) for key, value in expected.items()}).items():
        require(
            keys.get(key) in (None, *neutral),
            f"{name} has {key}={json.dumps(keys.get(key))} in its config.json, which is not supported: "
            "use a drafter that was trained without it.",
        )


def in_authors_terms(raw: dict[str, Any], name: str | Path) -> dict[str, Any]:
    """`raw` with vLLM's keys for masks and windows turned into `is_causal`, `layer_types` and `sliding_window`."""
    nested = raw.get("dflash_config") or {}
    given = [(key, keys[key]) for keys in (raw, nested) for key in MASK_KEYS if keys.get(key) is not None]
    for key, value in given:
        is_size = key == "swa_window_size"
        valid = type(value) is int and value > 0 if is_size else value in (True, False)
        wanted = "a positive integer" if is_size else "true or false"
        require(valid, f"{name} has {key} {value!r} in its config.json: give {wanted}.")
    causal, own = {bool(value) for key, value in given if key in ("is_causal", "causal")}, dict(given)
    require(len(causal) < 2, f"{name} has an is_causal and a causal that differ in its config.json: remove one.")
    changes: dict[str, Any] = {"is_causal": causal.pop()} if causal else {}

    slides = "sliding_attention" in (raw.get("layer_types") or ())
    if own.get("use_swa") or (slides and "swa_window_size" in own):
        changes["sliding_window"] = own.get("swa_window_size", raw.get("sliding_window"))
        require(changes["sliding_window"], f"{name} has use_swa and no window in its config.json: add swa_window_size.")
    if own.get("use_swa") and not slides:  # every layer gets the window, and keeps the mask of a full one
        layers = raw.get("num_hidden_layers")
        require(isinstance(layers, int), f"{name} has no num_hidden_layers in its config.json: add it.")
        changes = {"is_causal": False, "layer_types": ["sliding_attention"] * raw["num_hidden_layers"]} | changes
    return raw | changes
