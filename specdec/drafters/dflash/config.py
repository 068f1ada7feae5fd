"""A DFlash drafter's architecture, and the authors' config.json that holds it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import Qwen3Config

from specdec.drafters.checkpoint import MethodConfig
from specdec.drafters.dflash.foreign_keys import MASK_KEYS, UNSUPPORTED, in_authors_terms, refuse_unsupported
from specdec.drafters.layer_config import FULL, SLIDING, check_shape, qwen3_config, shape_json, shape_of
from specdec.errors import require
from specdec.layers.rotary import Rotary
from specdec.layers.shape import LayerShape
from specdec.targets.config import TargetConfig

DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
SCALE_KEYS = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")
BLOCK_KEYS = ("block_size", "mask_token_id", "target_layer_ids")
KNOWN_KEYS = {*BLOCK_KEYS, *DFLASH2_KEYS, *SCALE_KEYS, *MASK_KEYS, *UNSUPPORTED}
KNOWN_KEYS |= {"num_target_layers", "mask_token", "sample_from_anchor"}


@dataclass(frozen=True)
class DFlashConfig:
    shape: LayerShape
    layer_types: tuple[str, ...]
    vocab_size: int
    max_positions: int
    rope_parameters: dict[str, Any]
    block_size: int  # the anchor and the drafts. A config.json has `slots` under this name
    mask_token_id: int
    target_layer_ids: tuple[int, ...]
    num_target_layers: int | None
    sliding_window: int | None = None
    is_causal: bool | None = None  # None: sliding layers are causal inside the block, and full ones are not
    sample_from_anchor: bool = False  # each slot drafts the token after its own place, and so the anchor's does too
    conv_kernel_size: int = 0  # these four are DFlash2's
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0
    input_embedding_scale: float | None = None
    output_multiplier: float | None = None
    final_logit_softcapping: float | None = None
    unknown: dict[str, Any] = field(default_factory=dict)  # the rest of `dflash_config`, which is only passed on

    def __post_init__(self) -> None:
        ids, shape = self.target_layer_ids, self.shape
        require(self.block_size >= 2, f"The drafter's block_size is {self.block_size}: give 2 or more.")
        require(ids and len(set(ids)) == len(ids), f"The drafter's target layers {list(ids)} must be distinct.")
        require(0 <= self.mask_token_id < self.vocab_size, "The drafter's mask_token_id is outside its vocabulary.")
        require(set(self.layer_types) <= {FULL, SLIDING}, f"The drafter's layer_types must be {FULL} or {SLIDING}.")
        check_shape(shape)
        if self.is_dflash2:
            require(min(getattr(self, key) for key in DFLASH2_KEYS) > 0, f"DFlash2 needs {', '.join(DFLASH2_KEYS)}.")
            require(
                shape.hidden % self.conv_group_size == 0,
                f"conv_group_size {self.conv_group_size} does not divide the hidden size {shape.hidden}: change it.",
            )

    @property
    def slots(self) -> int:
        """The tokens that the drafter reads for a block: the anchor, and then masks."""
        return self.block_size - self.sample_from_anchor

    @property
    def is_dflash2(self) -> bool:
        return any(getattr(self, key) for key in DFLASH2_KEYS)

    def mask_of(self, layer: int) -> tuple[bool, int | None]:
        """Whether the layer is causal inside the block, and its window."""
        sliding = self.layer_types[layer] == SLIDING
        return sliding if self.is_causal is None else self.is_causal, self.sliding_window if sliding else None

    @property
    def common_causality(self) -> bool | None:
        """Whether the layers are causal inside the block, or None if only some are."""
        causal = {self.mask_of(layer)[0] for layer in range(len(self.layer_types))}
        return causal.pop() if len(causal) == 1 else None

    @property
    def overrides_masks(self) -> bool:
        """Whether `is_causal` changes any layer's."""
        return any(self.mask_of(layer)[0] != (kind == SLIDING) for layer, kind in enumerate(self.layer_types))

    def rotary(self) -> Rotary:
        dim, rope = self.shape.head_dim, dict(self.rope_parameters)
        return Rotary(Qwen3Config(rope_parameters=rope, head_dim=dim, max_position_embeddings=self.max_positions), dim)

    def check_fits(self, target: TargetConfig, name: object = "The drafter") -> None:
        sizes = self.shape.hidden, self.vocab_size, self.num_target_layers
        MethodConfig(self.block_size, self.target_layer_ids, *sizes).check_fits(target, name)

    def to_json(self) -> dict[str, Any]:
        nested = [*BLOCK_KEYS, *(DFLASH2_KEYS if self.is_dflash2 else ())]
        nested += [key for key in SCALE_KEYS if getattr(self, key) is not None]
        anchored = {"block_size": self.slots, "sample_from_anchor": True} if self.sample_from_anchor else {}
        for_vllm = {"causal": self.is_causal} if self.overrides_masks else {}  # 0.26 does not read is_causal
        return {
            "architectures": ["DFlash2DraftModel" if self.is_dflash2 else "DFlashDraftModel"],
            "model_type": "qwen3",
            "dflash_config": {key: getattr(self, key) for key in nested} | anchored | for_vllm | self.unknown,
            "num_target_layers": self.num_target_layers,
            **shape_json(self.shape),
            "num_hidden_layers": len(self.layer_types),
            "layer_types": self.layer_types,
            "sliding_window": self.sliding_window,
            "use_sliding_window": self.sliding_window is not None,
            "rope_parameters": self.rope_parameters,
            "max_position_embeddings": self.max_positions,
            "vocab_size": self.vocab_size,
        } | ({} if self.common_causality is None else {"is_causal": self.common_causality})

    @classmethod
    def from_json(cls, raw: dict[str, Any], name: str | Path) -> "DFlashConfig":
        nested = raw.get("dflash_config") or {}
        require(isinstance(nested, dict), f"{name} has dflash_config {nested!r} in its config.json: give an object.")
        raw = in_authors_terms(raw, name)
        own = {key: value for key, value in (raw | nested).items() if value is not None}
        for key in ("target_layer_ids", "mask_token_id"):
            fix = "give a DFlash drafter, a DSpark or an EAGLE-3, or add that key"
            require(key in own, f"{name} has no {key} in its config.json: {fix}.")
        ids = own["target_layer_ids"]
        listed = isinstance(ids, list | tuple) and all(isinstance(layer, int) for layer in ids)
        require(listed, f"{name} has target_layer_ids {ids!r} in its config.json: give a list of integers.")
        for key in own.keys() & {"block_size", "mask_token_id", "num_target_layers", *DFLASH2_KEYS, *SCALE_KEYS}:
            kind, wanted = (int | float, "a number") if key in SCALE_KEYS else (int, "an integer")
            require(isinstance(own[key], kind), f"{name} has {key} {own[key]!r} in its config.json: give {wanted}.")
        anchored = own.get("sample_from_anchor", False)
        require(anchored in (True, False), f"{name} has sample_from_anchor {anchored!r}: give true or false.")
        # Layers that are listed as sliding keep their window, which transformers drops without this key.
        slides = raw.get("use_sliding_window") or raw.get("layer_types")
        qwen = qwen3_config(raw | {"use_sliding_window": bool(slides and raw.get("sliding_window"))}, name)
        require(qwen.hidden_act == "silu", f"{name} uses the activation {qwen.hidden_act!r}: only silu is supported.")
        rope: dict[str, Any] = dict(qwen.rope_parameters)
        features = {"target_hidden_size": qwen.hidden_size, "eagle_aux_hidden_state_layer_ids": [i + 1 for i in ids]}
        for keys in (raw, nested, rope):
            refuse_unsupported(keys, name, rope_dim=qwen.head_dim, **features)
        second = "DFlash2DraftModel" in (raw.get("architectures") or ()) or "selector_rank" in own
        require(not second or own.keys() >= set(DFLASH2_KEYS), f"{name} is DFlash2: add {', '.join(DFLASH2_KEYS)}.")
        return cls(
            shape=shape_of(qwen, qk_norm=True),
            layer_types=tuple(qwen.layer_types),
            vocab_size=qwen.vocab_size,
            max_positions=qwen.max_position_embeddings,
            rope_parameters={k: v for k, v in rope.items() if k != "partial_rotary_factor" and "mrope" not in k},
            block_size=own.get("block_size", 16) + bool(anchored),
            mask_token_id=own["mask_token_id"],
            target_layer_ids=tuple(ids),
            num_target_layers=own.get("num_target_layers"),
            sliding_window=qwen.sliding_window,
            is_causal=raw.get("is_causal"),
            sample_from_anchor=bool(anchored),
            unknown={key: value for key, value in nested.items() if key not in KNOWN_KEYS},
            **{key: own[key] for key in (*(DFLASH2_KEYS if second else ()), *SCALE_KEYS) if key in own},
        )
