"""A method and its model as one module, which is what DDP and ZeRO wrap."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.methods import needs_its_code
from specdec.drafters.trainable import Method, TrainingBatch, TrainingSetup
from specdec.drafters.vocabulary import seen_tokens
from specdec.errors import require
from specdec.targets.target import Target
from specdec.training.examples import Examples, channel_scales
from specdec.training.ranks import Ranks
from specdec.training.settings import TrainSettings


class Objective(nn.Module):
    def __init__(self, method: Method, setup: TrainingSetup) -> None:
        super().__init__()
        self.method, self.setup, self.device, self.dtype = method, setup, setup.target.device, setup.target.dtype
        method.setup = setup
        with self.device, torch.no_grad():
            self.drafter: Any = method._new_model()
            method.initialize(self.drafter)
            wanted = setup.settings.feature_loss > 0
            self.feature_loss: Any = method._feature_loss_class(self.drafter, setup) if wanted else None
        learns = any(weight.requires_grad for weight in self.drafter.parameters())
        require(learns, f"{type(method).__name__}'s model has nothing to train: give it a weight with requires_grad.")

    def forward(self, batch: TrainingBatch) -> dict[str, Tensor]:
        # Here and not around the call, since DeepSpeed switches off an autocast that it finds outside.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            figures = self.method.loss(self.drafter, batch)
            distances = None if self.feature_loss is None else self.feature_loss.of(batch)
        figures = figures if isinstance(figures, dict) else {"loss": figures}
        require(
            "loss" in figures and all(isinstance(x, Tensor) and x.ndim == 0 for x in figures.values()),
            f"{type(self.method).__name__}.loss must give a scalar tensor, or a dict of such with one named loss.",
        )
        require(
            figures["loss"].requires_grad or not torch.is_grad_enabled(),
            f"{type(self.method).__name__}.loss has no gradient: look for a detach, an argmax or a no_grad in it.",
        )
        if distances is None:
            return figures
        loss = figures["loss"] + self.setup.settings.feature_loss * distances.sum()
        return figures | {"loss": loss, "feature_loss": distances.mean()}

    def parts(self) -> list[nn.Module]:
        """Those that ZeRO 3 gathers, each as a whole."""
        return [*self.method.parts(self.drafter), *([] if self.feature_loss is None else [self.feature_loss])]

    def compile_parts(self) -> None:
        self.method.compile(self.drafter)
        if self.feature_loss is not None:
            self.feature_loss.forward = torch.compile(self.feature_loss.forward, dynamic=False)

    def saved_buffers(self) -> dict[str, Tensor]:
        """What a step may change beside the weights, such as a running mean."""
        saved = self.state_dict().keys()
        return {name: buffer for name, buffer in self.named_buffers() if name in saved}

    def recompute_parts(self) -> None:
        """Keep only each part's inputs for backward. A part draws no random numbers."""
        parts = self.method.parts(self.drafter)
        require(parts, f"{type(self.method).__name__} names no parts: set train.activation_checkpointing=false.")
        for part in parts:
            part.forward = partial(recomputed, part.forward, use_reentrant=False, preserve_rng_state=False)

    @torch.no_grad()
    def checkpoint(self, dtype: torch.dtype) -> Checkpoint:
        checkpoint = self.method.checkpoint(self.drafter, dtype)
        return replace(checkpoint, method=self.method) if needs_its_code(self.method) else checkpoint


def new_objective(
    method: Method,
    target: Target,
    examples: Examples,
    settings: TrainSettings,
    ranks: Ranks = Ranks(),  # noqa: B008 - it is frozen
) -> Objective:
    require(
        settings.loss == "cross_entropy" or target.decoder.has_plain_logits,
        f"{target.config.name} shifts, scales or caps its logits, which train.loss={settings.loss} would miss: "
        "use cross_entropy.",
    )
    own = torch.from_numpy(np.stack([examples.in_responses, examples.anywhere])).int()
    in_responses, anywhere = ranks.sum(own).bool().numpy()
    if (start := method.start) is not None and start.vocabulary is not None:
        in_responses[start.vocabulary] = True
    feature_shape = len(method.feature_layers), target.config.shape.hidden
    setup = TrainingSetup(
        target,
        settings,
        layers_read=settings.layers_to_read(method),
        channel_scales=channel_scales(examples, feature_shape, target.device, ranks),
        vocabulary=None if settings.vocabulary == "full" else seen_tokens(in_responses),
        unused_token=len(anywhere) - 1 - int(anywhere[::-1].argmin()),
    )
    if start is not None and start.vocabulary is None and settings.vocabulary != "seen":
        setup.vocabulary = None  # it goes on drafting from every token
    return Objective(method, setup)
