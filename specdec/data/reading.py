"""From the path that a user gives to the samples in it."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from specdec.data.arrow import dataset_rows, is_dataset
from specdec.data.bad_rows import BadRows
from specdec.data.chats import in_parts
from specdec.data.columns import Columns
from specdec.data.documents import DOCUMENT_SUFFIXES, read_documents
from specdec.data.prompt_files import DECOMPRESS, PROMPT_SUFFIXES, Rows, format_of, read_rows
from specdec.data.rows import RECORD_FIELD, reject_newer_record
from specdec.data.samples import Sample, TextSample, extras_of, file_digest, group_of
from specdec.data.unused_fields import UnusedFields
from specdec.errors import SpecdecError, require
from specdec.storage.images import locate_image

DEFAULT_PROMPTS = Path(__file__).with_name("default_prompts.jsonl")
DEFAULT_INSTRUCTION = "Convert this page to docling."

log = logging.getLogger(__name__)


def read_samples(
    path: str | Path,
    instruction: str = DEFAULT_INSTRUCTION,
    columns: Columns | None = None,
    subset: str | None = None,
    split: str | None = None,
    bad_rows: BadRows | None = None,
    page_edge: int | None = None,
) -> list[Sample]:
    """Every sample in a prompt file, a PDF, an image, a folder or a data set, in order.

    Each page is given with `instruction`, at `page_edge` pixels. `subset` and `split` choose a part of a data set.
    """
    require(str(path).strip(), "data.path is empty; point it at a prompt file, a PDF, an image or a folder")
    path, columns, bad_rows = Path(path).expanduser(), columns or Columns(), bad_rows or BadRows()
    # Without a folder of that name, data/prompts.csv has the form of a hub id too.
    if format_of(path) not in (*PROMPT_SUFFIXES, *DOCUMENT_SUFFIXES) and is_dataset(path, subset, split):
        samples = _read_prompts([(path, path.name, dataset_rows(path, subset, split))], columns, bad_rows)
    else:
        samples = _read_files(path, instruction, columns, bad_rows, page_edge)
    if not samples and not bad_rows.count:
        raise SpecdecError(f"{path} holds no prompts; add some, or point data.path= at another file")
    return samples


def _read_files(path: Path, instruction: str, columns: Columns, bad_rows: BadRows, edge: int | None) -> list[Sample]:
    files = files_at(path)
    require(path.exists(), f"{path} does not exist; point data.path= at a prompt file, a PDF, an image or a folder")
    documents = {name: file for name, file in files.items() if file.suffix.lower() in DOCUMENT_SUFFIXES}
    # Beside documents, text files are notes and labels far more often than prompts.
    chosen = documents or {name: file for name, file in files.items() if format_of(file) in PROMPT_SUFFIXES}
    if not chosen:
        fault = "holds no file of a known type" if path.is_dir() else "is of an unknown type"
        suffixes = ", ".join([*PROMPT_SUFFIXES, *DOCUMENT_SUFFIXES])
        compressed = f"text may be compressed as {', '.join(DECOMPRESS)}"
        raise SpecdecError(f"{path} {fault}; give files that end in {suffixes} ({compressed})")
    if others := [name for name in files if name not in chosen]:
        kind = "PDFs and images" if documents else "prompt files"
        log.warning("Reading only the %s in %s; other files: %d, such as %s", kind, path, len(others), others[0])

    if documents:
        return read_documents(documents, instruction, extras_of([], columns.variables), edge)
    sources = ((file, name, read_rows(file, columns.header_names, bad_rows.skip)) for name, file in chosen.items())
    return _read_prompts(sources, columns, bad_rows)


def _read_prompts(sources: Iterable[tuple[Path, str, Rows]], columns: Columns, bad_rows: BadRows) -> list[Sample]:
    """Each source is a file or a data set, with its name and its rows."""
    rows: Iterable[tuple[Path, Path, str, str, object]] = (
        (path, folder, name, place, columns.request_in(row))
        for path, name, file_rows in sources
        for folder in [path if path.is_dir() else path.parent]
        for place, row in file_rows
    )
    if columns.parsed and columns.parsed.names:
        rows = list(rows)
        columns = columns.fitted([row for *_, row in rows])
    samples: list[Sample] = []
    unused = UnusedFields()
    for path, folder, name, place, row in rows:
        try:
            samples.append(_sample(row, f"{name}:{place}", f"{path}:{place}", folder, columns, unused))
        except SpecdecError as error:
            bad_rows.add(f"{path}:{place}: {error}")
        except RecursionError:
            bad_rows.add(f"{path}:{place}: the row is nested too deeply; flatten or remove it")
    unused.report()
    return samples


def _sample(row: object, name: str, where: str, folder: Path, columns: Columns, unused: UnusedFields) -> Sample:
    if isinstance(row, SpecdecError):
        raise row
    reject_newer_record(row)
    prompt = columns.prompt_of(row)
    turns, content = _anchor_images(prompt.turns, folder)
    bare = content if columns.template is None else _anchor_images(columns.bare.prompt_of(row).turns, folder)[1]
    turns, content = in_parts(turns, columns.takes_parts), in_parts(content, columns.takes_parts)
    unused.note(row, bare, prompt.used, where)
    try:
        response, fault = columns.response_of(row), None
    except SpecdecError as error:
        response, fault = None, f"{where}: {error}"
    identity, extras = columns.id_of(content, prompt), extras_of(prompt.tools, prompt.variables)
    served = json.dumps(row.get("response_ids") if isinstance(row, dict) and RECORD_FIELD in row else None)
    return TextSample(identity, name, group_of(bare), json.dumps(turns), json.dumps(response), fault, extras, served)


def files_at(path: Path) -> dict[str, Path]:
    """A file, or all those in a folder, by their names from there."""
    try:
        found = list(_files_under(path, set())) if path.is_dir() else [path]
    except OSError as error:
        raise SpecdecError(f"cannot read {error.filename}: {error.strerror}; check the path") from None
    return {_name(file, path if path.is_dir() else path.parent): file for file in found}


def _name(file: Path, folder: Path) -> str:
    """Escapes bytes that are not UTF-8, which no log or result file could hold."""
    return os.fsencode(file.relative_to(folder).as_posix()).decode(errors="backslashreplace")


def _files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Sorted, through links, and without what file managers hide."""
    visited.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "Thumbs.db", "desktop.ini"):
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in visited:
            yield from _files_under(entry, visited)


def _anchor_images(prompt: list[Any], folder: Path) -> tuple[list[Any], list[Any]]:
    """The prompt with absolute image paths, and with each file's hash for its path, which survives moving it."""
    if not _image_parts(prompt):
        return prompt, prompt
    anchored, content = deepcopy(prompt), deepcopy(prompt)
    for part, hashed in zip(_image_parts(anchored), _image_parts(content)):
        if isinstance(path := locate_image(part["image"], folder), Path):
            part["image"], hashed["image"] = str(path.absolute()), file_digest(path)
    return anchored, content


def _image_parts(prompt: list[Any]) -> list[dict[str, Any]]:
    contents = [turn["content"] for turn in prompt if isinstance(turn, dict) and isinstance(turn["content"], list)]
    return [part for content in contents for part in content if part["type"] == "image"]
