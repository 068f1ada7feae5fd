"""DFlash and DFlash2 behind the engine's interface."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from specdec.cache.kv import KVCache
from specdec.cache.pages import CacheLayout
from specdec.drafters.dflash.model import DFlash
from specdec.drafters.interface import Drafter, DraftInput, Proposal
from specdec.layers.attention import Attention, PagedAttention
from specdec.layers.fusion import load_weights
from specdec.layers.linear import Linear, prepack
from specdec.ops.batch import Batch
from specdec.quant.recipe import Recipe, apply_recipe, check_fits, rounded_plainly
from specdec.targets.target import Target

if TYPE_CHECKING:
    from specdec.drafters.dflash.checkpoint import DFlashCheckpoint

CANDIDATES_WITHOUT_SELECTOR = 16


class DFlashDrafter(Drafter):
    """The block's keys share cells with the context that will replace them once the target has read the window."""

    graph_safe = True

    def __init__(self, checkpoint: "DFlashCheckpoint") -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.block_size, self.feature_layers = self.config.block_size, self.config.target_layer_ids

    def cached_per_token(self, target: Target) -> int:
        return len(self.config.layer_types) * self.config.shape.cached_per_token

    def attach(self, target: Target, layout: CacheLayout) -> None:
        config, decoder = self.config, target.decoder
        self.checkpoint.check_fits(target.config)
        self.checkpoint.check_copies(target)
        self.ops, self.embedding = decoder.ops, decoder.embed_tokens.weight
        with torch.device("meta"):
            self.model = DFlash(config, self.ops)
        self.model.to(layout.dtype).to_empty(device=layout.device).requires_grad_(False).eval()
        load_weights(self.model, config.shape, self.checkpoint.tensors, self.checkpoint.name)
        self.attentions = [module for module in self.model.modules() if isinstance(module, Attention)]
        self.cache = KVCache(layout, len(config.layer_types), config.shape.kv_heads, config.shape.head_dim)

        self.head, self.vocabulary = decoder.lm_head, None
        if self.checkpoint.vocabulary is not None:
            self.vocabulary = torch.tensor(self.checkpoint.vocabulary, device=layout.device)
            self.head = Linear(config.shape.hidden, len(self.vocabulary), bias=False, device="meta")
            self.head.weight = nn.Parameter(decoder.lm_head.weight[self.vocabulary], requires_grad=False)
        self.candidate_count = min(config.selector_top_k or CANDIDATES_WITHOUT_SELECTOR, self.head.out_features)
        self.empty_codebook = self.embedding.new_zeros(config.vocab_size, 1)
        self.is_anchor = torch.arange(self.block_size, device=layout.device) == 0
        self.mask = torch.tensor(config.mask_token_id, device=layout.device)
        prepack(self.model, self.ops)
        prepack(self.head, self.ops)

    def _quantize(self, target: Target, body: str, head: str) -> None:
        execution = target.decoder.execution
        apply_recipe(self.model, Recipe(body), self.ops, execution)
        if head != "bf16":
            check_fits("The drafter's head", self.head.in_features, head)
            self.head = execution.build(rounded_plainly(self.head.weight, head), None, self.ops)  # type: ignore[assignment]

    def observe(self, batch: Batch, tokens: Tensor, features: Tensor) -> None:
        context, attend = self.model.context(features, self.attentions[0].input_format), self.attend(batch)
        for layer in self.attentions:
            k, v = layer.keys_and_values(context)
            attend.write(layer, k[:, :0], k, v)

    def propose(self, request: DraftInput) -> Proposal:
        hidden = self.states(request).flatten(0, 1)
        logits, candidates = self.ops.top_k(self.head(hidden), self.candidate_count)
        if self.vocabulary is not None:
            candidates = self.vocabulary[candidates]
        if (selector := self.model.candidate_selector) is not None:
            gates = selector.hidden_projection(hidden)
            codebooks = selector.predecessor_codebook.data, selector.successor_codebook.data
        else:  # the same walk, with nothing added to the logits
            gates, codebooks = hidden.new_zeros(len(hidden), 1), (self.empty_codebook, self.empty_codebook)
        by_slot = [
            x.unflatten(0, (-1, self.block_size - 1)) for x in (self.model.scale_logits(logits), candidates, gates)
        ]
        tokens, scores, pair_scores = self.ops.selector_walk(
            *by_slot, *codebooks, request.anchors, request.temperature, request.seeds, request.batch.starts
        )
        return Proposal(tokens, by_slot[1], scores, pair_scores)

    def states(self, request: DraftInput) -> Tensor:
        blocks = torch.where(self.is_anchor, request.anchors[:, None], self.mask)
        return self.model(self.model.embed_blocks(blocks, self.embedding), self.attend(request.batch))

    def attend(self, batch: Batch) -> PagedAttention:
        # A drafter's positions are plain indices, with image targets too.
        return PagedAttention(self.ops, self.cache, batch, self.model.rotary(batch.indices, self.ops))
