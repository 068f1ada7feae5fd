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
    logger = logging.getLogger("specdec")
    logger.handlers, logger.propagate = [ConsoleHandler()], False
    logger.setLevel(logging.INFO)
    typed, hydra = OmegaConf.merge(schema, config), HydraConfig.get()
    if "device" in config:  # or its fault would be told as that of the first key that depends on it
        by_device(None, None, _root_=config)
    in_sweep = hydra.mode == RunMode.MULTIRUN
    out = hydra.runtime.output_dir if in_sweep or hydra.run.dir != "." else home(typed.out)
    typed.out = escaped(os.path.abspath(out))  # noqa: PTH100 - resolving links would change the name
    settings: Any = OmegaConf.to_object(typed)
    if in_sweep and hasattr(settings, "wandb"):
        settings.wandb.group = settings.wandb.group or Path(settings.out).parent.name
    return settings
