"""DSpark on disk, in the flat layout and in that of `speculators`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from specdec.drafters.dflash.checkpoint import DFlashCheckpoint, is_headless_dspark
from specdec.drafters.dflash.speculators import check_expressible
from specdec.drafters.dspark.config import DSparkConfig
from specdec.drafters.dspark.drafter import DSparkDrafter
from specdec.drafters.dspark.model import DSpark
from specdec.drafters.exportable import Export
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.speculators import is_speculators, vocabulary_maps
from specdec.targets.config import TargetConfig
from specdec.targets.target import Target

W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"


class DSparkCheckpoint(DFlashCheckpoint):
    """In memory W2 has a row for each of the target's tokens, even if the file's has not."""

    config: DSparkConfig
    layouts = ("flat", "speculators")
    one_mask_in_vllm = False

    def own_model(self) -> DSpark:
        return DSpark(self.config)

    def own_drafter(self) -> DSparkDrafter:
        return DSparkDrafter(self)

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        is_named = raw.get("speculators_model_type") == "dspark" or "DSpark" in str(raw.get("architectures"))
        return is_named and not is_headless_dspark(raw)

    @classmethod
    def read_config(cls, raw: dict[str, Any], name: str | Path) -> DSparkConfig:
        return DSparkConfig.from_json(raw, name)

    @classmethod
    def read(cls, name: str | Path) -> Self:
        checkpoint = super().read(name)
        tokens, rows = checkpoint.vocabulary, checkpoint.tensors.get(W2)
        if tokens and rows is not None and rows.shape == (len(tokens), checkpoint.config.markov_rank):
            # A bias counts only against the others, so it is the mean row that favours a token least.
            whole = rows.mean(dim=0).repeat(checkpoint.config.vocab_size, 1)
            checkpoint.tensors[W2] = whole.index_copy_(0, torch.tensor(tokens), rows)
        return checkpoint

    def adapted(self, target: TargetConfig, settings: DrafterSettings | None) -> Self:
        top_k = settings.options.get("draft_top_k") if settings else None
        return replace(self, config=self.config.with_top_k(top_k))

    def export(self, layout: str, target: TargetConfig, load_target: Callable[[], Target]) -> Export:
        export = replace(super().export("flat", target, load_target), title="DSpark", method="dspark")
        config, size = replace(self.config, target_layer_ids=export.feature_layers), self.config.vocab_size
        # A drafter that came with a reduced head has learnt no bias for the other tokens.
        if (tokens := self.vocabulary) and "lm_head" in self.copies:
            reduced = {W2: self.tensors[W2][tokens], "lm_head.weight": self.copies["lm_head"][1]}
            export.tensors |= reduced | vocabulary_maps(tokens, size)
            export.borrows, size = "embeddings", len(tokens)
            export.no_sglang = "it is not known to take a DSpark with a reduced vocabulary."
        if config.markov_head_type != "vanilla":
            export.no_vllm = f"it has only the vanilla Markov head, and this one is {config.markov_head_type}."
        if layout == "speculators":
            check_expressible(config, self.name, "flat")
            export.config = config.to_speculators_json(target)
            if config.sample_from_anchor:
                export.vllm_note = (
                    "vLLM's line is for 0.35: from this layout 0.26 does not sample from the anchor, and would accept "
                    "almost nothing. For that one, use export.layout=flat."
                )
        export.config["draft_vocab_size"] = size
        return export

    def layout_faults(self, folder: Path, raw: dict[str, Any]) -> Iterator[str]:
        config, flat = self.config, not is_speculators(raw)
        nested = (raw if flat else raw["transformer_layer_config"]).get("dflash_config") or {}
        if flat and "Qwen3DSparkModel" not in (raw.get("architectures") or ()):
            yield "Its architecture is not Qwen3DSparkModel, so vLLM takes it for DeepSeek-V4's drafter."
        if flat and "markov_rank" not in raw:
            yield "markov_rank is not at the top level, where vLLM needs it."
        if flat and not config.sample_from_anchor and not raw.get("dspark_bonus_anchor"):
            yield "It does not sample from the anchor, and lacks the dspark_bonus_anchor that tells vLLM 0.26 so."
        if raw.get("sample_from_anchor") is None and config.sample_from_anchor != flat:
            yield "No sample_from_anchor is given, so engines may differ."
        if "target_layer_ids" not in nested and len(config.target_layer_ids) != len(config.layer_types):
            yield "target_layer_ids is not in dflash_config, so vLLM 0.26 expects as many as the drafter has layers."
        if config.overrides_masks and nested.get("causal") is None:
            yield "Its masks are not given as causal in dflash_config, which is all that vLLM reads of them."
