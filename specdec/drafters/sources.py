"""The drafter that the settings name: a checkpoint, a baseline, or a user's own class."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.code import find_code
from specdec.drafters.interface import Drafter
from specdec.drafters.methods import is_untrained, read_checkpoint
from specdec.drafters.ngram import NgramDrafter
from specdec.drafters.options import check_options
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.small_model import ModelDrafter
from specdec.errors import require
from specdec.targets.frontend import Frontend

log = logging.getLogger(__name__)


@dataclass
class Untrained:
    """A baseline or a user's `Drafter`, in the place of a `Checkpoint`."""

    name: str
    new_drafter: Callable[[], Drafter]


def new_drafter(settings: DrafterSettings, target: Frontend) -> Drafter | None:
    if is_untrained(settings):
        return untrained_source(settings, target).new_drafter()
    if settings.kind == "none" or settings.path is None:
        return None
    return read_for_decoding(settings.path, target, settings).new_drafter()


def read_for_decoding(path: str | Path, target: Frontend, settings: DrafterSettings) -> Checkpoint:
    checkpoint = read_checkpoint(path, target.config, settings)
    if settings.path and settings.block_size not in (None, checkpoint.block_size):
        message = "%s keeps its block_size of %d: drafter.block_size=%d counts only in training."
        log.warning(message, path, checkpoint.block_size, settings.block_size)
    return checkpoint


def untrained_source(settings: DrafterSettings, target: Frontend) -> Untrained:
    """The class gets `options`, and `block_size` and `path` if it takes them."""
    kind = settings.kind
    require(kind != "model" or settings.path, "drafter=model needs a small model: give drafter.path=<id or folder>.")
    require(kind == "custom" or settings.code is None, "drafter.code is for drafter=custom: choose that.")
    cls: Any = {"ngram": NgramDrafter, "model": ModelDrafter}.get(kind) or import_drafter(settings.code)
    signature, offered = inspect.signature(cls), {"block_size": settings.block_size, "path": settings.path}
    arguments = {name: value for name, value in offered.items() if name in signature.parameters and value is not None}
    arguments |= settings.options
    check_options(cls, arguments)
    drafter = cls(**arguments)
    require(getattr(drafter, "block_size", 0) >= 2, f"{cls.__name__} needs a block_size of 2 or more.")
    if isinstance(drafter, ModelDrafter):
        drafter.check_fits(target)
    name = settings.code or (f"model {settings.path}" if kind == "model" else kind)
    return Untrained(name, partial(cls, **arguments))


def import_drafter(code: str | None) -> type[Drafter]:
    found, (home, _, name) = find_code(code), str(code).rpartition(":")
    is_drafter = isinstance(found, type) and issubclass(found, Drafter)
    require(is_drafter, f"{home} has no specdec.Drafter or specdec.Method {name}: name one.")
    require(not inspect.isabstract(found), f"{name} has no propose method: write one.")
    return found
