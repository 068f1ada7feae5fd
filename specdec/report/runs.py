"""Finds run folders and reads them. A file may be absent, but not damaged."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from specdec.errors import SpecdecError, require
from specdec.report.formats import Bench, Evaluation, Metrics, Quantization, Record, Training
from specdec.storage.files import check_version, read_json

RUN_FILES = ("eval.json", "metrics.jsonl", "drafter/config.json", "bench.json", "quantization.json", "responses.jsonl")
DEPTH = 2  # a folder of sweeps of runs

R = TypeVar("R", bound=Record)


@dataclass
class Run:
    name: str
    folder: Path
    evaluation: Evaluation | None
    training: Training | None
    metrics: list[Metrics]
    bench: Bench | None
    quantization: Quantization | None
    family: str | None = None  # in a comparison, its drafter


def find_runs(given: Sequence[str]) -> list[Path]:
    """Each folder that is a run or a comparison, and the runs inside it."""
    found: list[Path] = []
    for name in given:
        folder = Path(name).expanduser()
        try:
            require(not folder.is_file(), f"{folder} is a file: give the folder of a run or of a sweep.")
            require(folder.is_dir(), f"There is no folder {folder}: give the folder of a run or of a sweep.")
            inside = list(runs_under(folder, DEPTH))
        except OSError as error:
            raise SpecdecError(f"{error.filename} cannot be read ({error.strerror}): check the folder.") from None
        require(inside, f"{folder} holds no run: give a folder that a command wrote as its out=.")
        found += inside
    return list({folder.resolve(): folder for folder in found}.values())


def runs_under(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / "compare.json").exists():  # which names its runs; the folder may hold others that were dropped
        yield folder
        return
    if any((folder / name).exists() for name in RUN_FILES):
        yield folder
    for child in sorted(folder.iterdir()) if depth else ():
        if child.is_dir() and not child.name.startswith("."):
            yield from runs_under(child, depth - 1)


def read_run(name: str, folder: Path, family: str | None = None) -> Run:
    return Run(
        name,
        folder,
        read_file(folder / "eval.json", Evaluation),
        read_file(folder / "drafter" / "training.json", Training),
        read_metrics(folder / "metrics.jsonl"),
        read_file(folder / "bench.json", Bench),
        read_file(folder / "quantization.json", Quantization),
        family,
    )


def read_file(path: Path, kind: type[R]) -> R | None:
    if not path.exists():
        return None
    content = read_json(path)
    check_version(content, kind.newest_version, path)
    return validated(content, kind, str(path))


def read_metrics(path: Path) -> list[Metrics]:
    if not path.exists():
        return []
    try:
        *lines, _ = path.read_bytes().split(b"\n")  # a line without its end is still being written
    except OSError as error:
        raise SpecdecError(f"{path} cannot be read ({error.strerror}): repair it or move it away.") from None
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except ValueError:
            raise SpecdecError(f"{path}:{number} is damaged (not JSON): repair it or move it away.") from None
        if number == 1:
            check_version(row if isinstance(row, dict) else {}, Metrics.newest_version, path)
        else:
            rows.append(validated(row, Metrics, f"{path}:{number}"))
    return rows


def validated(content: Any, kind: type[R], place: str) -> R:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ')}".removeprefix(": ")
        raise SpecdecError(f"{place} is damaged ({fault}): repair it or move it away.") from None
