from collections.abc import Sequence

import numpy as np
from torch import Tensor

from specdec.cache.pages import CacheLayout
from specdec.engine.request import Request
from specdec.engine.scheduler import Chunk
from specdec.engine.state import SlotState
from specdec.hardware import upload
from specdec.ops.batch import Batch
from specdec.sampling.sampler import Sampler
from specdec.targets.vision import MRopeTower


class ShiftedSlotState(SlotState):
    """For M-RoPE, where an image takes fewer positions than cache cells. After the prompt, the gap is constant."""

    def __init__(self, layout: CacheLayout, vocab_size: int, sampler: Sampler, vision: MRopeTower) -> None:
        super().__init__(layout, vocab_size, sampler)
        self.vision = vision
        self.prompt_positions: dict[int, np.ndarray] = {}  # [3, L] by slot

    def admit(self, slots: Tensor, requests: Sequence[Request]) -> None:
        super().admit(slots, requests)
        shifts = []
        for request in requests:
            self.prompt_positions[request.slot], shift = self.vision.positions(request.prompt, [*(request.tiles or ())])
            shifts.append(shift)
        self.shifts[slots] = upload(shifts, self.device)

    def prompt_batch(self, chunks: Sequence[Chunk]) -> tuple[Batch, Tensor]:
        batch, tokens = super().prompt_batch(chunks)
        pieces = [self.prompt_positions[request.slot][:, start:end] for request, start, end in chunks]
        batch.positions = upload(np.concatenate(pieces, axis=1), self.device)
        return batch, tokens
