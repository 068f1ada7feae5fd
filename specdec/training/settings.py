"""What a user chooses about a new drafter and its training. The defaults are in the configs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from specdec.drafters.config import DFLASH2_KEYS, FULL, SLIDING, DFlashConfig
from specdec.errors import SpecdecError, require, require_choice, require_positive
from specdec.keys import PathText
from specdec.layers.shape import LayerShape
from specdec.targets.config import TargetConfig

# It suits any target, and is what `auto` means outside a job.
PLAIN_OBJECTIVE = {"loss": "cross_entropy", "slot_weights": "decay", "vocabulary": "sampled"}


@dataclass
class DrafterSettings:
    kind: str
    path: PathText | None
    full_head: bool
    block_size: int | None  # None keeps that of the drafter at `path`
    layers: int
    sliding_layers: int
    sliding_window: int
    intermediate_size: int | None
    heads: int | None
    kv_heads: int | None
    head_dim: int | None
    rope_theta: float | None
    feature_layers: int
    target_layer_ids: list[int] | None
    mask_token_id: int | None
    convolution: bool
    conv_kernel_size: int
    conv_group_size: int
    selector: bool
    selector_rank: int
    selector_top_k: int
    code: PathText | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_dflash(self) -> bool:
        return self.kind in ("dflash", "dflash2")

    @property
    def is_untrained(self) -> bool:
        return self.kind in ("ngram", "model", "custom")

    def __post_init__(self) -> None:
        require_choice("drafter.kind", self.kind, ("dflash", "dflash2", "ngram", "model", "custom", "none"))
        require(not self.is_dflash or not (self.code or self.options), "drafter.code and options need drafter=custom.")
        require_positive("drafter", self, "layers", "sliding_window", "intermediate_size", "heads", "kv_heads")
        require_positive("drafter", self, "head_dim", "rope_theta", "feature_layers")
        require(0 <= self.sliding_layers <= self.layers, f"drafter.sliding_layers must be from 0 to {self.layers}.")

    def config(self, target: TargetConfig, unused_token: int) -> DFlashConfig:
        if self.block_size is None:
            raise SpecdecError("A new drafter needs a drafter.block_size: give 2 or more.")
        theirs = target.shape
        shape = LayerShape(
            hidden=theirs.hidden,
            intermediate=self.intermediate_size or theirs.intermediate,
            heads=self.heads or theirs.heads,
            kv_heads=self.kv_heads or theirs.kv_heads,
            head_dim=self.head_dim or theirs.head_dim,
            eps=theirs.eps,
        )
        config = DFlashConfig(
            shape=shape,
            layer_types=(SLIDING,) * self.sliding_layers + (FULL,) * (self.layers - self.sliding_layers),
            vocab_size=target.vocab_size,
            max_positions=target.max_positions,
            rope_parameters={"rope_type": "default", "rope_theta": self.rope_theta or target.rotary.theta},
            block_size=self.block_size,
            mask_token_id=unused_token if self.mask_token_id is None else self.mask_token_id,
            target_layer_ids=tuple(self.target_layer_ids or spread_layers(self.feature_layers, target.layers)),
            num_target_layers=target.layers,
            sliding_window=self.sliding_window if self.sliding_layers else None,
        )
        config.check_fits(target)
        return self.adapt(config)

    def adapt(self, config: DFlashConfig) -> DFlashConfig:
        """`config` with our block size, and with DFlash2's parts if it lacks them and we want them."""
        require(self.kind == "dflash2" or not config.is_dflash2, "drafter.path is a DFlash2: use drafter=dflash2.")
        require(
            config.output_multiplier is None and not config.final_logit_softcapping,
            "drafter.path scales its logits, which training does not: train a new drafter.",
        )
        require(
            (self.convolution and self.selector) or not config.is_dflash2,
            "A trained DFlash2's convolution and selector cannot be switched off: train a new drafter without them.",
        )
        adding = self.kind == "dflash2" and not config.is_dflash2
        block_size = config.block_size if self.block_size is None else self.block_size
        return replace(config, block_size=block_size, **{key: getattr(self, key) for key in DFLASH2_KEYS if adding})


def spread_layers(count: int, depth: int) -> list[int]:
    """The DFlash authors' choice, from layer 1 to the third last. A target too shallow for it gives what it has."""
    if count == 1:
        return [depth // 2]
    first, last = (1, depth - 3) if count <= depth - 3 else (0, depth - 1)
    return sorted({round(first + index * (last - first) / (count - 1)) for index in range(count)})


@dataclass
class TrainSettings:
    steps: int
    tokens: int
    anchors: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    warmup: float
    cooldown: float
    clip: float
    slot_weights: str
    vocabulary: str
    feature_dropout: float
    fp8_features: bool
    dtype: str
    compile: bool
    log_every: int
    responses: str = "regenerate"
    loss: str = "cross_entropy"
    decay_gamma: float | None = None
    selector_weight: float = 1.0
    codebooks: str = "derived"
    features: str = "memory"
    features_dir: PathText | None = None
    accumulation: int = 1
    activation_checkpointing: bool = False
    checkpoint_seconds: float = 300
    validate_every: int | None = None
    validation_prompts: int = 16
    sample_after: float = 0.0

    def __post_init__(self) -> None:
        self.left_to_us = [name for name in PLAIN_OBJECTIVE if getattr(self, name) == "auto"]
        for name in self.left_to_us:
            setattr(self, name, PLAIN_OBJECTIVE[name])
        require_positive("train", self, "steps", "tokens", "anchors", "learning_rate", "clip", "log_every")
        require_positive("train", self, "decay_gamma", "accumulation", "validate_every", "validation_prompts")
        require_choice("train.responses", self.responses, ("regenerate", "given"))
        require_choice("train.loss", self.loss, ("auto", "cross_entropy", "kl", "total_variation"))
        require_choice("train.codebooks", self.codebooks, ("derived", "free"))
        require_choice("train.features", self.features, ("memory", "online", "disk"))
        require_choice("train.optimizer", self.optimizer, ("adamw", "muon"))
        require_choice("train.slot_weights", self.slot_weights, ("auto", "decay", "dpace"))
        require_choice("train.vocabulary", self.vocabulary, ("auto", "sampled", "seen", "full"))
        require_choice("train.dtype", self.dtype, ("fastest", "bfloat16", "float32"))
        for name in ("weight_decay", "selector_weight", "checkpoint_seconds"):
            require(getattr(self, name) >= 0, f"train.{name} is {getattr(self, name)}: give 0 or more.")
        for name in ("warmup", "cooldown", "feature_dropout", "sample_after"):
            require(0 <= getattr(self, name) <= 1, f"train.{name} is {getattr(self, name)}: give a share from 0 to 1.")

    def layers_to_read(self, drafters: Sequence[int], depth: int) -> tuple[int, ...]:
        """The drafter's, and the last if the loss needs the target's distribution, which that layer's states give."""
        needs_last = self.loss != "cross_entropy" and depth - 1 not in drafters
        return (*drafters, depth - 1) if needs_last else tuple(drafters)
