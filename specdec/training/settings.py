"""What a user chooses about training. The defaults are in the configs."""

from dataclasses import dataclass

from specdec.drafters.losses import DIVERGENCES, divergence
from specdec.drafters.trainable import Method
from specdec.errors import require, require_choice, require_positive
from specdec.keys import PathText, defaults

# It suits any target, and is what `auto` means outside a job.
PLAIN_OBJECTIVE = {"loss": "cross_entropy", "slot_weights": "decay", "vocabulary": "sampled"}
DEFAULTS = defaults("common")["train"]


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
    responses: str = DEFAULTS["responses"]
    loss: str = "cross_entropy"
    decay_gamma: float | None = None
    selector_weight: float = DEFAULTS["selector_weight"]
    codebooks: str = DEFAULTS["codebooks"]
    features: str = DEFAULTS["features"]
    features_dir: PathText | None = None
    accumulation: int = DEFAULTS["accumulation"]
    activation_checkpointing: bool = DEFAULTS["activation_checkpointing"]
    checkpoint_seconds: float = 300
    validate_every: int | None = None
    validation_prompts: int = DEFAULTS["validation_prompts"]
    sample_after: float = 0.0
    seconds: float | None = None
    keep_loops: bool = DEFAULTS["keep_loops"]
    even_anchors: bool = DEFAULTS["even_anchors"]
    feature_loss: float = DEFAULTS["feature_loss"]

    def __post_init__(self) -> None:
        self.left_to_us = [name for name in PLAIN_OBJECTIVE if getattr(self, name) == "auto"]
        for name in self.left_to_us:
            setattr(self, name, PLAIN_OBJECTIVE[name])
        require_positive("train", self, "steps", "tokens", "anchors", "learning_rate", "clip", "log_every")
        require_positive(
            "train", self, "seconds", "decay_gamma", "accumulation", "validate_every", "validation_prompts"
        )
        require_choice("train.responses", self.responses, ("regenerate", "given", "served"))
        if ":" in self.loss:
            divergence(self.loss)
        else:
            require_choice("train.loss", self.loss, ("auto", "cross_entropy", *DIVERGENCES, "file.py:function"))
        require_choice("train.codebooks", self.codebooks, ("derived", "free"))
        require_choice("train.features", self.features, ("memory", "online", "disk"))
        require_choice("train.optimizer", self.optimizer, ("adamw", "muon"))
        require_choice("train.slot_weights", self.slot_weights, ("auto", "decay", "dpace"))
        require_choice("train.vocabulary", self.vocabulary, ("auto", "sampled", "seen", "full"))
        require_choice("train.dtype", self.dtype, ("fastest", "bfloat16", "float32"))
        for name in ("weight_decay", "selector_weight", "feature_loss", "checkpoint_seconds"):
            require(getattr(self, name) >= 0, f"train.{name} is {getattr(self, name)}: give 0 or more.")
        for name in ("warmup", "cooldown", "feature_dropout", "sample_after"):
            require(0 <= getattr(self, name) <= 1, f"train.{name} is {getattr(self, name)}: give a share from 0 to 1.")

    def layers_to_read(self, method: Method) -> tuple[int, ...]:
        """The method's, and the last if the loss needs the target's distribution, which that layer's states give."""
        own, last = method.feature_layers, method.target.layers - 1
        needs_last = (self.loss != "cross_entropy" or method.needs_target_states) and last not in own
        return (*own, last) if needs_last else tuple(own)
