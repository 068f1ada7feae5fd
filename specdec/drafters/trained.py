"""What the drafters of trained methods share."""

from typing import Any

import torch
from torch import Tensor, nn

from specdec.cache.pages import CacheLayout
from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.interface import Drafter
from specdec.layers.linear import Linear, prepack
from specdec.ops.table import Ops
from specdec.quant.recipe import Recipe, apply_recipe, check_fits, rounded_plainly
from specdec.targets.target import Target


class TrainedDrafter(Drafter):
    """After `attach` it has the checkpoint's `model` on the device, the target's `embedding`, and `top_k`."""

    model: Any

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.block_size, self.feature_layers = checkpoint.block_size, self.config.target_layer_ids

    def attach(self, target: Target, layout: CacheLayout) -> None:
        checkpoint, decoder = self.checkpoint, target.decoder
        checkpoint.check_fits(target.config)
        checkpoint.check_copies(target)
        self.ops, self.embedding = decoder.ops, decoder.embed_tokens.weight
        self.model = checkpoint.new_model(layout.device, layout.dtype)
        for module in self.model.modules():
            if isinstance(getattr(module, "ops", None), Ops):  # it was built on the references, which can be trained
                module.ops = self.ops
        self.head, self.vocabulary = decoder.lm_head, None
        if checkpoint.vocabulary is not None:
            self.vocabulary = torch.tensor(checkpoint.vocabulary, device=layout.device)
            self.head = head_of(decoder.lm_head.weight[self.vocabulary])
        prepack(self.model, self.ops)
        prepack(self.head, self.ops)

    def top_k(self, states: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """States [..., H] through the target's head, to the best logits and their tokens [..., k], the best first."""
        logits, columns = self.ops.top_k(self.head(states.flatten(0, -2)), min(k, self.head.out_features))
        return logits.unflatten(0, states.shape[:-1]), self._tokens_of(columns).unflatten(0, states.shape[:-1])

    def _tokens_of(self, columns: Tensor) -> Tensor:
        return columns if self.vocabulary is None else self.vocabulary[columns]

    def _quantize(self, target: Target, body: str, head: str) -> None:
        execution = target.decoder.execution
        apply_recipe(self.model, Recipe(body), self.ops, execution)
        if head != "bf16":
            check_fits("The drafter's head", self.head.in_features, head)
            self.head = execution.build(rounded_plainly(self.head.weight, head), None, self.ops)  # type: ignore[assignment]


def head_of(weight: Tensor) -> Linear:
    head = Linear(weight.shape[1], len(weight), bias=False, device="meta")
    head.weight = nn.Parameter(weight, requires_grad=False)
    return head
