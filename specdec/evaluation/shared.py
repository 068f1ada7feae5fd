"""What many evaluations on one target share, so that none pays again for engines, graphs or plain decoding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from specdec.drafters.interface import Drafter
from specdec.engine.engine import Engine
from specdec.engine.settings import EngineSettings
from specdec.hardware import free_bytes, release_memory
from specdec.storage.journal import Recall
from specdec.targets.target import Target

DRAFTED = "drafted"  # begins the name of whatever holds a drafter


class Kept:
    """Objects by name, for as long as they leave half of the memory that was free at first."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.room = device, free_bytes(device)
        self.objects: dict[str, Any] = {}

    def recall(self, name: str, build: Callable[[], Any]) -> Any:
        if name not in self.objects:
            if free_bytes(self.device) < self.room / 2:
                self.forget()
            self.objects[name] = build()
        return self.objects[name]

    def forget(self, prefix: str = "") -> None:
        self.objects = {name: found for name, found in self.objects.items() if not name.startswith(prefix)}
        release_memory(self.device)


def kept_engine(
    keep: Recall,
    target: Target,
    new_drafter: Callable[[], Drafter] | None,
    settings: EngineSettings,
    hints: bool = False,
) -> Engine:
    """Those who share `keep` give the same settings, but for those in the name, until it forgets the drafter."""
    kind, exact = DRAFTED if new_drafter else "plain", settings.is_exact(target)
    name = f"{kind} engine of {settings.max_batch}, hints {hints}, exact {exact}"
    settings = replace(settings, prefix_cache=False)  # the prompts come again, and each run must pay for them
    return keep(name, lambda: Engine(target, new_drafter() if new_drafter else None, settings))


@dataclass
class Shared:
    plain: Recall  # plain decoding's outputs and times, for these prompts and sampling settings
    keep: Recall  # engines and judges
