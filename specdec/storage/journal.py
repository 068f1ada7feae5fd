"""Work that survives a kill: a JSONL file with a header line, and then a line for each piece as it is finished."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from specdec.errors import SpecdecError, require
from specdec.storage.files import check_version, first_difference, writing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Identified(Protocol):
    id: str


Row = TypeVar("Row", bound=Identified)


class Journal(Mapping[str, Row]):
    """Rows by id, in the file's order. Each is read when it is wanted, so memory holds only where it is."""

    def __init__(self, path: Path, kind: type[Row], made_with: dict[str, Any], overwrite: bool = False) -> None:
        """Only reads. `made_with` is what the rows depend on: those that were made otherwise are never mixed in."""
        self.path, self.kind, self.made_with = path, kind, made_with
        self.offsets: dict[str, int] = {}
        self.size = 0  # in bytes, of the lines that are kept
        if path.exists():
            self.read(overwrite)

    def read(self, overwrite: bool) -> None:
        for number, line in enumerate(whole_lines(self.path), 1):
            try:
                if number == 1:
                    header = dict(json.loads(line))
                elif line.strip():
                    self.offsets[self.kind(**json.loads(line)).id] = self.size
            except (ValueError, TypeError):
                raise SpecdecError(f"{self.path}:{number} is damaged: delete that line, or the file.") from None
            if number == 1 and (difference := self.difference_from(header)):
                require(overwrite, f"{self.path} was made with {difference}: choose another out=, or overwrite=true.")
                return
            self.size += len(line)

    def difference_from(self, header: dict[str, Any]) -> str | None:
        check_version(header, FORMAT_VERSION, self.path)
        return first_difference(header["made_with"], self.made_with) if "made_with" in header else "unknown settings"

    def append(self, row: Row) -> None:
        header = {"format_version": FORMAT_VERSION, "made_with": self.made_with}
        start = b"" if self.size else f"{json.dumps(header)}\n".encode()
        line = f"{json.dumps(vars(row))}\n".encode()
        with writing(self.path):
            if start:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                if file.tell() != self.size:
                    file.truncate(self.size)
                file.write(start + line)
        self.offsets[row.id] = self.size + len(start)
        self.size += len(start) + len(line)

    def remove(self) -> None:
        with writing(self.path):
            self.path.unlink(missing_ok=True)

    def __getitem__(self, id: str) -> Row:
        offset = self.offsets[id]
        with self.path.open("rb") as file:
            file.seek(offset)
            return self.kind(**json.loads(file.readline()))

    def __contains__(self, id: object) -> bool:
        return id in self.offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets)


def whole_lines(path: Path) -> Iterator[bytes]:
    """A kill or a full disk can leave half a line, which is made again."""
    try:
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))
    except OSError as error:
        raise SpecdecError(f"{path} cannot be read ({error.strerror}): mend that, or choose another out=.") from None


@dataclass
class Stage:
    id: str
    result: Any


class Stages(Journal[Stage]):
    """The results of a command's finished stages, so that it need not repeat them after an interruption."""

    def __init__(self, path: Path, made_with: dict[str, Any], overwrite: bool = False, is_quiet: bool = False) -> None:
        super().__init__(path, Stage, made_with, overwrite)
        if self and not is_quiet:
            log.info("Going on from the finished work in %s. Delete that file to start anew.", path)

    def difference_from(self, header: dict[str, Any]) -> str | None:
        """A key that only one side has counts too, since settings such as drafter.options take any keys."""
        as_stored = json.loads(json.dumps(self.made_with))  # with only strings for keys, so that they sort
        is_same = json.dumps(header.get("made_with"), sort_keys=True) == json.dumps(as_stored, sort_keys=True)
        return super().difference_from(header) or (None if is_same else "other settings")

    def recall(self, name: str, compute: Callable[[], Any]) -> Any:
        """What `compute` gave or gives, always as it reads back from JSON."""
        if name not in self:
            self.append(Stage(name, compute()))
        return self[name].result


Recall = Callable[[str, Callable[[], Any]], Any]


def compute_anew(_name: str, compute: Callable[[], Any]) -> Any:
    """The `Recall` of a caller that keeps nothing."""
    return compute()
