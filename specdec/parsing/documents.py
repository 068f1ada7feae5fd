"""From the paths and page ranges that a user gives to documents, each with the file that it is to become."""

import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from specdec.data.documents import DOCUMENT_SUFFIXES, PageSample
from specdec.data.pdfs import page_lines, page_size
from specdec.data.reading import files_at
from specdec.data.samples import Sample
from specdec.errors import SpecdecError, require
from specdec.storage.images import open_image

log = logging.getLogger(__name__)


@dataclass
class Document:
    file: str  # to write, relative to `out`
    pages: list[PageSample]


def page_ranges(pages: str | None) -> list[range]:
    """Of page numbers, from such a text as 1-3,7,10-."""
    ranges = []
    for typed in ("1-" if pages is None else pages).strip("[] ").split(","):
        fault = f"pages is {pages!r}: give numbers from 1 and rising ranges, as in pages=1-3,7,10-"
        if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:([-\u2013])\s*(\d{1,9})?\s*)?", typed)):
            raise SpecdecError(fault)
        first, dash, last = match.groups()
        ranges.append(range(int(first), int(last or (sys.maxsize - 1 if dash else first)) + 1))
        require(ranges[-1] and ranges[-1].start >= 1, fault)
    return ranges


def find_files(paths: Sequence[str]) -> dict[str, Path]:
    """By name, which for a file in a folder is its path from there."""
    files: dict[str, Path] = {}
    for path in map(Path, paths):
        require(os.path.lexists(path), f"{path} does not exist: give a PDF, an image or a folder of them.")
        found = files_at(path)
        documents = {name: file for name, file in found.items() if file.suffix.lower() in DOCUMENT_SUFFIXES}
        if others := [name for name in found if name not in documents]:
            log.warning("Reading only PDFs and images; other files: %d, such as %s", len(others), others[0])
        for name, file in documents.items():
            is_same = os.path.realpath(files.setdefault(name, file)) == os.path.realpath(file)
            require(is_same, f"{files[name]} and {file} would be written to one file: give a folder that holds both.")
    require(files, f"There is no PDF or image in {', '.join(paths)}: give files in {', '.join(DOCUMENT_SUFFIXES)}.")
    return files


def read_each(
    files: dict[str, Path], read: Callable[[dict[str, Path]], list[Sample]], ranges: Sequence[range], suffix: str
) -> tuple[list[Document], list[str]]:
    """The documents that have some of the pages, a copy too, and why each file that cannot be read is none."""
    stems = Counter(stem_of(name).casefold() for name in files)  # some file systems do not tell letter cases apart
    documents, faults, too_short = [], [], []
    for name, path in files.items():
        try:
            every = [page for page in read({name: path}) if isinstance(page, PageSample)]
        except SpecdecError as error:
            faults.append(str(error))
            continue
        if pages := [page for page in every if any(page.page in numbers for numbers in ranges)]:
            is_alone = stems[stem_of(name).casefold()] == 1
            documents.append(Document((stem_of(name) if is_alone else name) + suffix, pages))
        else:
            too_short.append(f"{path} has none of the pages asked for: its last is page {len(every)}.")
    if len(files) == 1 and not documents:
        raise SpecdecError((faults + too_short)[0])
    for reason in faults + too_short:
        log.warning("Skipped: %s", reason)
    require(documents, f"None of the {len(files)} documents can be parsed: see the lines above.")
    file, count = Counter(document.file for document in documents).most_common(1)[0]
    require(count == 1, f"Two documents would be written to {file}: rename one.")
    return documents, faults


def stem_of(name: str) -> str:
    """With its folders."""
    return str(PurePosixPath(name).with_suffix(""))


def text_layer_of(page: PageSample) -> str:
    try:
        return page_lines(page.path, page.index) if page.path.suffix.lower() == ".pdf" else ""
    except SpecdecError as error:
        log.warning("%s has no text layer that can be read: %s", page.name, error)
        return ""


def size_of(page: PageSample) -> tuple[float, float]:
    """The width and height, in a PDF's points or an image's pixels."""
    if page.path.suffix.lower() == ".pdf":
        return page_size(page.path, page.index)
    return open_image(page.path, page.index).size
