"""What `specdec export` asks of a method that vLLM or SGLang has too."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from specdec.drafters.checkpoint import Checkpoint
from specdec.targets.config import TargetConfig
from specdec.targets.frontend import Frontend
from specdec.targets.target import Target


@dataclass(kw_only=True)
class Export:
    """A drafter's files in one layout, and what other engines make of them."""

    config: dict[str, Any]  # config.json, without `dtype`
    tensors: dict[str, Tensor]  # model.safetensors. The command converts those of floating point to the target's type
    title: str  # the method, for people
    method: str  # as vLLM names it. SGLang's name is this in capitals
    layers: int
    feature_layers: tuple[int, ...]  # of the target, from 0
    borrows: str = "embeddings and head"  # what it takes from the target
    no_vllm: str | None = None  # why vLLM cannot serve these files, to follow "No line for vLLM: "
    no_sglang: str | None = None
    vllm_note: str | None = None  # a sentence to read before vLLM's line
    sglang_flags: list[str] = field(default_factory=list)  # beyond the method, the paths and the number of tokens


class Exportable(Checkpoint):
    layouts: ClassVar[tuple[str, str]] = ("flat", "speculators")  # the first is the default

    @abstractmethod
    def export(self, layout: str, target: TargetConfig, load_target: Callable[[], Target]) -> Export:
        """Refuses what the layout cannot hold. `load_target` is for a method that needs the target's weights."""

    def cautions(self, layout: str, target: Frontend) -> Iterable[str]:
        """What may lower acceptance in another engine, and no export can mend."""
        return ()

    def faults(self, folder: Path, target: TargetConfig) -> Iterable[str]:
        """What we read generously in `folder`, and other engines do not. An export has none of these."""
        return ()
