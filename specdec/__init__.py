"""Speculative decoding. What is exported here is the public interface; the modules under it may change."""

from importlib import import_module, metadata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specdec.api import compare, evaluate, run, train
    from specdec.drafters.checkpoint import Checkpoint
    from specdec.drafters.dflash.drafter import DFlashDrafter
    from specdec.drafters.dflash.method import DFlash2Method, DFlashMethod
    from specdec.drafters.dflash.model import DFlashModel
    from specdec.drafters.interface import Drafter, DraftInput, Proposal
    from specdec.drafters.trainable import Method, TrainingBatch
    from specdec.drafters.trained import TrainedDrafter
    from specdec.engine.engine import Engine
    from specdec.engine.output import Output
    from specdec.errors import SpecdecError
    from specdec.ops.tree import DraftTree
    from specdec.sampling.params import SamplingParams
    from specdec.targets.messages import Chat

__all__ = ["Chat", "DraftInput", "Drafter", "Engine", "Output", "Proposal", "SamplingParams", "SpecdecError"]
__all__ += ["DraftTree", "compare", "evaluate", "run", "train"]
__all__ += ["Checkpoint", "Method", "TrainedDrafter", "TrainingBatch"]
__all__ += ["DFlash2Method", "DFlashDrafter", "DFlashMethod", "DFlashModel"]

# Imported on first use, so that `specdec --help` does not wait for torch.
_HOMES = {
    "Chat": "targets.messages",
    "Checkpoint": "drafters.checkpoint",
    "DFlash2Method": "drafters.dflash.method",
    "DFlashMethod": "drafters.dflash.method",
    "DFlashDrafter": "drafters.dflash.drafter",
    "DFlashModel": "drafters.dflash.model",
    "Method": "drafters.trainable",
    "TrainedDrafter": "drafters.trained",
    "TrainingBatch": "drafters.trainable",
    "Drafter": "drafters.interface",
    "DraftInput": "drafters.interface",
    "DraftTree": "ops.tree",
    "Proposal": "drafters.interface",
    "Engine": "engine.engine",
    "Output": "engine.output",
    "SamplingParams": "sampling.params",
    "SpecdecError": "errors",
    "compare": "api",
    "evaluate": "api",
    "run": "api",
    "train": "api",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> object:
    if name == "__version__":
        return metadata.version("specdec")
    if name not in _HOMES:
        raise AttributeError(f"module 'specdec' has no attribute {name!r}")
    return getattr(import_module(f"specdec.{_HOMES[name]}"), name)
