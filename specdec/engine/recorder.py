from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout
from specdec.drafters.interface import Drafter, DraftInput, Proposal
from specdec.engine.output import Output
from specdec.engine.runner import NoDrafter
from specdec.ops.batch import Batch
from specdec.targets.target import Target


class FeatureRecorder(NoDrafter):
    """Drafts nothing and keeps the target's features, so that decoding yields them at no further pass."""

    def __init__(self, feature_layers: Sequence[int]) -> None:
        super().__init__()
        self.feature_layers = feature_layers

    def cached_per_token(self, target: Target) -> int:
        return len(self.feature_layers) * target.config.shape.hidden

    def attach(self, target: Target, layout: CacheLayout) -> None:
        self.page_size = layout.page_size
        self.cache = torch.empty(layout.cells, self.cached_per_token(target), device=layout.device, dtype=layout.dtype)

    def observe(self, batch: Batch, tokens: Tensor, features: Tensor) -> None:
        self.page_table = batch.page_table
        self.cache.index_copy_(0, batch.cells, features)

    def read(self, output: Output) -> Tensor:
        """[L - 1, layers * H] for a request of L tokens in all. Call it before the engine's next step."""
        length = len(output.prompt_token_ids) + len(output.token_ids) - 1
        pages = self.page_table[output.slot, : -(-length // self.page_size)]
        return self.cache.unflatten(0, (-1, self.page_size))[pages].flatten(0, 1)[:length]


class DraftingRecorder(Drafter):
    """Drafts as `drafter` does, and gives `recorder` its features too. Refused tokens' cells are overwritten."""

    def __init__(self, drafter: Drafter, recorder: FeatureRecorder) -> None:
        self.drafter, self.recorder = drafter, recorder
        self.block_size, self.graph_safe = drafter.block_size, drafter.graph_safe
        self.feature_layers = list(dict.fromkeys([*recorder.feature_layers, *drafter.feature_layers]))

    def cached_per_token(self, target: Target) -> int:
        return self.drafter.cached_per_token(target) + self.recorder.cached_per_token(target)

    def attach(self, target: Target, layout: CacheLayout) -> None:
        self.hidden = target.config.shape.hidden
        self.drafter.attach(target, layout)
        self.recorder.attach(target, layout)

    def reset(self, slot: int) -> None:
        self.drafter.reset(slot)

    def propose(self, request: DraftInput) -> Proposal | None:
        return self.drafter.propose(request)

    def observe(self, batch: Batch, tokens: Tensor, features: Tensor) -> None:
        by_layer = dict(zip(self.feature_layers, features.split(self.hidden, dim=1), strict=True))
        for reader in (self.recorder, self.drafter):
            own = [by_layer[layer] for layer in reader.feature_layers]
            reader.observe(batch, tokens, torch.cat(own, dim=1) if own else features[:, :0])

    def commit(self, batch: Batch, kept: Tensor) -> None:
        self.drafter.commit(batch, kept)

    def _keys_and_values_per_token(self, target: Target) -> int:
        return self.drafter._keys_and_values_per_token(target)

    def _quantize(self, target: Target, body: str, head: str) -> None:
        self.drafter._quantize(target, body, head)
