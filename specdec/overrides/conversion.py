"""From Hydra's config to the library's dataclasses."""

import logging
import os
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from specdec.overrides.resolvers import by_device, escaped, home
from specdec.progress import ConsoleHandler


def start_job(config: DictConfig, schema: type) -> Any:
    """This job's checked settings, as a `schema`. In a sweep, its `out` is a folder of its own in the one given."""
    log_to_console()
    hydra = HydraConfig.get()
    in_sweep = hydra.mode == RunMode.MULTIRUN
    settings = checked_settings(config, schema, hydra.runtime.output_dir if in_sweep or hydra.run.dir != "." else None)
    if in_sweep and hasattr(settings, "wandb"):
        settings.wandb.group = settings.wandb.group or Path(settings.out).parent.name
    return settings


def checked_settings(config: DictConfig, schema: type, out: str | None = None) -> Any:
    typed = OmegaConf.merge(schema, config)
    if "device" in config:  # or its fault would be told as that of the first key that depends on it
        by_device(None, None, _root_=config)
    typed.out = escaped(os.path.abspath(out or home(typed.out)))  # noqa: PTH100 - resolving links would change the name
    return OmegaConf.to_object(typed)


def log_to_console() -> None:
    logger = logging.getLogger("specdec")
    logger.handlers, logger.propagate = [ConsoleHandler()], False
    logger.setLevel(logging.INFO)
