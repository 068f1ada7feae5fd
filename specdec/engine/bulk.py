"""Plain decoding of very many requests, where only the throughput counts."""

from dataclasses import dataclass, replace

import torch

from specdec.cache.pages import CacheLayout
from specdec.drafters.interface import Drafter
from specdec.engine.drafts import NO_DRAFT
from specdec.engine.engine import Engine
from specdec.engine.launchers import Readback
from specdec.engine.request import Request
from specdec.engine.runner import Step
from specdec.engine.settings import EngineSettings
from specdec.sampling.sampler import Mode
from specdec.targets.target import Target

LARGE_BATCH = 256  # above it, the host's work for each row takes longer than a GPU's step
BURST = 8


@dataclass
class BulkSettings(EngineSettings):
    """Among so many requests the lengths even out, so the cache is for their mean and leaves the rest to features."""

    mean_len: int = 0  # of a prompt and its longest output

    def layout(self, target: Target, drafter: Drafter, max_len: int) -> CacheLayout:
        layout = super().layout(target, drafter, max_len)
        pages = max(layout.pages_per_slot, self.max_batch * (self.mean_len + self.page_size) // self.page_size)
        return layout if self.cache_tokens else replace(layout, pages=min(layout.pages, 1 + pages))


class BulkEngine(Engine):
    """Above `LARGE_BATCH` slots it launches a burst of steps, and reads them as one that kept several tokens.

    The device ends a request by itself, so a row that is finished only idles for the rest of the burst.
    """

    @property
    def _burst(self) -> int:
        return BURST if self.max_batch > LARGE_BATCH else 1

    @property
    def _group_size(self) -> int:
        """A step this large takes time by the row, so empty slots cost less than further prefills would."""
        return self.max_batch // 4 if self._burst > 1 else super()._group_size

    def _decode(self, requests: list[Request], mode: Mode) -> Readback:
        if self._burst == 1 or mode.logprobs or self._fixed_draft(mode) != NO_DRAFT:
            return super()._decode(requests, mode)
        slots = [request.slot for request in requests]
        results = [self._launch(slots, mode, NO_DRAFT).result.clone() for _ in range(self._burst)]
        kept, refused, picked = torch.stack(results, dim=2).unbind(1)  # [R, burst] each
        result = torch.cat([kept.sum(1, keepdim=True), refused[:, :1], picked], dim=1)
        return Readback(requests, Step(result, num_drafts=0))
