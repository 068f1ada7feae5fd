"""The trainable methods, by their settings and by their files."""

from pathlib import Path

from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.method import DFlashMethod
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.trainable import Checkpoint, Method
from specdec.targets.config import TargetConfig


def new_method(settings: DrafterSettings, target: TargetConfig, start: Checkpoint | None = None) -> Method:
    """For a new drafter, or one that goes on from the weights of `start`."""
    assert isinstance(start, DFlashCheckpoint | None)
    return DFlashMethod(settings, target, start)


def read_checkpoint(name: str | Path, target: TargetConfig, full_head: bool = False) -> Checkpoint:
    checkpoint = DFlashCheckpoint.read(name)
    checkpoint.check_fits(target)
    return checkpoint.with_full_head() if full_head else checkpoint
