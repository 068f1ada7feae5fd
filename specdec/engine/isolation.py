"""A user's drafter gets copies of the engine's tensors, so that nothing that it writes can reach the output."""

from dataclasses import replace

import torch
from torch import Tensor

from specdec.drafters.interface import Drafter, DraftInput, Proposal
from specdec.engine.state import SlotState
from specdec.ops.batch import Batch


def isolated(drafter: Drafter, state: SlotState) -> Drafter:
    """Our own drafters write to nothing that they are handed, and are spared the copies."""
    return drafter if type(drafter).__module__.startswith("specdec.") else Isolated(drafter, state)


class Isolated(Drafter):
    def __init__(self, drafter: Drafter, state: SlotState) -> None:
        self.drafter, self.state = drafter, state
        self.block_size, self.feature_layers = drafter.block_size, tuple(drafter.feature_layers)
        # A drafter may hold on to these two between calls, so they are renewed in place.
        self.tokens, self.page_table = torch.zeros_like(state.tokens), torch.zeros_like(state.page_table)

    def reset(self, slot: int) -> None:
        self.drafter.reset(slot)

    def propose(self, request: DraftInput) -> Proposal | None:
        self.renew_tables()
        by_row = {name: getattr(request, name).clone() for name in ("anchors", "temperature", "seeds")}
        return self.drafter.propose(replace(request, batch=self.copy(request.batch), tokens=self.tokens[:], **by_row))

    def observe(self, batch: Batch, tokens: Tensor, features: Tensor) -> None:
        self.renew_tables()
        self.drafter.observe(self.copy(batch), tokens.clone(), features.clone())

    def commit(self, batch: Batch, kept: Tensor) -> None:
        self.drafter.commit(self.copy(batch), kept.clone())

    def renew_tables(self) -> None:
        self.tokens.copy_(self.state.tokens)
        self.page_table.copy_(self.state.page_table)

    def copy(self, batch: Batch) -> Batch:
        """A table is handed out as a view, whose shape is the drafter's to change."""
        names = ("slots", "starts", "offsets", "indices", "positions", "cells")
        return replace(batch, page_table=self.page_table[:], **{name: getattr(batch, name).clone() for name in names})
