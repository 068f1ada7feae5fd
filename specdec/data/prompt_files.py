"""Splits a prompt file into rows, by the format that its suffix names and however an editor encoded it."""

import bz2
import codecs
import gzip
import json
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec.data.arrow import decompress_zstd, parquet_rows
from specdec.data.rows import PROMPT_FIELDS, RECORD_START, reject_repeated_fields
from specdec.data.tables import table_rows
from specdec.data.values import field_name
from specdec.errors import SpecdecError, first_line

# Each row's place in the file, such as its line number, and the row or else the SpecdecError that says why it is none.
Rows = Iterator[tuple[str, object]]

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TEXT_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json", ".csv", ".tsv", ".txt")
PROMPT_SUFFIXES = (*TEXT_SUFFIXES, ".parquet")
DECOMPRESS = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress, ".zst": decompress_zstd}
LIST_PUNCTUATION = re.compile(r"[\s,]*")

log = logging.getLogger(__name__)


def format_of(path: Path) -> str:
    """The suffix, which for compressed text is the one before the last."""
    suffix, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    return inner if suffix in DECOMPRESS and inner in TEXT_SUFFIXES else suffix


def read_rows(path: Path, prompt_names: tuple[str, ...], skip_bad_rows: bool) -> Rows:
    """A table's header is the line that has one of `prompt_names`."""
    if (suffix := format_of(path)) == ".parquet":
        return parquet_rows(path)
    if not (text := _read_text(path, keep_bad_bytes=skip_bad_rows and suffix in JSON_LINES_SUFFIXES)).strip():
        return iter(())
    if suffix in (".csv", ".tsv"):
        return table_rows(path, text, prompt_names, is_csv=suffix == ".csv")
    if suffix == ".txt":
        return _plain_rows(path, text, prompt_names)
    return _json_rows(path, text) if suffix == ".json" else _json_lines_rows(path, text)


def _json_lines_rows(path: Path, text: str) -> Rows:
    lines = _filled_lines(text)
    if len(lines) > 1 and lines[0][1].startswith("[") and _is_json(text):  # a JSON list saved as .jsonl
        return _json_rows(path, text)
    if text.startswith(RECORD_START):
        return _record_rows(path, lines)
    return ((str(number), _json_line(line)) for number, line in lines)


def _record_rows(path: Path, lines: list[tuple[int, str]]) -> Rows:
    """A server that is still writing, or was killed, leaves half a row. After a restart, whole ones follow it."""
    for number, line in lines:
        row = _json_line(line)
        if isinstance(row, SpecdecError) and RECORD_START.startswith(line[: len(RECORD_START)]) and not _is_json(line):
            log.warning("Skipped %s:%d: the recorded request is cut off.", path, number)
        else:
            yield str(number), row


def _json_rows(path: Path, text: str) -> Rows:
    lines = _filled_lines(text)
    if len(lines) > 1 and _is_json(lines[0][1]):  # JSON Lines is often saved as .json
        yield from _json_lines_rows(path, text)
    elif isinstance(document := _json_document(path, text), list):
        for index, (line, row) in enumerate(zip(_item_lines(text), document), 1):
            yield f"{line} (item {index})", row
    else:
        yield str(lines[0][0]), document


def _plain_rows(path: Path, text: str, prompt_names: tuple[str, ...]) -> Rows:
    lines = _filled_lines(text)
    number, first = lines[0]
    if first == "[" or (first.startswith(("{", "[")) and _is_json(first)):
        raise SpecdecError(f"{path}:{number}: this is JSON, not a plain prompt; rename the file to .json or .jsonl")
    cells = text.split("\n", number)[number - 1].rstrip().split("\t")  # the first is empty over a data frame's index
    if len(cells) > 1 and any(field_name(cell) in prompt_names for cell in cells):
        return table_rows(path, text, prompt_names, is_csv=False)  # spreadsheets save tab-separated tables as .txt
    if field_name(first) in prompt_names:
        column = "prompt" if prompt_names == PROMPT_FIELDS else first
        return ((str(number), {column: line}) for number, line in lines[1:])
    return ((str(number), line) for number, line in lines)


def _filled_lines(text: str) -> list[tuple[int, str]]:
    # Not splitlines(), which also breaks at U+2028 and other characters that a prompt may hold.
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _item_lines(text: str) -> Iterator[int]:
    """The line on which each item of a valid JSON list begins."""
    decoder = json.JSONDecoder()
    line, counted, end = 1, 0, text.index("[") + 1
    while (gap := LIST_PUNCTUATION.match(text, end)) and text[start := gap.end()] != "]":
        line += text.count("\n", counted, start)
        counted, end = start, decoder.raw_decode(text, start)[1]
        yield line


def _json_line(line: str) -> object:
    try:
        return DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return SpecdecError(_complaint(error, "write one whole JSON value on each line"))


def _json_document(path: Path, text: str) -> object:
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        where = f"{path}:{error.lineno}" if isinstance(error, json.JSONDecodeError) else path
        raise SpecdecError(f"{where}: {_complaint(error, 'fix it there')}") from None


def _complaint(error: Exception, fix: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}); {fix}"
    return str(error) if isinstance(error, SpecdecError) else f"JSON that is too deep, or a number too long; {fix}"


def _unambiguous_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):  # json would keep the last one and say nothing
        reject_repeated_fields((key for key, _ in pairs), ("role", "content", "from", "value"))
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_unambiguous_object)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _read_text(path: Path, keep_bad_bytes: bool) -> str:
    """The file's text, with \\n line ends and without byte order marks. Kept bad bytes spoil only their row."""
    raw = _read_bytes(path)
    encoding = _encoding(raw)
    try:
        text = _unify_lines(raw.decode(encoding, "surrogateescape" if keep_bad_bytes else "strict"))
    except UnicodeDecodeError as error:
        # Legacy code pages cannot be told apart, and a wrong guess would garble prompts unnoticed.
        line = _unify_lines(raw[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise SpecdecError(f"{path}:{line}: not {encoding.upper()} text; save the file as UTF-8") from None
    if "\0" in text and not keep_bad_bytes:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SpecdecError(f"{path}:{line}: binary data where text should be; save the file as UTF-8")
    return _without_fence(text)


def _read_bytes(path: Path) -> bytes:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SpecdecError(f"cannot read {path}: {error.strerror}; check data.path=") from None
    if (suffix := path.suffix.lower()) not in DECOMPRESS:
        return raw
    try:
        return DECOMPRESS[suffix](raw)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        fix = f"fetch it again or, if it is plain text, take {suffix} off its name"
        raise SpecdecError(f"{path} cannot be decompressed ({first_line(error)}); {fix}") from None


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows in the zero byte of each ASCII character.
    if re.match(rb"([^\0]\0){2}", raw):
        return "utf-16-le"
    if re.match(rb"(\0[^\0]){2}", raw):
        return "utf-16-be"
    return "utf-8"


def _unify_lines(text: str) -> str:
    # Concatenated files have a byte order mark at the start of each part.
    return re.sub("(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text))


def _without_fence(text: str) -> str:
    """Blanks the Markdown fence around a file that was pasted from a chat, keeping the line numbers."""
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text
