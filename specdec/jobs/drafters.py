"""The drafter that the settings name: a checkpoint, a baseline, or a user's own class."""

import inspect
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from specdec.drafters.interface import Drafter
from specdec.drafters.ngram import NgramDrafter
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.small_model import ModelDrafter
from specdec.drafters.trainable import Checkpoint
from specdec.errors import SpecdecError, require
from specdec.targets.frontend import Frontend


@dataclass
class DrafterSource:
    name: str
    new: Callable[[], Drafter]  # each engine needs its own

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "DrafterSource":
        return cls(checkpoint.name, checkpoint.new_drafter)


def untrained_source(settings: DrafterSettings, target: Frontend) -> DrafterSource:
    """The class gets `options`, and `block_size` and `path` if it takes them."""
    kind = settings.kind
    require(kind != "model" or settings.path, "drafter=model needs a small model: give drafter.path=<id or folder>.")
    require(kind == "custom" or settings.code is None, "drafter.code is for drafter=custom: choose that.")
    cls: Any = {"ngram": NgramDrafter, "model": ModelDrafter}.get(kind) or import_drafter(settings.code)
    signature, offered = inspect.signature(cls), {"block_size": settings.block_size, "path": settings.path}
    arguments = {name: value for name, value in offered.items() if name in signature.parameters and value is not None}
    arguments |= settings.options
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SpecdecError(f"drafter.options do not fit {cls.__name__} ({error}): change them.") from None
    drafter = cls(**arguments)
    require(getattr(drafter, "block_size", 0) >= 2, f"{cls.__name__} needs a block_size of 2 or more.")
    if isinstance(drafter, ModelDrafter):
        drafter.check_fits(target)
    name = settings.code or (f"model {settings.path}" if kind == "model" else kind)
    return DrafterSource(name, partial(cls, **arguments))


def import_drafter(code: str | None) -> type[Drafter]:
    """An error inside the user's code keeps its traceback."""
    home, _, name = (code or "").rpartition(":")
    require(home and name, f"drafter.code is {code!r}: write file.py:Class or package.module:Class.")
    if home.endswith(".py"):
        require((path := Path(home).expanduser()).is_file(), f"There is no file {home}: check drafter.code.")
        names = runpy.run_path(str(path))
    else:
        require(all(part.isidentifier() for part in home.split(".")), f"{home} is no module or .py file: name one.")
        try:
            names = vars(import_module(home))
        except ModuleNotFoundError as error:
            if not f"{home}.".startswith(f"{error.name}."):
                raise
            raise SpecdecError(f"There is no module {home}: install it, or give its file as file.py:Class.") from None
    found: Any = names.get(name)
    require(isinstance(found, type) and issubclass(found, Drafter), f"{home} has no specdec.Drafter {name}: name one.")
    require(not inspect.isabstract(found), f"{name} has no propose method: write one.")
    return found
