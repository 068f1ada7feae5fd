import torch
from torch import Tensor

from specdec.drafters.interface import Drafter
from specdec.engine.state import SlotState
from specdec.ops.batch import Batch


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
