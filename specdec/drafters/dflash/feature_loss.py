"""A loss for training alone: a slot's state should hold the features from which the target chose that slot's token.

A token says little of how it was found. Those features also say where the target was reading, and the early layers are
taught this directly, not only through all the layers after them.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.dflash.model import DFlashModel
from specdec.drafters.trainable import TrainingBatch, TrainingSetup


class FeatureLoss(nn.Module):
    """Every second layer, counted from the last, has a linear head. The heads are no part of the drafter."""

    def __init__(self, model: DFlashModel, setup: TrainingSetup) -> None:
        super().__init__()
        layers, (count, hidden) = list(model.layers)[::-2], setup.channel_scales.shape
        self.channel_scales, self.slots = setup.channel_scales, model.config.slots
        self.heads = nn.ModuleList(nn.Linear(hidden, count * hidden) for _ in layers)
        self.outputs: dict[int, Tensor] = {}  # [A * slots, H] each
        for index, layer in enumerate(layers):
            layer.register_forward_hook(partial(self.keep, index))

    def keep(self, index: int, _layer: nn.Module, _inputs: object, output: tuple[Tensor, Tensor]) -> None:
        x, residual = output
        self.outputs[index] = residual + x

    def of(self, batch: TrainingBatch) -> Tensor:
        """Each head's loss [heads], once the model has read the batch."""
        outputs = [self.outputs.pop(index) for index in range(len(self.heads))]
        # One by one, since ZeRO 3 would not see tensors in a list, and would let the heads go before their backward.
        return self(batch.features, batch.scales, batch.label_rows, batch.valid, *outputs)

    def forward(self, features: Tensor, scales: Tensor, rows: Tensor, valid: Tensor, *outputs: Tensor) -> Tensor:
        """The cosine distance, as a mean over the target's layers and the valid slots [A, S]."""
        count, hidden = self.channel_scales.shape
        wanted = (features[:, :count].float() * scales[:, :count] * self.channel_scales)[rows]  # [A, S, layers, H]
        losses = []
        for head, output in zip(self.heads, outputs, strict=True):
            states = output.unflatten(0, (-1, self.slots))[:, -rows.shape[1] :]
            predicted = head(F.rms_norm(states.float(), (hidden,))).unflatten(-1, (count, hidden))
            distances = 1 - F.cosine_similarity(predicted.float(), wanted, dim=-1).mean(-1)
            losses.append((distances * valid).sum() / valid.sum())
        return torch.stack(losses)
