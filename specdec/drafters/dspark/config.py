"""A DSpark drafter's architecture, and the two layouts of the config.json that holds it."""

import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from specdec.drafters.dflash.config import BLOCK_KEYS, DFlashConfig
from specdec.drafters.dflash.speculators import to_authors_json, to_speculators_json
from specdec.drafters.speculators import is_speculators, speculators_header
from specdec.errors import require, require_choice
from specdec.targets.config import TargetConfig

log = logging.getLogger(__name__)

HEAD_KEYS = {
    "markov_rank": int,
    "markov_head_type": str,
    "enable_confidence_head": bool,
    "confidence_head_with_markov": bool,
    "dspark_draft_topk": int,
}
SPECULATORS_DEFAULTS, FLAT_DEFAULTS = {"markov_rank": 256, "block_size": 8}, {"enable_confidence_head": False}
MOST_WALKED = 64  # candidates; the selector's walk scores all pairs of them


@dataclass(frozen=True)
class DSparkConfig(DFlashConfig):
    markov_rank: int = 0
    markov_head_type: str = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True
    dspark_draft_topk: int | None = None  # only this many of the best logits of a slot get the bias, and can be drafted

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.is_dflash2, "DSpark has no convolution or selector: give a DSpark or a DFlash, not a DFlash2.")
        for key, value in self.head_json().items():
            kind = HEAD_KEYS[key]
            require(type(value) is kind, f"The drafter has {key} {value!r}: give a value of type {kind.__name__}.")
        require(self.markov_rank > 0, f"The drafter's markov_rank is {self.markov_rank}: DSpark needs 1 or more.")
        require_choice("The drafter's markov_head_type", self.markov_head_type, ("vanilla", "gated", "rnn"))
        top_k = self.dspark_draft_topk
        require(top_k is None or top_k > 0, f"The drafter's dspark_draft_topk is {top_k}: give 1 or more, or null.")

    @property
    def walked_candidates(self) -> int | None:
        """dspark_draft_topk, if the selector's walk can take them. Otherwise it saves nothing, and is not applied."""
        fits = self.markov_head_type == "vanilla" and (self.dspark_draft_topk or 0) <= MOST_WALKED
        return self.dspark_draft_topk if fits else None

    def with_top_k(self, top_k: int | None) -> Self:
        """Of drafter.options.draft_top_k, which None leaves as it is."""
        if top_k is None:
            return self
        config = replace(self, dspark_draft_topk=top_k)
        require(
            config.walked_candidates,
            f"drafter.options.draft_top_k is {top_k}: it takes up to {MOST_WALKED}, and a vanilla head.",
        )
        return config

    def head_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in HEAD_KEYS if getattr(self, key) is not None}

    def to_json(self) -> dict[str, Any]:
        """The flat layout. `dflash_config` stays, since vLLM 0.26 counts the target's layers only there."""
        raw = super().to_json()
        return raw | {
            "architectures": ["Qwen3DSparkModel"],
            **{key: raw["dflash_config"][key] for key in BLOCK_KEYS},
            **self.head_json(),
            "sample_from_anchor": self.sample_from_anchor,
            "dspark_bonus_anchor": not self.sample_from_anchor,  # all that vLLM 0.26 reads of the two
            "tie_word_embeddings": False,
        }

    def to_speculators_json(self, target: TargetConfig) -> dict[str, Any]:
        backbone = DFlashConfig(**{field.name: getattr(self, field.name) for field in fields(DFlashConfig)})
        raw, nested = to_speculators_json(backbone, target), backbone.to_json()["dflash_config"]
        # vLLM reads these only here. Without them, 0.26 expects as many of the target's layers as the drafter has.
        for_vllm = {key: nested[key] for key in ("target_layer_ids", "mask_token_id", "causal") if key in nested}
        raw["transformer_layer_config"]["dflash_config"] = for_vllm
        header = speculators_header("dspark", self.block_size - 1, target)
        return raw | header | self.head_json() | {"architectures": ["DSparkDraftModel"]}

    @classmethod
    def from_json(cls, raw: dict[str, Any], name: str | Path) -> "DSparkConfig":
        """Of either layout. In the flat one, some publishers put DSpark's keys in `dflash_config`."""
        nested = raw.get("dflash_config") or {}
        require(isinstance(nested, dict), f"{name} has dflash_config {nested!r} in its config.json: give an object.")
        own = {key: value for keys in (raw, nested) for key, value in keys.items() if value is not None}
        own = (SPECULATORS_DEFAULTS if is_speculators(raw) else FLAT_DEFAULTS) | own
        for key in ("markov_rank", "block_size"):
            require(key in own, f"{name} has no {key} in its config.json: add it.")
        ours = {*HEAD_KEYS, "sample_from_anchor", "dspark_bonus_anchor", "confidence_head_alpha"}  # a loss's weight
        ours |= {"projector_type"} if own.get("projector_type") == "dspark" else set()
        raw, nested = ({key: value for key, value in keys.items() if key not in ours} for keys in (raw, nested))
        raw |= {"dflash_config": nested, "sample_from_anchor": samples_from_anchor(own, name)}
        backbone = DFlashConfig.from_json(to_authors_json(raw, name) if is_speculators(raw) else raw, name)
        return cls(**vars(backbone), **{key: own[key] for key in HEAD_KEYS if key in own})


def samples_from_anchor(keys: dict[str, Any], name: str | Path) -> object:
    """The wrong answer loads cleanly and accepts almost nothing, so all that the config says of it is heeded."""
    stated, bonus = keys.get("sample_from_anchor"), keys.get("dspark_bonus_anchor")
    if bonus is not None:
        require(stated != bonus, f"{name}'s sample_from_anchor and dspark_bonus_anchor contradict: remove one.")
    if stated is not None or bonus is not None:
        return not bonus if stated is None else stated
    match keys:
        # speculators had no anchor sampling before it had the key, and vLLM reads such files so.
        case {"speculators_config": {"proposal_methods": [{"speculative_tokens": int(drafts)}]}, "block_size": size}:
            if size == drafts + 1:
                log.warning(
                    "%s lacks sample_from_anchor. With %d drafts from %d slots, it is false.", name, drafts, size
                )
                return False
    return True
