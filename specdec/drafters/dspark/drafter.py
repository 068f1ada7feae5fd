"""DSpark behind the engine's interface. It does not trim drafts by their confidence."""

import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout
from specdec.drafters.dflash.drafter import CANDIDATES_WITHOUT_SELECTOR, DFlashDrafter
from specdec.drafters.dspark.config import DSparkConfig
from specdec.drafters.dspark.model import DSpark
from specdec.drafters.interface import DraftInput, Proposal
from specdec.targets.target import Target


class DSparkDrafter(DFlashDrafter):
    shares_prefixes = True
    config: DSparkConfig
    model: DSpark

    def attach(self, target: Target, layout: CacheLayout) -> None:
        super().attach(target, layout)
        self.markov = self.model.markov_head
        table = self.markov.markov_w2.weight.data
        self.w2 = table if self.vocabulary is None else table[self.vocabulary]  # [D, rank], as the head's rows
        self.ahead = torch.arange(1, self.block_size, device=layout.device)

    def propose(self, request: DraftInput) -> Proposal:
        slot_states = self.states(request)
        hidden = slot_states[:, 1 - self.block_size :]  # [R, S, H]
        if count := self.config.walked_candidates:
            return self.walk_candidates(hidden, count, request)
        unbiased = self.model.scale_logits(self.head(hidden.flatten(0, 1))).unflatten(0, hidden.shape[:2])
        memory = self.markov.first_memory(slot_states, request.anchors)
        tokens, logits, memories = self.walk(hidden, unbiased, memory, request)
        if not request.tree_nodes:
            return Proposal(tokens)

        # The candidates are the best after the chain's tokens. An rnn's memory, too, is the chain's on every branch.
        count = min(CANDIDATES_WITHOUT_SELECTOR, len(self.w2))
        scores, columns = (x.unflatten(0, tokens.shape) for x in self.ops.top_k(logits.flatten(0, 1), count))
        candidates = self._tokens_of(columns)
        previous = torch.cat([request.anchors[:, None, None].expand(-1, 1, count), candidates[:, :-1]], dim=1)
        hidden, memory = (x[:, :, None].expand(-1, -1, count, -1) for x in (hidden, torch.stack(memories, dim=1)))
        bias, _ = self.markov.step(hidden, self.markov.markov_w1(previous), memory)  # [R, S, K, rank]
        pair_scores = unbiased.gather(2, columns)[:, :, None].float() + bias @ self.w2[columns].mT
        return Proposal(tokens, candidates, scores, pair_scores)

    def walk(
        self, hidden: Tensor, unbiased: Tensor, memory: Tensor, request: DraftInput
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Left to right over all logits [R, S, D]: the drafts, the biased logits, and the memory that each slot got."""
        logits, indices = unbiased.clone(), self.ahead[:, None] + request.batch.starts
        tokens, memories = [request.anchors], [memory]
        if self.vocabulary is not None:  # the noise goes by the target's ids
            by_token = logits.new_full((len(hidden), self.config.vocab_size), -torch.inf)
        for slot in range(self.block_size - 1):
            bias, memory = self.markov.step(hidden[:, slot], self.markov.markov_w1(tokens[-1]), memories[-1])
            biased = logits[:, slot].addmm_(bias, self.w2.T)
            if self.vocabulary is not None:
                biased = by_token.index_copy_(1, self.vocabulary, biased)
            # With the noise that the target will use there, the two tend to draw the same token.
            tokens.append(self.ops.pick(biased, request.temperature, request.seeds, indices[slot], None))
            memories.append(memory)
        return torch.stack(tokens[1:], dim=1), logits, memories[:-1]

    def walk_candidates(self, hidden: Tensor, count: int, request: DraftInput) -> Proposal:
        """A vanilla head is DFlash2's selector with its gates open."""
        gates = hidden.new_ones(*hidden.shape[:2], self.config.markov_rank)
        tables = self.markov.markov_w1.weight.data, self.markov.markov_w2.weight.data
        return self.select(request, hidden, count, gates, tables)
