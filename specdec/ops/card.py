"""All that launch settings know of a GPU: its limits and its instructions, and never its name."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # 89 for sm_89
    shared_bytes: int  # the most shared memory that a block can have
    processors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def launches_early(self) -> bool:
        return self.capability >= 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_fp4(self) -> bool:
        return self.capability >= 100

    @property
    def has_async_products(self) -> bool:
        """Whether its tensor cores read operands from shared memory in the background. The others' take registers."""
        return 90 <= self.capability < 120


HOPPER = Card(90, 227 * 1024, 132)  # which the settings were tuned on
OLDEST = 80


@cache
def card_of(device: torch.device) -> Card:
    """On a CPU, Triton's interpreter takes Hopper's settings."""
    if device.type != "cuda":
        return HOPPER
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stub lacks it
    return Card(10 * gpu.major + gpu.minor, shared_bytes, gpu.multi_processor_count)
