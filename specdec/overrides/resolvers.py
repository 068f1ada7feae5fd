"""The ${...} functions that the configs use."""

import hashlib
import re
from pathlib import Path, PurePath

from omegaconf import DictConfig, ListConfig, OmegaConf

LONGEST_NAME = 100


def register_resolvers() -> None:
    for resolver in (by_device, if_new, run_name, job_name, report_folder):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)


def by_device(cpu: object, gpu: object, *, _root_: DictConfig) -> object:
    from specdec.hardware import choose_device  # not at the top, so that --help does not wait for torch

    return gpu if choose_device(_root_.device).type == "cuda" else cpu


def if_new(value: object, *, _parent_: DictConfig) -> object:
    """Null for a trained DFlash drafter, which has its own."""
    return None if _parent_.path is not None and _parent_.kind in ("dflash", "dflash2") else value


def run_name(target: str, data: str | None) -> str:
    """The same for every command on one target and workload, so that each finds what the last one left."""
    return job_name("-".join([PurePath(str(target)).name, *([PurePath(str(data)).stem] if data else [])]))


def job_name(overrides: str) -> str:
    """A folder name, which stays distinct where characters had to go."""
    name = re.sub(r"[^\w=,.+-]+", "_", overrides).lstrip(".")[:LONGEST_NAME]
    return name if name and name == overrides else f"{name}-{hashlib.sha256(overrides.encode()).hexdigest()[:6]}"


def report_folder(runs: object) -> str:
    """Hydra creates it, so a mistyped name is never chosen."""
    folders = [Path(str(run)).expanduser() for run in (runs if isinstance(runs, ListConfig) else [runs]) if run]
    return str(folders[0]) if len(folders) == 1 and folders[0].is_dir() else "runs"
