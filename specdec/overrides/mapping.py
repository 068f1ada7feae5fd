"""Settings from a Python dict, whose keys are those of the command line."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_origin

import torch
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from specdec.drafters.code import name_given
from specdec.errors import require
from specdec.keys import PathText
from specdec.overrides.faults import explained_faults
from specdec.overrides.own_presets import shipped_configs
from specdec.overrides.resolvers import escaped, home, register_resolvers
from specdec.overrides.schema import Schema
from specdec.overrides.words import spelled


def settings_from(given: Mapping[str, Any], schema: Schema, configs: Path) -> Any:
    require(isinstance(given, Mapping), f'specdec.{schema.command} takes a dict, such as {{"train.steps": 200}}.')
    flat = dict(dotted(given, schema))
    flat |= {key: name_given(flat[key]) for key in ("drafter.code", "train.loss") if callable(flat.get(key))}
    if isinstance(listed := flat.get("compare.drafters"), list | tuple):
        flat["compare.drafters"] = [name_given(entry) if callable(entry) else entry for entry in listed]
    if flat.get("experiment", "") is None:
        del flat["experiment"]
    # What holds no value is a preset, such as drafter, or a mistake, which Hydra names.
    presets = [f"{key}={spelled(preset(value))}" for key, value in flat.items() if not schema.holds_value(key)]

    def composed(*more: str) -> DictConfig:
        config = compose(schema.command, [*presets, *more], return_hydra_config=True)
        require(config.hydra.mode != RunMode.MULTIRUN, "That experiment is a sweep: call once for each of its values.")
        with open_dict(config):
            del config["hydra"]
        set_values(config, {key: value for key, value in flat.items() if schema.holds_value(key)}, schema)
        return config

    with shipped_configs(configs, presets) as shipped, own_hydra(shipped), explained_faults(schema, presets):
        settings = schema.checked(config := composed())
        if hasattr(settings, "compare"):
            from specdec.overrides.entries import Entries  # which needs this module

            Entries(config, composed, presets).fill(settings)
        return settings


def set_values(config: DictConfig, values: Mapping[str, Any], schema: Schema) -> None:
    for key, value in values.items():
        OmegaConf.update(config, key, value_for(schema.types.get(key), value), force_add=schema.is_open(key))


def dotted(given: Mapping[str, Any], schema: Schema, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """{"train": {"steps": 200}} is {"train.steps": 200}."""
    for name, value in given.items():
        if isinstance(value, Mapping) and not schema.holds_value(f"{prefix}{name}"):
            yield from dotted(value, schema, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def preset(value: Any) -> str | list[str]:
    """A list is for hydra.searchpath, which adds folders of presets."""
    return [escaped(str(item)) for item in value] if isinstance(value, list | ListConfig) else escaped(str(value))


def value_for(kind: Any, value: Any) -> Any:
    """As on a command line, a path may begin with ~, and one item needs no list."""
    value = plain(home(os.fspath(value)) if kind == PathText and isinstance(value, str | os.PathLike) else value)
    return [value] if get_origin(kind) is list and isinstance(value, str | int) else value


def plain(value: Any) -> Any:
    """In the types that a config holds. Text stays text, even with a ${ in it."""
    if isinstance(value, str | os.PathLike):
        return escaped(os.fspath(value))
    if isinstance(value, Mapping):
        return {name: plain(entry) for name, entry in value.items()}
    if isinstance(value, torch.device | torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, list | tuple | range | ListConfig):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers and arrays


@contextmanager
def own_hydra(configs: Path) -> Iterator[None]:
    """Hydra and the ${...} functions are global, and the caller's script may have its own of both."""
    callers = Singleton.get_state()
    try:
        GlobalHydra.instance().clear()
        register_resolvers()
        with initialize_config_dir(str(configs), version_base="1.3"):
            yield
    finally:
        Singleton.set_state(callers)
