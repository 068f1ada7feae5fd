"""DFlash and DFlash2 behind the engine's interface."""

import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout, KVCache
from specdec.drafters.dflash.config import DFlashConfig
from specdec.drafters.dflash.model import DFlashModel
from specdec.drafters.interface import DraftInput, Proposal
from specdec.drafters.trained import TrainedDrafter
from specdec.layers.attention import Attention, PagedAttention
from specdec.ops.batch import Batch, part_of
from specdec.targets.target import Target

CANDIDATES_WITHOUT_SELECTOR = 16


class DFlashDrafter(TrainedDrafter):
    """The block's keys share cells with the context that will replace them once the target has read the window."""

    graph_safe = True
    shares_prefixes = True
    config: DFlashConfig
    model: DFlashModel

    def _keys_and_values_per_token(self, target: Target) -> int:
        return len(self.config.layer_types) * self.config.shape.cached_per_token

    def attach(self, target: Target, layout: CacheLayout) -> None:
        super().attach(target, layout)
        config = self.config
        self.attentions = [module for module in self.model.modules() if isinstance(module, Attention)]
        self.cache = KVCache(layout, len(config.layer_types), config.shape.kv_heads, config.shape.head_dim)
        self.empty_codebook = self.embedding.new_zeros(config.vocab_size, 1)
        self.is_anchor = torch.arange(config.slots, device=layout.device) == 0
        self.mask = torch.tensor(config.mask_token_id, device=layout.device)

    def observe(self, batch: Batch, tokens: Tensor, features: Tensor) -> None:
        context, attend = self.model.context(features, self.attentions[0].input_format), self.attend(batch)
        for layer in self.attentions:
            k, v = layer.keys_and_values(context)
            attend.write(layer, k[:, :0], k, v)

    def propose(self, request: DraftInput) -> Proposal:
        hidden = self.states(request).contiguous()
        if (selector := self.model.candidate_selector) is not None:
            gates = selector.hidden_projection(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
            codebooks = selector.predecessor_codebook.data, selector.successor_codebook.data
            return self.select(request, hidden, self.config.selector_top_k, gates, codebooks)
        # The same walk, with nothing added to the logits
        gates, codebooks = hidden.new_zeros(*hidden.shape[:2], 1), (self.empty_codebook, self.empty_codebook)
        return self.select(request, hidden, CANDIDATES_WITHOUT_SELECTOR, gates, codebooks)

    def select(
        self, request: DraftInput, hidden: Tensor, count: int, gates: Tensor, codebooks: tuple[Tensor, Tensor]
    ) -> Proposal:
        """The selector's walk over the `count` best tokens of states [R, S, H], with gates [R, S, rank]."""
        logits, candidates = self.top_k(hidden, count)
        by_row = request.anchors, request.temperature, request.seeds, request.batch.starts
        logits = self.model.scale_logits(logits)
        tokens, scores, pair_scores = self.ops.selector_walk(logits, candidates, gates, *codebooks, *by_row)
        return Proposal(tokens, candidates, scores, pair_scores)

    def states(self, request: DraftInput) -> Tensor:
        batch, blocks = request.batch, torch.where(self.is_anchor, request.anchors[:, None], self.mask)
        if self.config.sample_from_anchor:
            batch = part_of(batch, batch.starts, self.config.slots)
        return self.model(self.model.embed(blocks, self.embedding), self.attend(batch))

    def attend(self, batch: Batch) -> PagedAttention:
        # A drafter's positions are plain indices, with image targets too.
        return PagedAttention(self.ops, self.cache, batch, self.model.rotary(batch.indices, self.ops))
