"""DSpark in training."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.dflash.method import DFlashMethod
from specdec.drafters.dspark.checkpoint import W1, W2, DSparkCheckpoint
from specdec.drafters.dspark.config import DSparkConfig
from specdec.drafters.dspark.drafter import DSparkDrafter
from specdec.drafters.dspark.loss import BiasedLoss, score_rows
from specdec.drafters.dspark.model import DSpark
from specdec.drafters.dspark.tables import DerivedInput, DerivedOutput
from specdec.drafters.losses import DIVERGENCES, acceptance_length, divergence, slot_weights
from specdec.drafters.trainable import TrainingBatch
from specdec.errors import require
from specdec.keys import defaults

OPTIONS = defaults("drafter/dspark")["options"]


@dataclass(kw_only=True)
class DSparkMethod(DFlashMethod):
    markov_rank: int = OPTIONS["markov_rank"]
    markov_head_type: str = OPTIONS["markov_head_type"]
    confidence_head: bool = OPTIONS["confidence_head"]
    sample_from_anchor: bool | None = OPTIONS["sample_from_anchor"]
    draft_top_k: int | None = OPTIONS["draft_top_k"]
    loss_weight: float = OPTIONS["loss_weight"]
    cross_entropy_weight: float = OPTIONS["cross_entropy_weight"]
    confidence_weight: float = OPTIONS["confidence_weight"]

    checkpoint_class: ClassVar[type[Checkpoint]] = DSparkCheckpoint
    score_rows = staticmethod(score_rows)

    @property
    def starts_as_dspark(self) -> bool:
        return isinstance(self.start, DSparkCheckpoint)

    @cached_property
    def config(self) -> DSparkConfig:
        config: Any = super().config
        if not self.starts_as_dspark:
            heads: dict[str, Any] = {"markov_rank": self.markov_rank, "markov_head_type": self.markov_head_type}
            config = DSparkConfig(**vars(config), **heads, enable_confidence_head=self.confidence_head)
        unless_given = config.sample_from_anchor if self.start else True
        anchored = unless_given if self.sample_from_anchor is None else self.sample_from_anchor
        return replace(config, sample_from_anchor=anchored).with_top_k(self.draft_top_k)

    def check(self) -> None:
        for name in ("loss_weight", "cross_entropy_weight", "confidence_weight"):
            weight = getattr(self, name)
            require(weight is not None and weight >= 0, f"drafter.options.{name} is {weight}: give 0 or more.")
        super().check()

    def model(self) -> DSpark:
        return DSpark(self.config)

    def drafter(self, checkpoint: Checkpoint) -> DSparkDrafter:
        return DSparkDrafter(checkpoint)

    def initialize(self, model: DSpark) -> None:  # type: ignore[override]
        """A new head adds nothing, so that a DFlash goes on from the drafts that it made."""
        if model.confidence_head is not None:
            model.confidence_head.proj.weight.zero_()
        super().initialize(model)
        setup, markov, rank = self.setup, model.markov_head, self.config.markov_rank
        tables = markov.markov_w1.weight.data, markov.markov_w2.weight.data
        trained = tables if self.starts_as_dspark else (None, None)
        w1 = DerivedInput(setup.embedding, rank, trained[0])
        w2 = DerivedOutput(setup.softmax.full_head, rank, trained[1])
        if setup.settings.codebooks == "derived":
            markov.markov_w1, markov.markov_w2 = w1, w2
        else:
            tables[0].copy_(w1.table())
            tables[1].copy_(w2.table())

    def parts(self, model: DSpark) -> list[nn.Module]:  # type: ignore[override]
        return [*super().parts(model), model.markov_head]

    def compile(self, model: DSpark) -> None:  # type: ignore[override]
        super().compile(model)
        if self.setup.settings.loss in ("cross_entropy", *DIVERGENCES):  # a user's gets its gradient from autograd
            self.score_rows = torch.compile(score_rows, dynamic=False)

    def loss(self, model: DSpark, batch: TrainingBatch) -> dict[str, Tensor]:  # type: ignore[override]
        settings, softmax = self.setup.settings, self.setup.softmax
        slot_states, previous = self.states(model, batch), batch.blocks[:, :-1].clamp(min=0)
        embedded, states, table = model.markov_head(slot_states, previous, softmax.token_of_column[: softmax.columns])
        teacher, distance = None, None
        if settings.loss != "cross_entropy":
            teacher, distance = self.target_states(batch).flatten(0, 1), divergence(settings.loss)
        weighing: dict[str, Any] = {"loss_weight": self.loss_weight, "cross_entropy_weight": self.cross_entropy_weight}
        score = partial(self.score_rows, offsets=softmax.offsets, distance=distance, **weighing)
        labels = softmax.column_of_token[batch.labels.flatten()]
        by_row = BiasedLoss.apply(states.flatten(0, 1), table, softmax.head, teacher, labels, score)
        losses, cross_entropy, overlap, best = (x.view_as(previous) for x in by_row)

        weights = slot_weights(settings.slot_weights, cross_entropy, batch.valid, settings.decay_gamma)
        figures = {"token_loss": (weights * losses).sum()}
        loss = figures["token_loss"]
        if model.confidence_head is not None:
            confidence = model.confidence_head(slot_states[:, 1 - self.block_size :], embedded).to(overlap.dtype)
            errors = F.binary_cross_entropy_with_logits(confidence, overlap, reduction="none")
            figures["confidence_loss"] = (weights * errors).sum()
            loss = loss + self.confidence_weight * figures["confidence_loss"]
        right = softmax.token_of_column[best] == batch.blocks[:, 1:]
        return {"loss": loss, **figures, "acceptance_length": acceptance_length(right)}

    def tensors(self, model: DSpark) -> dict[str, Tensor]:  # type: ignore[override]
        tensors, markov = super().tensors(model), model.markov_head
        if isinstance(markov.markov_w1, DerivedInput):
            tensors = {name: x for name, x in tensors.items() if not name.startswith("markov_head.markov_w")}
            tensors |= {W1: markov.markov_w1.table(), W2: markov.markov_w2.table()}
        return tensors

    def ablations(self, checkpoint: Checkpoint) -> dict[str, Checkpoint]:
        unbiased = checkpoint.tensors | {W2: torch.zeros_like(checkpoint.tensors[W2])}
        return {"markov_head": replace(checkpoint, tensors=unbiased)}
