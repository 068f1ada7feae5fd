"""What the target picked beyond a refused draft is mostly still right, so it goes into the next draft.

A parser that is shown one coordinate off by a little still writes the next three, and the text, as it would have.
"""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from specdec.drafters.interface import DraftInput, Proposal
from specdec.engine.guards import checked_scores
from specdec.engine.state import SlotState
from specdec.ops.batch import Window
from specdec.ops.recycle.reference import Trust

log = logging.getLogger(__name__)


class Recycler:
    def __init__(self, state: SlotState, drafter_name: str) -> None:
        self.ops, self.trust = state.ops, Trust()
        self.drafter_name, self.has_warned = drafter_name, False
        # Of each slot's last window: the tokens, the target's picks and the indices
        self.verified = torch.full((state.layout.slots, 3, state.layout.window), -1, device=state.device)

    def admit(self, slots: Tensor) -> None:
        self.verified.index_fill_(0, slots, -1)

    def keep(self, window: Window, picked: Tensor) -> None:
        batch = window.batch
        self.verified[batch.slots, :, : batch.width] = torch.stack(
            [window.tokens, picked, batch.indices.view_as(picked)], dim=1
        )

    def revised(self, proposal: Proposal, request: DraftInput) -> Proposal:
        candidates, scores = checked_scores(proposal, self.verified.device)
        if candidates is None:
            if not self.has_warned:
                log.warning("%s scores no candidates for each place, so recycle does nothing", self.drafter_name)
            self.has_warned = True
            return proposal
        by_row = request.anchors, request.temperature, request.seeds, request.batch.starts
        tokens, candidates, scores = self.ops.recycle(
            self.verified, request.batch.slots, candidates, scores, *by_row, self.trust
        )
        return replace(proposal, tokens=tokens, candidates=candidates, pair_scores=scores)
