"""What settings dataclasses say of their keys: how a command line reads a text, and where a default stands."""

from pathlib import Path
from typing import Annotated, Any

import yaml

# A plain `str` is a name: it is taken as typed, but for a ${...} that names another key.
PathText = Annotated[str, "path"]  # a name in which a leading ~ is the home folder
FreeText = Annotated[str, "free"]  # words for the target, or from the data; ${...} is text, but in data.instruction


def programs_root() -> Path:
    """The folder that holds configs/, train/ and serve/: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "_bundled" if (package / "_bundled").is_dir() else package.parent


def defaults(config: str) -> dict[str, Any]:
    """What configs/<config>.yaml holds. A field takes its default from here if users' own files may lack its key."""
    return yaml.safe_load((programs_root() / "configs" / f"{config}.yaml").read_bytes())
