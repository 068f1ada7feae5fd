"""DFlash and DFlash2 in training: all blocks of a batch in one pass, and the loss on their slots."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.checkpoint import Checkpoint, host_copies
from specdec.drafters.dflash.attention import BlockAttention, dense_masks, key_ranges, tiled_mask
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.config import DFLASH2_KEYS, DFlashConfig
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.drafters.dflash.feature_loss import FeatureLoss
from specdec.drafters.dflash.model import DFlashModel, LocalConv
from specdec.drafters.dflash.selector import CandidateSelector, DerivedSelector
from specdec.drafters.layer_config import FULL, SLIDING
from specdec.drafters.losses import acceptance_length
from specdec.drafters.trainable import Method, TrainingBatch
from specdec.errors import require
from specdec.layers.fusion import split_projections

SELECTOR = "candidate_selector."


class DFlashMethod(Method):
    checkpoint_class: ClassVar[type[Checkpoint]] = DFlashCheckpoint
    _feature_loss_class = FeatureLoss
    graph_safe = True
    tiled = False  # whether attention is FlexAttention, which only pays when it is compiled

    @cached_property
    def config(self) -> DFlashConfig:
        if self.start is not None:
            return replace(self.start.config, block_size=self.block_size)
        settings, target = self.settings, self.target
        return DFlashConfig(
            shape=settings.layer_shape(target.shape),
            layer_types=(SLIDING,) * settings.sliding_layers + (FULL,) * (settings.layers - settings.sliding_layers),
            vocab_size=target.vocab_size,
            max_positions=target.max_positions,
            rope_parameters={"rope_type": "default", "rope_theta": settings.rope_theta or target.rotary.theta},
            block_size=self.block_size,
            mask_token_id=settings.mask_token_id or 0,  # unless it is given, `initialize` chooses it
            target_layer_ids=tuple(self.feature_layers),
            num_target_layers=target.layers,
            sliding_window=settings.sliding_window if settings.sliding_layers else None,
        )

    def check(self) -> None:
        config = self.config
        require(
            isinstance(self, DFlash2Method) or not config.is_dflash2, "drafter.path is a DFlash2: use drafter=dflash2."
        )
        require(
            config.output_multiplier is None and not config.final_logit_softcapping,
            "drafter.path scales its logits, which training does not: train a new drafter.",
        )

    def model(self) -> DFlashModel:
        return DFlashModel(self.config)

    def drafter(self, checkpoint: Checkpoint) -> DFlashDrafter:
        return DFlashDrafter(checkpoint)

    def initialize(self, model: DFlashModel) -> None:
        """Every sublayer starts by adding nothing, and every convolution as the identity."""
        setup, start = self.setup, self.start
        model.norm.weight.copy_(setup.target.decoder.norm.weight)  # the scale that the head is used to
        for name, module in model.layers.named_modules():
            if name.endswith(("o_proj", "down_proj", "kernel_projection")):
                module.weight.zero_()
            elif isinstance(module, LocalConv):
                module.base_kernel[:, 0] = 1
        if start is not None:
            start.check_copies(setup.target)
            with torch.device("meta"):
                its_own = split_projections(start.own_model().state_dict(), start.config.shape)
            # Parts that it lacks, as when DFlash becomes DFlash2, stay as they began.
            added = {
                name: x
                for name, x in split_projections(model.state_dict(), self.config.shape).items()
                if name not in its_own
            }
            replace(start, tensors=added | start.tensors).fill(model)
            model.fc.weight /= setup.channel_scales.flatten()
        elif self.settings.mask_token_id is None:
            self.config = model.config = replace(self.config, mask_token_id=setup.unused_token)

    def parts(self, model: DFlashModel) -> list[nn.Module]:
        return list(model.layers)

    def compile(self, model: DFlashModel) -> None:
        super().compile(model)
        self.tiled, self.context = True, torch.compile(self.context, dynamic=False)  # type: ignore[method-assign]

    def context(self, model: DFlashModel, features: Tensor, scales: Tensor) -> Tensor:
        setup, count = self.setup, len(self.feature_layers)
        scaled = features[:, :count].float() * scales[:, :count] * setup.channel_scales
        return model.context(F.dropout(scaled, setup.settings.feature_dropout, model.training).flatten(1))

    def states(self, model: DFlashModel, batch: TrainingBatch) -> Tensor:
        """[A, T - 1, H], which the target's head turns into the logits of the batch's labels."""
        config, batch = self.config, replace(batch, blocks=batch.blocks[:, : self.config.slots])
        slots = batch.anchors[:, None] + torch.arange(config.slots, device=batch.anchors.device)
        positions = torch.cat([batch.positions, slots.flatten()])
        attend = BlockAttention(self.context(model, batch.features, batch.scales), model.rotary(positions), {})
        for kind in {config.mask_of(layer) for layer in range(len(config.layer_types))}:
            ranges = key_ranges(batch, *kind)
            attend.masks[kind] = tiled_mask(ranges, len(positions)) if self.tiled else dense_masks(ranges, batch)
        tokens = F.pad(batch.blocks[:, :1], (0, config.slots - 1), value=config.mask_token_id)
        blocks = model.embed(tokens, self.setup.embedding).to(attend.context.dtype)
        # With a gradient the first layer's inputs are like the others', and need no compilation of their own.
        # ZeRO 3, too, knows that a layer's backward is over only from the gradient of its inputs.
        return model(blocks.requires_grad_(torch.is_grad_enabled()), attend)

    def loss(self, model: DFlashModel, batch: TrainingBatch) -> dict[str, Tensor]:
        figures = self.block_loss(self.states(model, batch), batch)
        return {"loss": figures["loss"], "token_loss": figures["loss"]} | figures

    def tensors(self, model: DFlashModel) -> dict[str, Tensor]:
        """As the checkpoint holds them."""
        tensors = split_projections(model.state_dict(), self.config.shape)
        return tensors | {"fc.weight": tensors["fc.weight"] * self.setup.channel_scales.flatten()}

    def checkpoint(self, model: DFlashModel, dtype: torch.dtype) -> Checkpoint:
        return self.checkpoint_class(self.config, host_copies(self.tensors(model), dtype), self.setup.vocabulary)


class DFlash2Method(DFlashMethod):
    """DFlash with local convolutions and a candidate selector."""

    former_names: ClassVar[dict[str, str]] = {
        "selector.projection": f"drafter.{SELECTOR}hidden_projection.weight",
        "selector.": f"drafter.{SELECTOR}",
    }

    @property
    def starts_as_dflash2(self) -> bool:
        return self.start is not None and self.start.config.is_dflash2

    @cached_property
    def config(self) -> DFlashConfig:
        added = {} if self.starts_as_dflash2 else {key: getattr(self.settings, key) for key in DFLASH2_KEYS}
        return replace(super().config, **added)

    def check(self) -> None:
        super().check()
        require(
            (self.settings.convolution and self.settings.selector) or not self.starts_as_dflash2,
            "A trained DFlash2's convolution and selector cannot be switched off: train a new drafter without them.",
        )

    def initialize(self, model: DFlashModel) -> None:
        """A part that is switched off keeps its first weights, with which it does nothing."""
        embedding = self.setup.embedding
        derived = DerivedSelector.new(embedding, self.config.selector_rank)
        model.candidate_selector.load_state_dict(derived.tensors())
        super().initialize(model)
        if self.setup.settings.codebooks == "derived":
            trained = self.starts_as_dflash2
            model.candidate_selector = (
                DerivedSelector.of(model.candidate_selector, embedding.dtype) if trained else derived
            )
        model.candidate_selector.requires_grad_(self.settings.selector)
        for module in model.modules():
            if isinstance(module, LocalConv):
                module.requires_grad_(self.settings.convolution)

    def parts(self, model: DFlashModel) -> list[nn.Module]:
        return [*super().parts(model), model.candidate_selector]

    def tables(self, model: DFlashModel) -> Sequence[Tensor]:
        selector = model.candidate_selector
        free = isinstance(selector, CandidateSelector)
        return [*super().tables(model), *(selector.parameters(recurse=False) if free else ())]

    def loss(self, model: DFlashModel, batch: TrainingBatch) -> dict[str, Tensor]:
        if not self.settings.selector:
            return super().loss(model, batch)
        states = self.states(model, batch)
        tokens = self.token_losses(states, batch, self.config.selector_top_k)
        weights, is_label = self.slot_weights(tokens, batch), tokens.candidates == batch.blocks[:, 1:, None]
        previous = batch.blocks[:, :-1].clamp(min=0).flatten()
        bias = model.candidate_selector(states.flatten(0, 1), previous, tokens.candidates.flatten(0, 1))
        scores = tokens.logits + bias.view_as(tokens.logits)
        token_loss = (weights * tokens.losses).sum()
        # A slot whose true token is no candidate adds nothing.
        selector_loss = -(weights[..., None] * is_label * scores.log_softmax(dim=-1)).sum()
        return {
            "loss": token_loss + self.setup.settings.selector_weight * selector_loss,
            "token_loss": token_loss,
            "selector_loss": selector_loss,
            "acceptance_length": acceptance_length(is_label.gather(2, scores.argmax(dim=-1, keepdim=True))[..., 0]),
        }

    def tensors(self, model: DFlashModel) -> dict[str, Tensor]:
        tensors = super().tensors(model)
        if isinstance(selector := model.candidate_selector, DerivedSelector):
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(SELECTOR)}
            tensors |= {SELECTOR + name: tensor for name, tensor in selector.tensors().items()}
        return tensors

    def ablations(self, checkpoint: Checkpoint) -> dict[str, Checkpoint]:
        gate = f"{SELECTOR}hidden_projection.weight"
        closed = checkpoint.tensors | {gate: torch.zeros_like(checkpoint.tensors[gate])}
        return {"selector": replace(checkpoint, tensors=closed)} if self.settings.selector else {}
