"""JSON files, and writes that leave either the old content or the new."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors import SafetensorError

from specdec.errors import SpecdecError, first_line, require

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The digest of no bytes, which 0.1.0 stored for any model whose shards are not named model*.safetensors
NO_FINGERPRINT = "e3b0c44298fc1c14"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise SpecdecError(f"{path.parent} has no {path.name}: give a folder that holds one.") from None
    except (OSError, ValueError) as error:
        raise SpecdecError(f"{path} cannot be read as JSON ({error}): repair or replace it.") from error
    if not isinstance(content, dict):
        raise SpecdecError(f"{path} does not hold a JSON object: repair or replace it.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with replacing_file(path) as partial:
        # A file's name may hold bytes that are no UTF-8. In JSON, their escapes read back as they were.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_version(content: dict[str, Any], newest: int, path: Path) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise SpecdecError(f"{path} has no format_version, so specdec did not write it: move it away.")
    if version > newest:
        raise SpecdecError(f"{path} has format version {version}, and this specdec reads up to {newest}: upgrade it.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into one line."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise write_failure(path, error) from error


def write_failure(path: object, error: BaseException) -> SpecdecError:
    for words in map(os.strerror, NO_ROOM):
        if words in str(error):  # safetensors gives the system's words and not its number
            return SpecdecError(f"Cannot write {path} ({words}): make room, and run the command again.")
    reason = getattr(error, "strerror", None) or first_line(error)
    return SpecdecError(f"Cannot write {path} ({reason}): mend that, or choose another out=.")


def require_room(folder: Path, size: int, what: str) -> None:
    """For a file that is written only after long work. `size` is in bytes."""
    free = shutil.disk_usage(folder).free
    require(
        size <= free,
        f"{what} needs {size / 1e6:,.1f} MB in {folder}, which has {free / 1e6:,.1f} MB free: "
        "make room, or choose another out=.",
    )


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields an empty file, which takes the place of `path` once the block has ended well and it is on the disk."""
    # Two commands may share a report or a cache, and a name may be as long as the file system allows already.
    partial = path.with_name(f"{path.name[:50]}.{uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            partial.touch()
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` once the block has ended well."""
    # Hidden names, since people keep copies under such names as drafter.old.
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "replaced"))
    with writing(folder):
        remove(partial)
        partial.mkdir(parents=True)
    try:
        yield partial
        with writing(folder):
            if os.path.lexists(folder):
                remove(old)
                folder.rename(old)
            partial.rename(folder)
            remove(old)
    finally:
        if os.path.lexists(old) and not os.path.lexists(folder):  # stopped between the two renames
            old.rename(folder)
        shutil.rmtree(partial, ignore_errors=True)


def remove(folder: Path) -> None:
    """Of a link to a folder, only the link."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def first_difference(stored: object, wanted: object, key: str = "") -> str | None:
    """Words such as `train.steps=10, not 20`. Keys that were not stored are newer than the file, and pass."""
    is_users = key == "drafter.options."  # an option that comes or goes is a change
    if isinstance(stored, dict) and isinstance(wanted, dict) and not is_users:
        if key == "engine.":  # this one is written only where it is not the default
            stored, wanted = {"cache_format": "bf16"} | stored, {"cache_format": "bf16"} | wanted
        found = (first_difference(stored[name], wanted[name], f"{key}{name}.") for name in wanted if name in stored)
        return next(filter(None, found), None)
    if stored == NO_FINGERPRINT:
        return None
    old, new = json.dumps(stored), json.dumps(wanted)
    return None if stored == json.loads(new) else f"{key.rstrip('.')}={old}, not {new}"
