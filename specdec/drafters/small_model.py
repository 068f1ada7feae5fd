"""Classic speculation: a small model with the target's tokens drafts them one by one."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout
from specdec.drafters.interface import Drafter, DraftInput, Proposal
from specdec.errors import require
from specdec.layers.linear import prepack
from specdec.ops.batch import Batch, part_of
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend
from specdec.targets.target import Target, load_target


class ModelDrafter(Drafter):
    """Its cache has the target's cells, so a refused draft is overwritten like the target's."""

    shares_prefixes = True

    def __init__(self, path: str | Path, block_size: int = 5) -> None:
        self.frontend, self.block_size = Frontend(read_target_config(path)), block_size
        require(
            not self.frontend.config.is_hybrid,
            f"{path} has recurrent layers, which a small model cannot roll back: use one made of attention layers.",
        )
        self.graph_safe = not self.frontend.config.why_generic  # a generic model's is known once it is loaded
        self.model: Target | None = None

    def check_fits(self, target: Frontend) -> None:
        if self.frontend.tokenizer is not None and target.tokenizer is not None:
            ours, theirs = self.frontend.tokenizer.get_vocab(), target.tokenizer.get_vocab()
            shared = sum(theirs.get(token) == index for token, index in ours.items())
            fits = shared >= 0.9 * min(len(ours), len(theirs))  # a family's members differ in a few special tokens
        else:
            fits = self.frontend.config.vocab_size == target.config.vocab_size
        require(fits, f"{self.frontend.config.name} has other tokens than {target.config.name}: use one of its family.")

    def load(self, target: Target) -> Target:
        if self.model is None or (self.model.device, self.model.dtype) != (target.device, target.dtype):
            self.check_fits(target.frontend)
            self.model = load_target(self.frontend, target.device, target.dtype, target.decoder.ops.backend)
            prepack(self.model.decoder, target.decoder.ops)
            self.graph_safe = self.model.decoder.graph_safe
        return self.model

    def _keys_and_values_per_token(self, target: Target) -> int:
        return self.load(target).decoder.cached_per_token

    def attach(self, target: Target, layout: CacheLayout) -> None:
        self.decoder = self.load(target).decoder
        self.cache = self.decoder.new_cache(layout)
        self.drafted = False  # whether the next window was read while it was drafted
        self.sequences: Tensor | None = None

    def observe(self, batch: Batch, tokens: Tensor, features: Tensor) -> None:
        if not self.drafted:
            if not batch.is_prefill and self.sequences is not None:  # not our drafts; the token before as below
                batch = part_of(batch, (batch.starts - 1).clamp(min=0), batch.width + 1)
                tokens = self.sequences[batch.slots[:, None], batch.indices.view(-1, batch.width)].flatten()
            self.read(tokens, replace(batch, positions=batch.indices, deepstack=None))
        self.drafted = False

    def propose(self, request: DraftInput) -> Proposal:
        self.drafted, self.sequences = not request.hinted, request.tokens
        # The token before the anchor is read again: if it was the last draft of its window, it never was.
        batch = part_of(request.batch, (request.batch.starts - 1).clamp(min=0), 2)
        tokens, drafts = request.tokens[batch.slots[:, None], batch.indices.view(-1, 2)].flatten(), []
        for ahead in range(1, self.block_size):
            hidden = self.read(tokens, batch)[batch.width - 1 :: batch.width].contiguous()
            logits, at = self.decoder.finish_logits(self.decoder.lm_head(hidden)), request.batch.starts + ahead
            # With the noise that the target will use there, the two tend to draw the same token.
            tokens = self.decoder.ops.pick(logits, request.temperature, request.seeds, at, None)
            drafts.append(tokens)
            batch = part_of(request.batch, at, 1)
        return Proposal(torch.stack(drafts, dim=1))

    def read(self, tokens: Tensor, batch: Batch) -> Tensor:
        known = tokens.clamp(max=self.decoder.config.vocab_size - 1)  # the target's table may be padded further
        return self.decoder(self.decoder.embed_tokens(known), batch, self.cache)[0]
