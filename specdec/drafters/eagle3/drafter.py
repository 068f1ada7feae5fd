"""EAGLE-3 behind the engine's interface."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout, KVCache
from specdec.drafters.eagle3.rounds import BeamAttention, chain_attention
from specdec.drafters.interface import DraftInput, Proposal
from specdec.drafters.trained import TrainedDrafter, head_of
from specdec.layers.attention import PagedAttention
from specdec.layers.linear import prepack
from specdec.ops.batch import Batch
from specdec.ops.tree import DraftTree
from specdec.targets.target import Target

if TYPE_CHECKING:
    from specdec.drafters.eagle3.checkpoint import Eagle3Checkpoint

CHILDREN = 10  # of a node that is expanded, and the most nodes that are expanded at a depth: the EAGLE authors' choice


class Eagle3Drafter(TrainedDrafter):
    """Cell i holds the row of the target's state at i and the token at i + 1.

    So the last row that stands lacks its token when it is observed. Its state waits in `last_states`, and the row is
    written by whatever comes next. Rows of the drafter's own states lie beyond it, and the next window replaces them.
    """

    graph_safe = True
    shares_prefixes = True
    cell_lookahead = 1
    checkpoint: "Eagle3Checkpoint"

    def _keys_and_values_per_token(self, target: Target) -> int:
        return len(self.config.windows) * self.config.shape.cached_per_token

    def attach(self, target: Target, layout: CacheLayout) -> None:
        super().attach(target, layout)
        shape, own = self.config.shape, self.checkpoint.own_weights(target)
        self.embedding = own.get("embed_tokens", self.embedding)
        if "lm_head" in own:
            self.head = head_of(own["lm_head"])
            prepack(self.head, self.ops)
        self.cache = KVCache(layout, len(self.config.windows), shape.kv_heads, shape.head_dim)
        self.last_states = torch.zeros(layout.slots, shape.hidden, device=layout.device, dtype=layout.dtype)
        self.proposed = False  # in this step, which has then written the waiting rows
        self.has_begun = torch.zeros(layout.slots, device=layout.device, dtype=torch.bool)

    def reset(self, slot: int) -> None:
        self.has_begun[slot].zero_()

    def observe(self, batch: Batch, tokens: Tensor, features: Tensor) -> None:
        if not self.proposed:
            rows = self.without_first_chunks(batch) if batch.is_prefill else batch
            [waiting] = chain_attention(self.ops, self.cache, self.model.rotary, rows, rounds=1)
            self.remember(tokens[batch.offsets[:-1]], self.last_states[batch.slots], waiting)
        self.proposed, self.states = False, self.model.fc(self.model.normed(features))
        # A drafter's positions are plain indices, with image targets too.
        attend = PagedAttention(self.ops, self.cache, batch, self.model.rotary(batch.indices, self.ops))
        self.remember(tokens.roll(-1), self.states, attend)

    def without_first_chunks(self, batch: Batch) -> Batch:
        """They become padding rows: no row waits for them, and the cell before them is a shared one, if any."""
        has_begun, padding_slot = self.has_begun[batch.slots], len(self.has_begun) - 1
        self.has_begun.index_fill_(0, batch.slots, True)
        return replace(batch, slots=torch.where(has_begun, batch.slots, padding_slot), starts=batch.starts * has_begun)

    def commit(self, batch: Batch, kept: Tensor) -> None:
        newest = self.states[batch.offsets[:-1] + kept - 1]
        self.last_states[batch.slots] = torch.where(kept[:, None] > 0, newest, self.last_states[batch.slots])
        del self.states  # a prompt's are large, and a graph's lie in memory that other graphs share

    def remember(self, tokens: Tensor, states: Tensor, attend: PagedAttention) -> None:
        self.model.remember(self.embedding[tokens], states, attend, attend.write)

    def propose(self, request: DraftInput) -> Proposal:
        self.proposed = True
        return self.tree(request) if request.tree_nodes else Proposal(self.chain(request))

    def chain(self, request: DraftInput) -> Tensor:
        tokens, states, drafts = request.anchors, self.last_states[request.batch.slots], []
        rounds = chain_attention(self.ops, self.cache, self.model.rotary, request.batch, self.block_size - 1)
        # With the noise that the target will use, the two tend to draw the same token. It goes by the target's ids.
        spread = None if self.vocabulary is None else states.new_full((len(tokens), self.config.vocab_size), -torch.inf)
        for attend, at in zip(rounds, indices_after(request.batch, len(rounds)), strict=True):
            hidden, states = self.model(self.embedding[tokens], states, attend)
            logits = self.head(hidden)
            if spread is not None and self.vocabulary is not None:
                logits = spread.index_copy_(1, self.vocabulary, logits)
            tokens = self.ops.pick(logits, request.temperature, request.seeds, at, None)
            drafts.append(tokens)
        return torch.stack(drafts, dim=1)

    def tree(self, request: DraftInput) -> Proposal:
        """A beam search, of which the engine gets every guess. A beam's first node is that of the chain."""
        batch, requests, temperature, seeds = request.batch, len(request.anchors), request.temperature, request.seeds
        depth, children = min(self.block_size, request.tree_nodes) - 1, min(CHILDREN, self.head.out_features)
        width = min(children, (request.tree_nodes - 1) // max(1, depth - 1))  # all rows must fit the window's cells
        attend = BeamAttention(self.ops, self.cache, self.model.rotary, batch, depth, width)
        # Of the beam, which begins as the anchor: [R, B], but the states [R * B, H]
        tokens, states = request.anchors[:, None], self.last_states[batch.slots]
        scores, nodes = torch.zeros_like(tokens, dtype=torch.float32), torch.full_like(tokens, -1)
        levels, chain, guessed, request_rows = [], [], 0, torch.arange(requests, device=tokens.device)[:, None]
        for at in indices_after(batch, depth):
            hidden, states = self.model(self.embedding[tokens.flatten()], states, attend)
            logprobs, columns = self.ops.top_k(self.head(hidden).log_softmax(dim=-1, dtype=torch.float32), children)
            guesses = self._tokens_of(columns).view(requests, -1)
            logprobs = logprobs.view_as(guesses)  # [R, B * children]
            paths, best = self.ops.extend_beam(scores, logprobs, guesses, temperature, seeds, at, width)
            levels.append((guesses, nodes, paths))
            tokens = guesses.gather(1, best)
            chain.append(tokens[:, 0])
            if len(chain) < depth:
                scores, nodes, parents = paths.gather(1, best), guessed + best, best // children
                states = states.unflatten(0, (requests, -1))[request_rows, parents].flatten(0, 1)
                guessed += guesses.shape[1]
                attend.deepen(parents)
        guesses, expanded, paths = (torch.cat(parts, dim=1) for parts in zip(*levels, strict=True))
        tree = DraftTree(guesses, expanded.repeat_interleave(children, dim=1), paths)
        return Proposal(torch.stack(chain, dim=1), tree=tree)


def indices_after(batch: Batch, count: int) -> Tensor:
    """[count, R] of the tokens that follow the anchors."""
    return batch.starts + torch.arange(1, count + 1, device=batch.starts.device)[:, None]
