"""The ${...} functions that the configs use."""

import hashlib
import os
import re
from pathlib import Path, PurePath

from omegaconf import DictConfig, ListConfig, OmegaConf

from specdec.drafters.code import find_code

LONGEST_NAME = 100


def register_resolvers() -> None:
    for resolver in (by_device, if_new, run_name, job_name, report_folder, hydra_folder, home):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)


def escaped(text: str) -> str:
    """What a config must hold to give `text`, and to call none of these."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def by_device(cpu: object, gpu: object, *, _root_: DictConfig) -> object:
    from specdec.hardware import choose_device  # not at the top, so that --help does not wait for torch

    chosen = gpu if choose_device(_root_.device).type == "cuda" else cpu
    return ListConfig(chosen) if isinstance(chosen, list) else chosen  # --resolve refuses a plain list


def if_new(value: object, *, _parent_: DictConfig) -> object:
    """Null for a trained method's drafter, which has its own."""
    if _parent_.path is None:
        return value
    from specdec.drafters.methods import METHODS, is_method  # as above

    is_own_method = _parent_.kind == "custom" and _parent_.get("code") and is_method(find_code(_parent_.code))
    return None if _parent_.kind in METHODS or is_own_method else value


def run_name(target: str, data: str | None, *, _root_: DictConfig | None = None) -> str:
    """The same for every command on one target and workload, so that each finds what the last one left."""
    workload = [PurePath(re.sub(r"\.(gz|bz2|xz|zst)$", "", str(data))).stem] if data else []
    if _root_ is not None and not data and (keys := _root_.get("data")):
        workload = ["self"] if keys.get("self_made") else [str(name) for name in keys.get("mix") or ()]
    return job_name("-".join([PurePath(str(target)).name, *workload]))


def job_name(overrides: str) -> str:
    """A folder name, which stays distinct where characters had to go."""
    name = re.sub(r"[^\w=,.+-]+", "_", overrides).lstrip(".")[:LONGEST_NAME]
    name = name.encode()[:248].decode(errors="ignore")  # with the digest, the 255 bytes that a file system takes
    digest = hashlib.sha256(os.fsencode(overrides)).hexdigest()[:6]
    return name if name and name == overrides else f"{name}-{digest}"


def report_folder(runs: object) -> str:
    folders = [Path(home(run)) for run in (runs if isinstance(runs, ListConfig) else [runs]) if run]
    return str(folders[0]) if len(folders) == 1 and folders[0].is_dir() else "runs"


def hydra_folder(out: str, output_subdir: str | None, chdir: bool | None) -> str:
    """Hydra creates it. That is left to the commands that write, unless Hydra is asked to work in `out` itself."""
    return home(out) if output_subdir or chdir else "."


def home(path: object) -> str:
    """Shells leave the ~ in data.path=~/x alone. A name such as ~draft.txt is nobody's home, and must not look so."""
    expanded = os.path.expanduser(str(path))  # noqa: PTH111 - Path's raises for such a name
    return str(Path.cwd() / expanded) if expanded.startswith("~") else expanded
