"""From a user's settings to a DFlash drafter's architecture and objective."""

from dataclasses import replace

import torch

from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.config import DFLASH2_KEYS, FULL, SLIDING, DFlashConfig
from specdec.drafters.dflash.objective import DFlashObjective
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.trainable import Checkpoint, Method, TrainingSetup
from specdec.errors import SpecdecError, require
from specdec.layers.shape import LayerShape
from specdec.targets.config import TargetConfig

SELECTOR_GATE = "candidate_selector.hidden_projection.weight"


class DFlashMethod(Method):
    def __init__(self, settings: DrafterSettings, target: TargetConfig, start: DFlashCheckpoint | None) -> None:
        self.settings, self.target, self.start = settings, target, start
        self.feature_layers = self.config(unused_token=0).target_layer_ids

    def config(self, unused_token: int) -> DFlashConfig:
        if self.start is None:
            return new_config(self.settings, self.target, unused_token)
        return adapted(self.settings, self.start.config)

    def objective(self, setup: TrainingSetup) -> DFlashObjective:
        objective = DFlashObjective(self.config(setup.unused_token), setup)
        if self.start is not None:
            self.start.check_copies(setup.target)
            objective.load(self.start)
        objective.switch_off(convolution=not self.settings.convolution, selector=not self.settings.selector)
        return objective

    def ablations(self, checkpoint: Checkpoint) -> dict[str, Checkpoint]:
        assert isinstance(checkpoint, DFlashCheckpoint)
        if not (checkpoint.config.is_dflash2 and self.settings.selector):
            return {}
        closed = {SELECTOR_GATE: torch.zeros_like(checkpoint.tensors[SELECTOR_GATE])}
        return {"selector": replace(checkpoint, tensors=checkpoint.tensors | closed)}


def new_config(settings: DrafterSettings, target: TargetConfig, unused_token: int) -> DFlashConfig:
    if settings.block_size is None:
        raise SpecdecError("A new drafter needs a drafter.block_size: give 2 or more.")
    theirs = target.shape
    shape = LayerShape(
        hidden=theirs.hidden,
        intermediate=settings.intermediate_size or theirs.intermediate,
        heads=settings.heads or theirs.heads,
        kv_heads=settings.kv_heads or theirs.kv_heads,
        head_dim=settings.head_dim or theirs.head_dim,
        eps=theirs.eps,
    )
    config = DFlashConfig(
        shape=shape,
        layer_types=(SLIDING,) * settings.sliding_layers + (FULL,) * (settings.layers - settings.sliding_layers),
        vocab_size=target.vocab_size,
        max_positions=target.max_positions,
        rope_parameters={"rope_type": "default", "rope_theta": settings.rope_theta or target.rotary.theta},
        block_size=settings.block_size,
        mask_token_id=unused_token if settings.mask_token_id is None else settings.mask_token_id,
        target_layer_ids=tuple(settings.target_layer_ids or spread_layers(settings.feature_layers, target.layers)),
        num_target_layers=target.layers,
        sliding_window=settings.sliding_window if settings.sliding_layers else None,
    )
    config.check_fits(target)
    return adapted(settings, config)


def adapted(settings: DrafterSettings, config: DFlashConfig) -> DFlashConfig:
    """`config` with the settings' block size, and with DFlash2's parts if it lacks them and they want them."""
    require(settings.kind == "dflash2" or not config.is_dflash2, "drafter.path is a DFlash2: use drafter=dflash2.")
    require(
        config.output_multiplier is None and not config.final_logit_softcapping,
        "drafter.path scales its logits, which training does not: train a new drafter.",
    )
    require(
        (settings.convolution and settings.selector) or not config.is_dflash2,
        "A trained DFlash2's convolution and selector cannot be switched off: train a new drafter without them.",
    )
    adding = settings.kind == "dflash2" and not config.is_dflash2
    block_size = config.block_size if settings.block_size is None else settings.block_size
    return replace(config, block_size=block_size, **{key: getattr(settings, key) for key in DFLASH2_KEYS if adding})


def spread_layers(count: int, depth: int) -> list[int]:
    """The DFlash authors' choice, from layer 1 to the third last. A target too shallow for it gives what it has."""
    if count == 1:
        return [depth // 2]
    first, last = (1, depth - 3) if count <= depth - 3 else (0, depth - 1)
    return sorted({round(first + index * (last - first) / (count - 1)) for index in range(count)})
