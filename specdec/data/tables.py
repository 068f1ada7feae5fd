"""Reads the rows of a CSV or TSV file as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from specdec.data.rows import reject_repeated_fields
from specdec.data.values import field_name
from specdec.errors import SpecdecError

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
BLANK = f'{DELIMITERS}" \n'  # all that an empty row holds
MAX_TITLE_LINES = 10
LINES_LOOKED_AT = 20  # under a line that may be the header
COMMON_LABELS = ("text", "question", "instruction")  # names of prompt columns that are often a cell's value too
LABEL = re.compile(r"[A-Za-z_/-]+( [A-Za-z_/-]+)?")  # a word or two, such as `code`
COLUMN_NAME = re.compile(r"(?!\d+$)\S*( \S+)?")
ESCAPED_QUOTE = re.compile(r'''(?m)(^|\t)"[^"]*""''')


def table_rows(path: Path, text: str, prompt_names: tuple[str, ...], is_csv: bool) -> Iterator[tuple[str, object]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # the default would refuse a long prompt
    lines = io.StringIO(text).readlines()
    start, delimiter = _find_header(path, lines, prompt_names)
    by_tabs = delimiter == "\t" or (delimiter == NO_DELIMITER and not is_csv)
    # Many programs write TSV without quoting. One that quotes shows it in the header, or by doubling a quote.
    may_be_unquoted = by_tabs and '"' not in lines[start] and not ESCAPED_QUOTE.search(text)
    records = _records(path, lines, start, delimiter, may_be_unquoted)
    names = [field_name(cell) for cell in next(records)[1]]
    try:
        reject_repeated_fields(names, prompt_names)
    except SpecdecError as error:
        raise SpecdecError(f"{path}:{start + 1}: {error}") from None

    for line, cells in records:
        if len(cells) > len(names):
            fix = f"name every column, and put text that holds {delimiter!r} in double quotes"
            yield str(line), SpecdecError(f"{len(cells)} cells under {len(names)} column names; {fix}")
        elif sorted(as_names := [field_name(cell) for cell in cells]) != sorted(names):
            yield str(line), dict(zip_longest(names, cells, fillvalue=""))
        elif as_names != names:  # concatenated files repeat the header
            raise SpecdecError(f"{path}:{line}: a second header has the columns in another order; use one order")


def _find_header(path: Path, lines: list[str], prompt_names: tuple[str, ...]) -> tuple[int, str]:
    """The index of the first line that names a prompt column, and the delimiter that it uses."""
    filled = [index for index, line in enumerate(lines) if line.strip(BLANK)]
    fix = f"use one of {', '.join(prompt_names)}, or set data.prompt_column="
    for count, index in enumerate(filled[: MAX_TITLE_LINES + 1]):
        # A lone column comes first: with no delimiter in the header, commas in the rows are punctuation.
        # But a tab is never white space, since a data frame's index has an empty name.
        for delimiter in ("\t" if "\t" in lines[index] else NO_DELIMITER) + DELIMITERS:
            cells = _cells(lines[index], delimiter)
            column = next((at for at, cell in enumerate(cells) if field_name(cell) in prompt_names), None)
            if column is None:
                continue
            set_off = index - 1 not in filled[:count] or (count == 1 and len(cells) == 1)
            under_titles = all(_is_title(lines[at], lines[index], set_off) for at in filled[:count])
            rows = csv.reader(lines[index + 1 : index + 1 + LINES_LOOKED_AT], delimiter=delimiter)
            below = [row[column].strip() for row in rows if len(row) > column and row[column].strip()]
            if _is_header(cells, column, below, under_titles):
                return index, delimiter
            fix += f" (if line {index + 1} is the header, make it the first and name each column in one word)"
            raise SpecdecError(f"{path}:{filled[0] + 1}: no header names a prompt column; {fix}")
    raise SpecdecError(f"{path}:{filled[0] + 1 if filled else 1}: no header names a prompt column; {fix}")


def _is_header(cells: list[str], column: int, below: list[str], under_titles: bool) -> bool:
    """A row of data may name a prompt column by chance, as `2,Summarise this memo,text` does.

    So a header shows two of three signs: only titles above it, names in its cells, and more than labels in the column.
    """
    is_common_label = field_name(cells[column]) in COMMON_LABELS
    if under_titles and not is_common_label and not cells[0].isdecimal():
        return True
    if len(cells) == 1 and is_common_label:  # among lone prompts, the other two signs say nothing
        return under_titles
    has_names = all(COLUMN_NAME.fullmatch(cell) for cell in cells)
    has_prompts = sum(not LABEL.fullmatch(cell) for cell in below) > len(below) / 2
    return under_titles + has_names + has_prompts >= 2


def _is_title(line: str, header: str, set_off: bool) -> bool:
    """Narrower than the header, or a phrase that is a comment or stands apart. Any other may be the true header."""
    delimiters = set(header) & set(DELIMITERS)
    if delimiters and all(len(_cells(line, each)) < len(_cells(header, each)) for each in delimiters):
        return True
    is_phrase = not re.search(r"\t|[,;|]\S", line.rstrip(BLANK))
    return is_phrase and (set_off or line.startswith(("#", "sep=")))


def _cells(line: str, delimiter: str) -> list[str]:
    return _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))


def _trimmed(record: list[str]) -> list[str]:
    cells = [cell.strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _records(
    path: Path, lines: list[str], start: int, delimiter: str, may_be_unquoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, without its trailing empty cells, and the line on which it begins."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line, width = start + 1, lines[start].count(delimiter) + 1
    try:
        for record in reader:
            if may_be_unquoted and _may_be_rows(record, width):
                raise SpecdecError(
                    f"{path}:{line}: the quotes from here to line {start + reader.line_num} may hold one cell, or be "
                    "part of the text of several rows; save the file as CSV or JSON Lines"
                )
            if cells := _trimmed(record):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error:
        raise SpecdecError(
            f'{path}:{line}: a quoted cell does not end at its closing quote; quote the whole cell and write " as ""'
        ) from None


def _may_be_rows(record: list[str], width: int) -> bool:
    """Whether a cell's opening quote may be mere text, which a later row happens to close.

    The cell would then hold the tabs of those rows. Tabs that indent a line are no sign of that.
    """
    has_tabs = any("\n" in cell and (len(record) == 1 or re.search(r"[^\n\t]\t", cell)) for cell in record)
    return has_tabs and all(line.rstrip().count("\t") < width for line in "\t".join(record).split("\n"))
