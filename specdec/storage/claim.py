"""One writer for each `out`, who learns before the work whether it can be written."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from filelock import FileLock, Timeout

from specdec.errors import SpecdecError, require
from specdec.storage.files import NO_ROOM, write_failure, writing

LOCK_FILE = ".specdec.lock"


@contextmanager
def claimed(out: str | Path, *outputs: str) -> Iterator[None]:
    """Holds `out` against other commands. `outputs` are what will be written in it; a folder's name ends in a slash.

    The lock is the operating system's, so it ends with the process. That its file stays means nothing.
    """
    out = Path(out)
    with ExitStack() as on_exit:
        with writing(out):
            require(out.is_dir() or not out.exists(), f"{out} is a file, where a folder belongs: choose another out=.")
            new_folders = [folder for folder in (out, *out.parents) if not folder.exists()]
            out.mkdir(parents=True, exist_ok=True)
            try_writing(out)
            try:
                on_exit.enter_context(FileLock(out / LOCK_FILE, timeout=0))
            except Timeout:
                raise SpecdecError(
                    f"{out} is in use by another specdec command: wait until that ends, or choose another out=."
                ) from None
        if new_folders:
            on_exit.callback(remove_unused, new_folders)
        for name in outputs:
            check_output(out / name, is_folder=name.endswith("/"))
        try:
            yield
        except OSError as error:  # from a library that keeps files of its own, such as a compiler's cache
            if error.errno not in NO_ROOM:
                raise
            raise write_failure(error.filename or f"a temporary file for {out}", error) from error


def remove_unused(folders: list[Path]) -> None:
    """`folders` are a held `out` and its new parents. filelock never grants a lock on a file that has been unlinked."""
    with suppress(OSError):
        if [path.name for path in folders[0].iterdir()] == [LOCK_FILE]:
            (folders[0] / LOCK_FILE).unlink()
            for folder in folders:
                folder.rmdir()


def check_output(path: Path, is_folder: bool) -> None:
    with writing(path):
        if os.path.lexists(path):
            found, wanted = ("no folder", "a folder") if is_folder else ("a folder", "a file")
            require(path.is_dir() == is_folder, f"{path} is {found}, where {wanted} belongs: move it away.")
            if is_folder:
                try_writing(path)


def try_writing(folder: Path) -> None:
    with TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"\n")
