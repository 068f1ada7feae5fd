"""What makes a drafter load cleanly in another engine and then draft badly."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.config import SLIDING, DFlashConfig
from specdec.drafters.dflash.model import DFlash
from specdec.drafters.dflash.speculators import is_speculators
from specdec.layers.fusion import load_weights
from specdec.storage.files import read_json
from specdec.storage.hub import read_tensors
from specdec.targets.config import TargetConfig
from specdec.targets.frontend import Frontend


def check_tensors(checkpoint: DFlashCheckpoint) -> None:
    """None is missing, surplus or of another shape. On the meta device, nothing is copied."""
    with torch.device("meta"):
        model = DFlash(checkpoint.config)
    load_weights(model, checkpoint.config.shape, checkpoint.tensors, checkpoint.name)


def served_dtype(target: TargetConfig) -> torch.dtype:
    """The type that the target's config names. SGLang runs a drafter in the one that its own config names."""
    dtype: Any = target.source.dtype or target.source.get_text_config().dtype
    return dtype or torch.float32


def find_faults(folder: Path, checkpoint: DFlashCheckpoint, dtype: torch.dtype | None = None) -> Iterator[str]:
    """What we read generously in these files and other engines do not. An export has none of these.

    `dtype` is the target's.
    """
    raw, config = read_json(folder / "config.json"), checkpoint.config
    layers = raw["transformer_layer_config"] if is_speculators(raw) else raw
    ropes = [layers, *(layers.get(key) or {} for key in ("rope_parameters", "rope_scaling"))]
    if not is_speculators(raw):
        if any(name.endswith("_codebook.weight") for name, _ in read_tensors(folder)):
            yield "The codebooks' names end in .weight, which serving engines do not load."
        yield from misplaced_keys(raw, config)
        own, wanted = raw.get("dtype") or raw.get("torch_dtype") or "float32", str(dtype).removeprefix("torch.")
        if dtype is not None and own != wanted:
            yield f"Its dtype is {own} and the target's {wanted}, so SGLang runs the two in different types."
    elif config.common_causality == raw.get("sliding_window_non_causal", True):
        yield "vLLM takes sliding_window_non_causal, or true without it, for all layers, and so gets the wrong mask."
    if config.sliding_window and SLIDING in config.layer_types and not layers.get("use_sliding_window"):
        yield "There is a sliding_window without use_sliding_window, so transformers drops it."
    if any(rope.get("partial_rotary_factor") not in (None, 1) or rope.get("mrope_section") for rope in ropes):
        yield "It has the target's partial_rotary_factor or mrope_section, though a drafter has plain RoPE."
    if not any("rope_theta" in rope for rope in ropes):
        yield "No rope_theta is given, so each engine takes its own default."
    if "block_size" not in raw | (raw.get("dflash_config") or {}):
        yield "No block_size is given, so each engine takes its own default."
    if list(config.target_layer_ids) != sorted(config.target_layer_ids):
        yield "The target layers are out of order, and an engine may collect them in order."


def misplaced_keys(raw: dict[str, Any], config: DFlashConfig) -> Iterator[str]:
    """In the authors' layout, each engine looks for a setting in a place of its own."""
    nested = raw.get("dflash_config") or {}
    if raw.get("num_target_layers") is None:
        yield "num_target_layers is not at the top level, where the authors' code needs it."
    if not nested.keys() >= {"target_layer_ids", "mask_token_id"}:
        yield "target_layer_ids or mask_token_id is not in dflash_config, where vLLM 0.26 needs them."
    if config.common_causality is not None and raw.get("is_causal") is None:
        yield "All layers share one mask and is_causal does not say which, so engines may differ."
    if config.overrides_masks and nested.get("causal") is None and not nested.get("use_swa"):
        yield "is_causal is not repeated as causal in dflash_config, which is all that vLLM 0.26 reads."
    in_layer_types = SLIDING in (raw.get("layer_types") or ()) and raw.get("sliding_window") == config.sliding_window
    if SLIDING in config.layer_types and not in_layer_types:
        yield "layer_types and sliding_window do not hold its window, so engines may differ."


def find_cautions(checkpoint: DFlashCheckpoint, target: Frontend, layout: str) -> list[str]:
    """What no export can mend."""
    config, cautions = checkpoint.config, []
    if target.config.layers - 1 in config.target_layer_ids:
        cautions.append(
            "It reads the target's last layer, after the final norm as transformers gives it. "
            "vLLM gives that layer before the norm, and SGLang 1.0.1 not at all."
        )
    if config.mask_token_id in target.eos_token_ids:
        cautions.append(f"Its mask token, {config.mask_token_id}, is also a token that ends the target's turns.")
    if layout == "speculators" and config.common_causality is None:
        cautions.append(
            "It has mixed masks: its sliding layers are causal inside the block, and its full ones are not. "
            "From this layout, vLLM makes them all causal."
        )
    if layout == "speculators" and SLIDING in config.layer_types and config.sliding_window:
        cautions.append(
            "speculators counts a window from the anchor and not from each slot, so its logits differ "
            f"once the context and the block pass {config.sliding_window} tokens."
        )
    if layout == "speculators" and config.unknown:
        cautions.append(f"This layout has no place for {', '.join(config.unknown)} from its dflash_config.")
    return cautions


def portable(checkpoint: DFlashCheckpoint, target_layers: int, dtype: torch.dtype | None = None) -> DFlashCheckpoint:
    """The same drafter with the full head, with its target layers in order, and in `dtype`."""
    ids, fc = checkpoint.config.target_layer_ids, checkpoint.tensors["fc.weight"]
    order = sorted(range(len(ids)), key=ids.__getitem__)
    config = replace(checkpoint.config, target_layer_ids=tuple(sorted(ids)), num_target_layers=target_layers)
    tensors = checkpoint.tensors | {"fc.weight": fc.unflatten(1, (len(ids), -1))[:, order].flatten(1)}
    tensors = {name: tensor.to(dtype or tensor.dtype) for name, tensor in tensors.items()}
    return replace(checkpoint, config=config, tensors=tensors, vocabulary=None)
