"""Reads a text file however an editor or a spreadsheet encoded it."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from pathlib import Path

from specdec.data.arrow import decompress_zstd
from specdec.errors import SpecdecError, first_line

DECOMPRESS = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress, ".zst": decompress_zstd}


def read_text(path: Path, keep_bad_bytes: bool = False) -> str:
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
