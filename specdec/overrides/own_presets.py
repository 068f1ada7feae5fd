"""Lets a user's preset win over a shipped one of the same name, where Hydra would take the shipped one."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from specdec.overrides.words import key_of, parsed


@contextmanager
def shipped_configs(configs: Path, overrides: Sequence[str], config_dir: str | None = None) -> Iterator[Path]:
    """`configs`, or a copy of it without the presets that the user's folders have too."""
    folders = [Path(folder.removeprefix("file://")) for folder in (config_dir, *search_path(overrides)) if folder]
    folders = [folder for folder in folders if folder.resolve() != configs.resolve()]
    presets = (path.relative_to(configs) for path in configs.glob("*/*.yaml"))
    if not (replaced := [preset for preset in presets if any((folder / preset).is_file() for folder in folders)]):
        yield configs
        return
    with TemporaryDirectory() as temporary:
        copy = Path(temporary, "configs")
        for path in configs.rglob("*.yaml"):
            if (name := path.relative_to(configs)) not in replaced:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy / name)
        yield copy


def search_path(overrides: Sequence[str]) -> Iterator[str]:
    for word in overrides:
        if key_of(word) == "hydra.searchpath" and (override := parsed(word)):
            yield from map(str, folders) if isinstance(folders := override.value(), list) else ()
