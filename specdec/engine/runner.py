"""The passes that run on the device. None reads it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import HybridCache, SavedStates
from specdec.drafters.interface import Drafter, DraftInput
from specdec.engine.drafts import CHAIN, NO_DRAFT, Draft
from specdec.engine.guards import Checked, isolated
from specdec.engine.hints import Hints, Source, own_tokens, with_lookups
from specdec.engine.prompts import Prompts, upload_prompts
from specdec.engine.recycling import Recycler
from specdec.engine.request import Request
from specdec.engine.scheduler import Chunk
from specdec.engine.state import SlotState
from specdec.errors import require
from specdec.hardware import upload
from specdec.ops.batch import Batch, Window
from specdec.ops.tree import Growth, Tree, levels_of
from specdec.sampling.logprobs import append_logprobs
from specdec.sampling.rules import Rules, RuleTables
from specdec.sampling.sampler import Mode, Sampler
from specdec.targets.exact import exact_target
from specdec.targets.persistent import persistent_decoder
from specdec.targets.target import Target
from specdec.targets.vision import MRopeTower


class Step(NamedTuple):
    result: Tensor  # the `accept` op's
    num_drafts: int  # that each row had
    paths: Tensor | None = None  # after a tree, its `Path.summary`

    def first(self, rows: int) -> "Step":
        """Without the padding rows after them."""
        return Step(self.result[:rows], self.num_drafts, None if self.paths is None else self.paths[:rows])


class NoDrafter(Drafter):
    """Plain decoding. A block of more than the anchor holds a window open for the guesses of hints."""

    graph_safe = True
    shares_prefixes = True

    def __init__(self, block_size: int = 1) -> None:
        self.block_size = block_size

    def propose(self, request: DraftInput) -> None:
        return None


class Backlog:
    """The features of steps without a draft, which the drafter then observes together. It has room for a block."""

    def __init__(self, state: SlotState, drafter: Drafter, hidden: int) -> None:
        self.state, self.drafter, self.size, layout = state, drafter, drafter.block_size, state.layout
        with layout.device:
            self.observed = torch.zeros(layout.slots, dtype=torch.int64)  # the tokens that the drafter has seen
            self.features = torch.zeros(layout.slots, self.size, len(drafter.feature_layers) * hidden).to(layout.dtype)
        self.begin()  # now, so that no step waits for its kernel to load

    def begin(self) -> None:
        """Call it while the drafter has observed everything, before the next `keep`."""
        torch.maximum(self.observed, self.state.lengths, out=self.observed)  # a prompt is observed as it is read

    def keep(self, batch: Batch, features: Tensor) -> None:
        """Of a step with one token a row."""
        self.features[batch.slots, batch.starts % self.size] = features

    def feed_drafter(self, slots: Tensor) -> None:
        """The drafter observes a block, of which the tokens that it missed are then committed."""
        state = self.state
        batch = state.ops.window(state.tables._replace(lengths=self.observed), slots, self.size, None, None).batch
        rows, indices = slots[:, None], batch.indices.view(-1, self.size)
        features = self.features[rows, indices % self.size].flatten(0, 1)
        self.drafter.observe(batch, state.tokens[rows, indices].flatten(), features)
        self.drafter.commit(batch, state.lengths[slots] - batch.starts)


class Runner:
    def __init__(
        self,
        target: Target,
        drafter: Drafter,
        layout: CacheLayout,
        *,
        pauses: bool,
        needs_trees: bool,
        lookup: bool,
        recycle: bool,
    ) -> None:
        """With `pauses`, steps of NO_DRAFT leave the drafter out, and go into a backlog for it."""
        own = exact_target(target) if layout.exact else target
        self.decoder, self.vision, self.ops = own.decoder, own.vision, own.decoder.ops
        self.given_drafter = drafter
        self.claim = drafter._claim = object()
        drafter.attach(target, layout.for_drafter())
        self.cache = self.decoder.new_cache(layout)
        self.persistent = persistent_decoder(self.decoder, layout, drafter.feature_layers)
        self.saved_states = None
        if isinstance(self.cache, HybridCache) and (delta := target.config.shape.delta):
            self.saved_states = SavedStates(self.cache.recurrent, delta, layout.saved_states)
        rules, vocab_size = target.frontend.generation.rules, target.config.vocab_size
        tables = None if rules == Rules() else RuleTables(rules, vocab_size, layout.device)
        self.sampler = Sampler(layout.slots, layout.device, self.ops, tables)
        m_rope = self.vision if isinstance(self.vision, MRopeTower) else None
        self.state = SlotState(layout, vocab_size, self.sampler, m_rope)
        self.drafter = isolated(drafter, self.state)
        self.backlog = Backlog(self.state, self.drafter, target.config.shape.hidden) if pauses else None
        name = type(drafter).__name__
        self.recycler = Recycler(self.state, name) if recycle else None
        self.checked = Checked(self.drafter, name, needs_trees, self.recycler.revised if self.recycler else None)
        self.growth = Growth()
        self.hints: Hints | None = None  # from the first request that has one
        self.lookups = [own_tokens(self.ops)] if lookup else []

    def check_drafter_is_ours(self) -> None:
        """A second `attach` replaces the state that our requests, and our graphs, rely on."""
        require(
            self.given_drafter._claim is self.claim or type(self.given_drafter).attach is Drafter.attach,
            "This engine's drafter now serves a newer engine: give each engine its own drafter object.",
        )

    def step(self, slots: Tensor, mode: Mode, draft: Draft = CHAIN) -> Step:
        """Draft, verify, accept and commit for the requests in slots [R]."""
        window, tree, chain = self.propose(slots, mode, draft)
        batch, tokens, path = window.batch, window.tokens, None
        hidden, features = self.run_target(self.decoder.embed_tokens(tokens.flatten()), batch)
        logits, picked = self.pick(hidden, window, mode)
        if self.recycler is not None and batch.width > 1:
            self.recycler.keep(window, picked)
        if tree is not None:  # from here on, the path that the target took stands for the window
            path = self.ops.tree_path(tree, tokens, picked, chain)
            self.cache.compact(self.ops, batch, path.nodes)
            nodes, tokens, picked = path.nodes.flatten(), path.tokens, path.picked
            window, features = self.state.window(slots, tree.longest, tokens[:, 1:]), features.index_select(0, nodes)
            logits = logits[nodes] if mode.logprobs else logits
        result = self.accept(slots, tokens, logits, picked, mode)
        self.cache.commit(batch)
        if draft == NO_DRAFT and self.backlog is not None:
            self.backlog.keep(batch, features)
        else:
            self.drafter.observe(window.batch, window.tokens.flatten(), features)
            self.drafter.commit(window.batch, result[:, 0])
        return Step(result, batch.width - 1, None if path is None else path.summary)

    def propose(self, slots: Tensor, mode: Mode, draft: Draft) -> tuple[Window, Tree | None, Tensor | None]:
        """The window to verify. If that is a tree, also its shape and the chain that it stands for."""
        state, nodes = self.state, draft.nodes
        block = state.window(slots, 1 if draft == NO_DRAFT else self.drafter.block_size)
        if block.batch.width == 1:
            return block, None, None
        by_row = block.batch, block.anchors, state.tokens, block.temperature, block.seeds
        sources: list[Source] = [self.hints, *self.lookups] if self.hints and mode.hinted else self.lookups
        request = DraftInput(*by_row, hinted=bool(sources), tree_nodes=nodes)
        proposal = self.checked.propose(request)
        if sources:
            proposal = with_lookups(proposal, request, sources)
        if proposal is None:
            return state.window(slots, 1), None, None
        if proposal.is_chain:
            return state.window(slots, 1 + proposal.tokens.shape[1], proposal.tokens), None, None
        branch = proposal.branch
        if proposal.tree is None:
            tree = self.ops.grow_tree(block, proposal.candidates, proposal.pair_scores, branch, nodes, self.growth)
        else:
            levels = levels_of(block.batch.width - 1, branch, nodes)
            tree = self.ops.prune_tree(proposal.tree.with_branch(branch) if branch else proposal.tree, nodes, levels)
        return state.tree_window(slots, tree), tree, proposal.tokens

    def prefill(self, chunks: Sequence[Chunk], mode: Mode) -> Tensor | None:
        """Read pieces of prompts. Those that end theirs are in front, and get a first token."""
        batch, tokens, ending_slots, last_tokens = prompts = upload_prompts(self.state, chunks)
        hidden, features = self.run_target(self.embed_prompts(chunks, tokens, batch), batch)
        self.observe_prompts(prompts, features)
        return self.first_tokens(hidden[last_tokens], ending_slots, mode) if len(ending_slots) else None

    def observe_prompts(self, prompts: Prompts, features: Tensor) -> None:
        self.drafter.observe(prompts.batch, prompts.tokens, features)
        self.drafter.commit(prompts.batch, prompts.batch.offsets.diff())

    def first_tokens(self, hidden: Tensor, slots: Tensor, mode: Mode) -> Tensor:
        """From the final states [R, H] of the prompts in slots [R]."""
        window = self.state.window(slots, 1)
        logits, picked = self.pick(hidden, window, mode)
        return self.accept(slots, window.tokens, logits, picked, mode)

    def run_target(self, embeddings: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The final states [N, H], and the features that the drafter reads."""
        if self.persistent is not None and self.persistent.serves(batch):
            return self.persistent(embeddings, batch, self.cache)
        return self.decoder(embeddings, batch, self.cache, self.drafter.feature_layers)

    def admit(self, requests: Sequence[Request]) -> None:
        slots = self.state.admit(requests)
        self.sampler.admit(slots, [r.params for r in requests], [len(r.prompt) for r in requests])
        if self.hints is not None:
            self.hints.admit(slots, requests)
        if self.recycler is not None:
            self.recycler.admit(slots)
        if self.backlog is not None:
            self.backlog.observed[slots] = self.sampler.prompt_lengths[slots]
        for request in requests:
            self.drafter.reset(request.slot)
            if self.vision is not None:
                request.drop_cached_tiles(self.vision.image_token_id)
        if resumed := [(r.saved_state, r.slot, r.output.cached_tokens) for r in requests if r.saved_state is not None]:
            assert self.saved_states is not None
            self.saved_states.restore(*upload([*zip(*resumed)], self.state.device))

    def save_states(self, entries: Mapping[int, Request]) -> None:
        assert self.saved_states is not None
        rows = [(entry, request.slot, request.num_cached_tokens) for entry, request in entries.items()]
        self.saved_states.save(*upload([*zip(*rows)], self.state.device))

    def pick(self, hidden: Tensor, window: Window, mode: Mode) -> tuple[Tensor, Tensor]:
        logits = self.decoder.finish_logits(self.decoder.lm_head(hidden))
        return logits, self.sampler.pick(logits, window, self.state.tokens, mode)

    def accept(self, slots: Tensor, tokens: Tensor, logits: Tensor, picked: Tensor, mode: Mode) -> Tensor:
        state = self.state
        result = self.ops.accept(tokens, picked, slots, state.tokens, state.lengths, state.budgets, state.stops)
        return append_logprobs(result, logits, picked) if mode.logprobs else result

    def embed_prompts(self, chunks: Sequence[Chunk], tokens: Tensor, batch: Batch) -> Tensor:
        embeddings = self.decoder.embed_tokens(tokens)
        if self.vision is None:
            return embeddings
        # The tower reads no more than the chunks need, so that `prefill_tokens` bounds its share of a step too.
        counts = {request: request.tiles_before(end) for request, _, end in chunks}
        if unread := {request: request.take_tiles(count) for request, count in counts.items() if count}:
            for request, embedded in zip(unread, self.vision(list(unread.values())), strict=True):
                request.add_image_embeddings(embedded)
        offset, rows, all_places = 0, [], []
        for request, start, end in chunks:
            if (images := request.image_embeddings) is not None:
                marker = self.vision.image_token_id
                places = [at for at, token in enumerate(request.prompt[start:end], offset) if token == marker]
                places = places[: len(images)]  # a marker past the last image is an ordinary token
                rows.append(images[: len(places)])
                all_places += places
                request.image_embeddings = images[len(places) :] if len(places) < len(images) else None
            offset += end - start
        if all_places:
            self.vision.place(torch.cat(rows), upload(all_places, tokens.device), embeddings, batch)
        return embeddings
