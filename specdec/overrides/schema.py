"""What a command's dataclasses say of its keys."""

import os
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from functools import cached_property
from importlib import import_module
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from omegaconf import DictConfig, OmegaConf

from specdec.drafters.code import run_file
from specdec.keys import PathText
from specdec.overrides.resolvers import by_device, escaped, home


class Schema:
    """Imports the job on first use, so that --help does not wait for torch."""

    def __init__(self, command: str, folder_key: str | None = None) -> None:
        self.command, self.folder_key = command, folder_key

    @property
    def job(self) -> Callable[[Any], object]:
        return import_module(f"specdec.commands.{self.command}").main

    @property
    def settings(self) -> type:
        return get_type_hints(self.job)["settings"]

    @cached_property
    def types(self) -> dict[str, Any]:
        """By dotted key, groups of keys included. `str | None` is given as `str`."""
        return dict(key_types(self.settings)) | ({self.folder_key: list[PathText]} if self.folder_key else {})

    def checked(self, config: DictConfig, out: str | None = None, reads_code_anew: bool = True) -> Any:
        """The command's settings. `out` replaces the config's."""
        if reads_code_anew:  # as a new command does
            run_file.cache_clear()
        typed = OmegaConf.merge(self.settings, config)
        if "device" in config:  # or its fault would be told as that of the first key that depends on it
            by_device(None, None, _root_=config)
        typed.out = escaped(os.path.abspath(out or home(typed.out)))  # noqa: PTH100 - Path.resolve follows links
        return OmegaConf.to_object(typed)

    def is_open(self, key: str) -> bool:
        """Whether it is a dict, such as drafter.options, or is in one. The user names a dict's entries."""
        return any(f"{key}.".startswith(f"{name}.") for name, kind in self.types.items() if get_origin(kind) is dict)

    def holds_value(self, key: str) -> bool:
        """False for presets, for Hydra's own keys and for unknown ones."""
        return self.is_open(key) or (key in self.types and not is_dataclass(self.types[key]))


def key_types(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    hints = get_type_hints(settings, include_extras=True)
    for field in fields(settings):
        kind = hints[field.name]
        if get_origin(kind) in (Union, UnionType):
            kind = next(member for member in get_args(kind) if member is not NoneType)
        yield prefix + field.name, kind
        if is_dataclass(kind):
            yield from key_types(kind, f"{prefix}{field.name}.")
