"""Drafts that are right for exactly as long as a schedule says, for any weights.

With random weights and rounded activations, an output leaves that of any other run within a few tokens, at a
near-tie, so no earlier output can serve as the script. But a pick depends only on the drafts before it. So each step
is rehearsed: run, undone and run again with its own picks as drafts, until it brings nothing new.
"""

from collections.abc import Callable, Sequence
from itertools import cycle

import torch
from torch import Tensor

from specdec.cache.hybrid import HybridCache
from specdec.cache.pages import CacheLayout
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.drafters.interface import DraftInput, Proposal
from specdec.engine.runner import Runner, Step
from specdec.targets.target import Target

Launch = Callable[..., Step]


class ScriptedDFlash(DFlashDrafter):
    """Does all of DFlash's work. Then the drafts that are to be kept become the script's, and the next one wrong.

    schedules: for each request, in the order of admission and over again, the tokens that each step is to keep.
    """

    def __init__(self, checkpoint: DFlashCheckpoint, prompt_tokens: int, schedules: Tensor) -> None:
        super().__init__(checkpoint)
        self.schedules, self.anchors_at = schedules, prompt_tokens + schedules.cumsum(1) - schedules
        self.admitted = cycle(range(len(schedules)))

    def attach(self, target: Target, layout: CacheLayout) -> None:
        super().attach(target, layout)
        shape = len(self.schedules), layout.pages_per_slot * layout.page_size
        self.script = torch.zeros(shape, dtype=torch.int64, device=layout.device)
        self.wanted = torch.ones(shape, dtype=torch.int64).scatter(1, self.anchors_at, self.schedules).to(layout.device)
        self.requests = torch.zeros(layout.slots, dtype=torch.int64, device=layout.device)

    def reset(self, slot: int) -> None:
        super().reset(slot)
        self.requests[slot].fill_(next(self.admitted))

    def propose(self, request: DraftInput) -> Proposal:
        own = super().propose(request).tokens
        rows, starts = self.requests[request.batch.slots, None], request.batch.starts[:, None]
        depth = torch.arange(1, self.block_size, device=own.device)
        right, wanted = self.script[rows, starts + depth], self.wanted[rows, starts]
        wrong = (right + 1) % self.config.vocab_size
        return Proposal(torch.where(depth < wanted, right, torch.where(depth == wanted, wrong, own)))


def rehearsing(launch: Launch, runner: Runner, drafter: ScriptedDFlash) -> Launch:
    """`launch`, but it writes the drafter's script as it goes."""
    state, cache = runner.state, runner.cache
    # Keys and values need no undoing: the same step overwrites them.
    changing = [state.counters, *(cache.recurrent.tensors if isinstance(cache, HybridCache) else [])]
    at = torch.arange(state.tokens.shape[1], device=state.device)

    def rehearse(slots: Sequence[int], *rest: object) -> Step:
        saved, rows = [tensor.clone() for tensor in changing], drafter.requests[slots]
        for _ in range(drafter.block_size):  # each try settles at least one more token
            result, before = launch(slots, *rest), drafter.script[rows]
            drafter.script[rows] = torch.where(at <= state.lengths[slots, None], state.tokens[slots], before)
            if torch.equal(drafter.script[rows], before):
                return result
            for tensor, copy in zip(changing, saved, strict=True):
                tensor.copy_(copy)
        return launch(slots, *rest)

    return rehearse
