"""DFlash in training: all blocks of a batch in one pass, and the loss on their slots."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from specdec.drafters.dflash.attention import BlockAttention, dense_masks, key_ranges, tiled_mask
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.config import DFlashConfig
from specdec.drafters.dflash.model import DFlash, LocalConv
from specdec.drafters.dflash.selector import DerivedSelector, FreeSelector
from specdec.drafters.losses import HeadDivergence, HeadLoss, slot_weights
from specdec.drafters.trainable import PAST_THE_END, Objective, TrainingBatch, TrainingSetup
from specdec.errors import require
from specdec.layers.fusion import load_weights, split_projections
from specdec.ops.table import load_ops


class DFlashObjective(Objective):
    def __init__(self, config: DFlashConfig, setup: TrainingSetup) -> None:
        super().__init__(setup, config.block_size)
        target, settings, decoder = setup.target, setup.settings, setup.target.decoder
        require(
            settings.loss == "cross_entropy" or decoder.has_plain_logits,
            f"{target.config.name} shifts, scales or caps its logits, which train.loss={settings.loss} would miss: "
            "use cross_entropy.",
        )
        self.config, self.settings, self.vocabulary, self.ops = config, settings, setup.vocabulary, decoder.ops
        self.channel_scales, self.embedding = setup.channel_scales, decoder.embed_tokens.weight.data
        self.tiled = False
        self.last_layer = target.config.layers - 1
        self.selector: DerivedSelector | FreeSelector | None = None
        with target.device:
            self.drafter = new_drafter(config, decoder.norm.weight)
            if config.is_dflash2:
                derived = DerivedSelector.new(self.embedding, config.selector_rank)
                self.selector = FreeSelector(derived.tensors()) if settings.codebooks == "free" else derived
        self.selects = config.is_dflash2
        self.context: Callable[[Tensor, Tensor], Tensor] = self.read_features

    def compile_parts(self) -> None:
        """Part by part, so that one compilation serves every layer."""
        self.tiled = True
        self.context = torch.compile(self.read_features, dynamic=False)
        for part in self.whole_parts():
            # Only `forward`, so that the hooks with which ZeRO gathers the weights stay outside.
            part.forward = torch.compile(part.forward, dynamic=False)  # type: ignore[method-assign]

    def recompute_layers(self) -> None:
        """Keep only each layer's inputs for backward. No layer draws random numbers."""
        for layer in self.drafter.layers:
            layer.forward = partial(recomputed, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def whole_parts(self) -> list[nn.Module]:
        return [*self.drafter.layers, *([self.selector] if self.selector else [])]

    def switch_off(self, convolution: bool, selector: bool) -> None:
        """Such a part keeps its first weights, with which it does nothing."""
        for module in self.drafter.modules():
            if convolution and isinstance(module, LocalConv):
                module.requires_grad_(False)
        if selector and self.selector is not None:
            self.selector.requires_grad_(False)
            self.selects = False

    def read_features(self, features: Tensor, scales: Tensor) -> Tensor:
        if len(self.layers_read) > len(self.channel_scales):  # the last is there for the loss alone
            features, scales = features[:, :-1], scales[:, :-1]
        scaled = features.float() * scales * self.channel_scales
        return self.drafter.context(F.dropout(scaled, self.settings.feature_dropout, self.training).flatten(1))

    def states(self, batch: TrainingBatch) -> Tensor:
        """[A, T - 1, H]"""
        config = self.config
        slots = batch.anchors[:, None] + torch.arange(config.block_size, device=batch.anchors.device)
        positions = torch.cat([batch.positions, slots.flatten()])
        attend = BlockAttention(self.context(batch.features, batch.scales), self.drafter.rotary(positions), {})
        for kind in {config.mask_of(layer) for layer in range(len(config.layer_types))}:
            ranges = key_ranges(batch, *kind)
            attend.masks[kind] = tiled_mask(ranges, len(positions)) if self.tiled else dense_masks(ranges, batch)
        blocks = self.drafter.embed(batch.blocks[:, 0], self.embedding).to(attend.context.dtype)
        # With a gradient the first layer's inputs are like the others', and need no compilation of their own.
        # ZeRO 3, too, knows that a layer's backward is over only from the gradient of its inputs.
        return self.drafter(blocks.requires_grad_(torch.is_grad_enabled()), attend)

    def teacher_states(self, batch: TrainingBatch) -> Tensor:
        """[A * (T - 1), H]: the target's final states from which it predicted each masked slot's token."""
        ahead = torch.arange(self.config.block_size - 1, device=batch.anchors.device)
        rows = ((batch.begins + batch.anchors)[:, None] + ahead).flatten().clamp(max=len(batch.features) - 1)
        last = self.layers_read.index(self.last_layer)
        return (batch.features[:, last].float() * batch.scales[:, last])[rows]

    def figures(self, batch: TrainingBatch) -> dict[str, Tensor]:
        settings, softmax = self.settings, self.softmax
        hidden = self.states(batch).flatten(0, 1)
        valid, tokens = batch.blocks[:, 1:] != PAST_THE_END, batch.blocks.clamp(min=0)
        previous, labels = tokens[:, :-1].flatten(), tokens[:, 1:].flatten()
        top_k = min(self.config.selector_top_k, len(self.head)) if self.selects else 1
        wanted = softmax.column_of_token[labels]
        if settings.loss == "cross_entropy":
            losses, scores, columns = HeadLoss.apply(hidden, self.head, wanted, top_k, self.ops, softmax.offsets)
            surprise = losses
        else:
            losses, scores, columns, surprise = HeadDivergence.apply(
                hidden, self.teacher_states(batch), self.head, wanted, settings.loss, top_k, self.ops, softmax.offsets
            )
        weights = slot_weights(settings.slot_weights, surprise.view_as(valid), valid, settings.decay_gamma).flatten()
        candidates = softmax.token_of_column[columns]
        is_label = candidates == labels[:, None]
        figures = {"token_loss": (weights * losses).sum()}
        loss = figures["token_loss"]
        if self.selects and self.selector is not None:
            scores = scores + self.selector(hidden, previous, candidates)
            # A slot whose true token is no candidate adds nothing.
            figures["selector_loss"] = -(weights[:, None] * is_label * scores.log_softmax(dim=-1)).sum()
            loss = loss + settings.selector_weight * figures["selector_loss"]
        right = is_label.gather(1, scores.argmax(dim=-1, keepdim=True)).view_as(valid) & valid
        acceptance = 1 + right.cumprod(dim=1).sum() / len(right)
        return {"loss": loss, **figures, "acceptance_length": acceptance}

    @torch.no_grad()
    def load(self, start: DFlashCheckpoint) -> None:
        """Where DFlash becomes DFlash2, the new parts stay as they began, doing nothing."""
        prefix, device = "candidate_selector.", self.head.device
        tensors = {name: tensor.to(device, torch.float32) for name, tensor in start.tensors.items()}
        selector = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
        if not start.config.is_dflash2:
            tensors |= {name: tensor for name, tensor in self.drafter.state_dict().items() if "_conv." in name}
        load_weights(self.drafter, self.config.shape, tensors, start.name)
        if start.vocabulary is None and self.settings.vocabulary != "seen":  # it goes on drafting from every token
            self.vocabulary = None
        self.drafter.fc.weight /= self.channel_scales.flatten()
        if selector and self.settings.codebooks == "free":
            self.selector = FreeSelector(selector)
        elif selector:
            self.selector = DerivedSelector.from_tensors(selector, self.embedding.dtype)

    @torch.no_grad()
    def checkpoint(self, dtype: torch.dtype) -> DFlashCheckpoint:
        tensors = split_projections(self.drafter.state_dict(), self.config.shape)
        tensors["fc.weight"] = tensors["fc.weight"] * self.channel_scales.flatten()
        if self.selector is not None:
            tensors |= {f"candidate_selector.{name}": tensor for name, tensor in self.selector.tensors().items()}
        copies = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in tensors.items()}
        return DFlashCheckpoint(self.config, copies, self.vocabulary)


def new_drafter(config: DFlashConfig, final_norm: Tensor) -> DFlash:
    """Every sublayer starts by adding nothing, and every convolution as the identity."""
    drafter = DFlash(config, load_ops("reference"))  # the references are differentiable
    drafter.candidate_selector = None  # the objective's own stands in for it
    with torch.no_grad():
        drafter.norm.weight.copy_(final_norm)  # the scale that the head is used to
        for name, module in drafter.named_modules():
            if name.endswith(("o_proj", "down_proj", "kernel_projection")):
                module.weight.zero_()
            elif isinstance(module, LocalConv):
                module.base_kernel[:, 0] = 1
    return drafter
