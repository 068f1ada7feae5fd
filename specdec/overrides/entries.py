"""Gives each entry of compare.drafters and compare.data the settings that a run of its own would have."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any

from hydra import compose
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict

from specdec.comparison.settings import DRAFTERS_DATA_KEYS, DRAFTERS_ENGINE_KEYS, HELD_OUT, CompareSettings, Entry
from specdec.drafters.code import find_code
from specdec.drafters.methods import is_method, is_trainable
from specdec.errors import SpecdecError, require
from specdec.keys import defaults
from specdec.overrides.faults import explained_faults, unknown_key
from specdec.overrides.mapping import dotted, set_values
from specdec.overrides.schema import Schema
from specdec.overrides.words import ESCAPE, KEY, QUOTED, TEXTS, key_of, list_value, parsed, spelled, unescaped

DRAFTER_KEYS = rf"drafter\..+|train\..+|engine\.({'|'.join(DRAFTERS_ENGINE_KEYS)})"
DRAFTER_KEYS += rf"|data\.({'|'.join(DRAFTERS_DATA_KEYS)})"
SET_KEYS = r"data\..+|evaluate\.(prompts|timed_prompts|simulated_scans)|sampling\.max_tokens"
# They say how the features are made, which all drafters share.
COMMON_TRAIN_KEYS = ("responses", "features", "features_dir", "fp8_features", "dtype")
# These are about the target or the machine. The other keys of `data` describe the training prompts alone.
COMMON_DATA_KEYS = ("instruction", "chat_template_kwargs", "skip_bad_rows", "workers", "held_out")


class Entries:
    def __init__(self, config: DictConfig, composed: Callable[[str], DictConfig], words: list[str]) -> None:
        """`composed` gives the config with one more override, and `words` are the overrides so far."""
        self.config, self.composed = config, composed
        self.search_path = [word for word in words if key_of(word) == "hydra.searchpath"]
        self.schema = Schema("run")

    def with_preset(self, name: str) -> DictConfig:
        return self.composed(f"drafter={spelled(name)}")

    def fill(self, settings: CompareSettings) -> None:
        for given in settings.compare.drafters:
            with self.naming("compare.drafters", given):
                settings.drafters.append(self.drafter(given, settings))
        for given in settings.compare.data or [HELD_OUT]:
            with self.naming("compare.data", given):
                settings.sets.append(self.data_set(given, settings))

    @contextmanager
    def naming(self, key: str, given: Any) -> Iterator[None]:
        try:
            with explained_faults(self.schema):
                yield
        except SpecdecError as error:
            raise SpecdecError(f"In {key}, {given}: {error}") from None

    def drafter(self, given: Any, common: CompareSettings) -> Entry:
        name, label, keys = self.read(given, DRAFTER_KEYS, "drafter.*, train.*, engine.draft and data.max_train")
        require(
            not name.endswith(".yaml"), "put that file in <folder>/drafter/, add --config-dir <folder>, and name it."
        )
        config, named = read_preset(name, self.with_preset), {}
        if config is None and ":" in name and not Path(name).expanduser().exists():
            config = self.with_preset("dflash2" if is_method(find_code(name, "the entry")) else "custom")
            named = {"drafter.code": name}
        elif config is None:
            config, named = self.with_preset("dflash2"), {"drafter.path": name}
        settings = self.settings(config, named | keys, common)
        own = ("drafter", "train", "engine", "data", "evaluate")
        for key, value in vars(settings).items():
            require(key in own or value == getattr(common, key), f"its preset sets {key}, which all drafters share.")
        for key in COMMON_TRAIN_KEYS:
            is_same = getattr(settings.train, key) == getattr(common.train, key)
            require(is_same, f"all drafters share their features, so set train.{key} for the whole command.")
        is_trained = "drafter.path" in named
        if key := next((key for key in keys if key.startswith(("train.", "data."))), ""):
            require(is_trainable(settings.drafter), f"{key} is for training, which this drafter has none of.")
            require(not is_trained, f"{key} is for training: to train it further, write <preset> drafter.path={name}.")
        short = name.rpartition(":")[2] if "drafter.code" in named else run_of(name)
        return Entry(label or described(short, keys), name, keys, settings, is_trained)

    def data_set(self, given: Any, common: CompareSettings) -> Entry:
        name, label, keys = self.read(given, SET_KEYS, "data.*, evaluate.prompts and sampling.max_tokens")
        config, named, short = deepcopy(self.config), {}, name
        if name == HELD_OUT:
            require(not any(key.startswith("data.") for key in keys), "set its data.* keys for the whole command.")
        else:
            if (preset := read_preset(name, lambda name: compose(f"data/{name}", self.search_path))) is None:
                preset, named = compose("data/default"), {"data.path": name}
                short = PurePath(re.sub(r"\.(gz|bz2|xz|zst)$", "", name)).stem
            own, default = OmegaConf.to_container(preset.data), defaults("data/default")
            assert isinstance(own, dict)
            shared = {key: getattr(common.data, key) for key in COMMON_DATA_KEYS if own.get(key) == default[key]}
            named |= {f"data.{key}": value for key, value in shared.items()}
            with open_dict(config):
                config.data = own
        settings = self.settings(config, named | keys, common)
        return Entry(label or short or name, name, keys, settings)

    def settings(self, config: DictConfig, keys: dict[str, Any], common: CompareSettings) -> Any:
        set_values(config, keys, self.schema)
        config = OmegaConf.masked_copy(config, [key for key in map(str, config) if key != "compare"])
        settings = self.schema.checked(config, common.out, reads_code_anew=False)
        settings.wandb = common.wandb
        return settings

    def read(self, given: Any, allowed: str, in_words: str) -> tuple[str, str | None, dict[str, Any]]:
        """The name, the label and the keys of `name key=value ...`, or of a mapping."""
        if isinstance(given, Mapping):
            keys = dict(dotted(given, self.schema))
        else:
            first, *words = re.split(rf"\s+(?=\+{{0,2}}{KEY}=)", str(given).strip())
            pairs = (word.lstrip("+").partition("=") for word in words)
            keys = {"name": first} | {key: self.value(key, typed) for key, _, typed in pairs}
        name, label = keys.pop("name", None), keys.pop("label", None)
        require(name, "it has no name: begin with a preset or a path, or give name: in a mapping.")
        for key in keys:
            require(self.schema.holds_value(key), unknown_key(key, [*self.schema.types, "label"]))
            require(
                re.fullmatch(allowed, key), f"set {key} for the whole command. An entry takes {in_words}, and the like."
            )
        return str(name), None if label is None else str(label), keys

    def value(self, key: str, typed: str) -> Any:
        kind = str if key == "label" else self.schema.types.get(key)
        if re.fullmatch(QUOTED, typed, re.DOTALL):
            return unescaped(typed[1:-1], ESCAPE)
        if typed == "null":
            return None
        if kind == list[str]:
            return list_value(typed, str, ())
        override = None if kind in TEXTS else parsed(f"key={typed}")
        return typed if override is None or override.is_sweep_override() else override.value()


def read_preset(name: str, read: Callable[[str], DictConfig]) -> DictConfig | None:
    """None if `name` is a path. A plain word is one only if it exists and is no preset."""
    if not re.fullmatch(r"[\w-]+", name):
        return None
    try:
        return read(name)
    except MissingConfigException:
        if Path(name).exists():
            return None
        raise


def run_of(path: str) -> str:
    """The name of a drafter's folder, or of the run that it is in."""
    folder = PurePath(path)
    return folder.parent.name if folder.name == "drafter" and folder.parent.name else folder.name


def described(name: str, keys: Mapping[str, Any]) -> str:
    return " ".join([name, *(f"{key.rpartition('.')[2]}={value}" for key, value in keys.items())])
