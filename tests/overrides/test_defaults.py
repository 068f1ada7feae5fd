"""Each default stands once, in configs/."""

import ast
import inspect
from dataclasses import MISSING, fields, is_dataclass
from functools import reduce
from pathlib import Path

import pytest
from composing import settings_given
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from specdec import cli
from specdec.engine.settings import EngineSettings
from specdec.keys import programs_root
from specdec.overrides.schema import Schema
from specdec.quant.recipe import Recipe

USED_WITHOUT_CONFIGS = (EngineSettings, Recipe)  # so they have defaults of their own, which must agree
# What release 0.1.0 gave to a user's file that lacks the key. Stored runs hold it, so it stays.
OTHER_THAN_THE_CONFIGS = {"train.loss", "train.checkpoint_seconds", "train.sample_after", "quant.format"}
OTHER_THAN_THE_CONFIGS |= {"quant.calibration_prompts", "quant.sensitivity_prompts", "quant.decode"}
OTHER_THAN_THE_CONFIGS |= {"engine.max_batch", "engine.prefill_tokens"}


def field_defaults(settings, prefix=""):
    """Each key that has one, its value, and whether the dataclass spells it out. None and empty say nothing."""
    written = {
        line.target.id: line.value
        for cls in reversed(settings.__mro__[:-1])
        if is_dataclass(cls) and cls not in USED_WITHOUT_CONFIGS
        for line in ast.parse(inspect.getsource(cls)).body[0].body
        if isinstance(line, ast.AnnAssign)
    }
    for field in fields(settings):
        value = field.default if field.default_factory is MISSING else field.default_factory()
        if is_dataclass(field.type):
            yield from field_defaults(field.type, f"{prefix}{field.name}.")
        elif value is not MISSING:
            is_literal = field.name in written and f"[{field.name!r}]" not in ast.unparse(written[field.name])
            yield prefix + field.name, value, is_literal and value not in (None, [], {})


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_a_dataclass_takes_its_defaults_from_the_configs(command):
    with initialize_config_dir(str(programs_root() / "configs"), version_base="1.3"):
        config = OmegaConf.to_container(compose(command))
    for key, value, is_literal in field_defaults(Schema(command).settings):
        *groups, name = key.split(".")
        if key not in OTHER_THAN_THE_CONFIGS and name in (stated := reduce(dict.__getitem__, groups, config)):
            assert not is_literal, f"{key} has a default in configs/: take it from there with specdec.keys.defaults"
            assert value == stated[name] or (key, stated[name]) == ("engine.draft", "auto"), key


def test_a_users_own_files_may_lack_those_keys(tmp_path):
    files = {"target/mine": "{path: a, dtype: auto, backend: auto}", "quant/mine": "format: fp8"}
    files["mine"] = "defaults: [common, target: mine, drafter: dflash, data: gsm8k, engine: default, quant: mine]"
    for name, text in files.items():
        Path(tmp_path, name).parent.mkdir(exist_ok=True)
        Path(tmp_path, f"{name}.yaml").write_text(text)
    (settings,) = settings_given("quantize", "-cd", str(tmp_path), "-cn", "mine", "device=cpu", "~hints")
    assert (settings.target.generation_config, settings.hints) == ("ignore", True)
    assert (settings.quant.max_size, settings.quant.calibration_prompts) == (0.45, 64)
