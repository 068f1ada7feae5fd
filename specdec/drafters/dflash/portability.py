"""DFlash in other engines: its export, and what makes it load cleanly there and then draft badly."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from specdec.drafters.dflash.config import DFlashConfig
from specdec.drafters.dflash.speculators import check_expressible, to_speculators_json
from specdec.drafters.exportable import Export, Exportable
from specdec.drafters.layer_config import SLIDING
from specdec.drafters.speculators import is_speculators
from specdec.errors import SpecdecError
from specdec.storage.files import read_json
from specdec.storage.hub import read_tensors
from specdec.targets.config import TargetConfig
from specdec.targets.frontend import Frontend
from specdec.targets.target import Target


class PortableDFlash(Exportable):
    """The half of DFlashCheckpoint that `specdec export` uses."""

    layouts = ("dflash", "speculators")
    config: DFlashConfig
    one_mask_in_vllm = True  # from the speculators layout, for all layers

    def export(self, layout: str, target: TargetConfig, load_target: Callable[[], Target]) -> Export:
        """With the full head, and with its target layers in order."""
        ids, fc = self.config.target_layer_ids, self.tensors["fc.weight"]
        order = sorted(range(len(ids)), key=ids.__getitem__)
        config = replace(self.config, target_layer_ids=tuple(sorted(ids)), num_target_layers=target.layers)
        export = Export(
            config=config.to_json(),
            tensors=self.tensors | {"fc.weight": fc.unflatten(1, (len(ids), -1))[:, order].flatten(1)},
            title="DFlash2" if config.is_dflash2 else "DFlash",
            method="dflash",
            layers=len(config.layer_types),
            feature_layers=config.target_layer_ids,
        )
        if config.is_dflash2:
            export.vllm_note = "vLLM's line is for 0.35: 0.26 has no DFlash2, so for that one train drafter=dflash."
        if config.input_embedding_scale not in (None, 1):
            export.no_sglang = "it ignores the drafter's input_embedding_scale."
            if not config.is_dflash2:
                export.no_vllm = "it ignores a DFlash drafter's input_embedding_scale."
        if config.sample_from_anchor and layout == "dflash":
            raise SpecdecError(
                f"{self.name} samples from the anchor, which the authors' code ignores: use export.layout=speculators."
            )
        if layout == "speculators":
            check_expressible(config, self.name)
            export.config = to_speculators_json(config, target)
            export.no_sglang = "it does not read this layout. Use export.layout=dflash."
            if config.common_causality is None:
                export.no_vllm = "in this layout it gives all layers one mask. Use export.layout=dflash."
            if config.sample_from_anchor:
                export.no_vllm = "it is not known to let a DFlash drafter sample from the anchor."
        return export

    def cautions(self, layout: str, target: Frontend) -> Iterator[str]:
        config = self.config
        if config.mask_token_id in target.eos_token_ids:
            yield f"Its mask token, {config.mask_token_id}, is also a token that ends the target's turns."
        if layout != "speculators":
            return
        if config.common_causality is None and self.one_mask_in_vllm:
            yield (
                "It has mixed masks: its sliding layers are causal inside the block, and its full ones are not. "
                "From this layout, vLLM makes them all causal."
            )
        if SLIDING in config.layer_types and config.sliding_window:
            yield (
                "speculators counts a window from the anchor and not from each slot, so its logits differ "
                f"once the context and the block pass {config.sliding_window} tokens."
            )
        if config.unknown:
            yield f"This layout has no place for {', '.join(config.unknown)} from its dflash_config."

    def faults(self, folder: Path, target: TargetConfig) -> Iterator[str]:
        raw, config = read_json(folder / "config.json"), self.config
        layers = raw["transformer_layer_config"] if is_speculators(raw) else raw
        ropes = [layers, *(layers.get(key) or {} for key in ("rope_parameters", "rope_scaling"))]
        yield from self.layout_faults(folder, raw)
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

    def layout_faults(self, folder: Path, raw: dict[str, Any]) -> Iterator[str]:
        """Those that depend on the layout of `raw`, the folder's config.json."""
        if not is_speculators(raw):
            if any(name.endswith("_codebook.weight") for name, _ in read_tensors(folder)):
                yield "The codebooks' names end in .weight, which serving engines do not load."
            yield from misplaced_keys(raw, self.config)
        elif self.config.common_causality == raw.get("sliding_window_non_causal", True):
            yield (
                "vLLM takes sliding_window_non_causal, or true without it, for all layers, and so gets the wrong mask."
            )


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
