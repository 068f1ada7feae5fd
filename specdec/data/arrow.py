"""Rows of Parquet files and of the `datasets` library, as JSON would give them."""

import json
import math
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from specdec.data.rows import reject_repeated_fields
from specdec.errors import SpecdecError, first_line, require


def parquet_rows(path: Path) -> Iterator[tuple[str, object]]:
    arrow, parquet = _import("pyarrow", "Parquet"), _import("pyarrow.parquet", "Parquet")
    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file)
            reject_repeated_fields(table.schema_arrow.names)
            batches = (batch.to_pylist(maps_as_pydicts="strict") for batch in table.iter_batches(1024))
            row_type = arrow.struct(table.schema_arrow)
            yield from _numbered(_with_json_parsed(row, row_type) for batch in batches for row in batch)
    except SpecdecError as error:
        raise SpecdecError(f"{path}: {error}") from None
    except (OSError, KeyError, ValueError, arrow.ArrowException) as error:
        raise SpecdecError(f"{path} cannot be read as Parquet ({first_line(error)}); save it again") from None


def decompress_zstd(raw: bytes) -> bytes:
    """Python has no module of its own for this before 3.14."""
    arrow = _import("pyarrow", "Zstandard")
    return arrow.CompressedInputStream(arrow.BufferReader(raw), "zstd").read()


def is_dataset(path: Path, subset: str | None, split: str | None) -> bool:
    """A hub id, a folder that `save_to_disk` wrote, or a folder of which a part is asked for."""
    try:
        if path.exists():
            return path.is_dir() and (_was_saved(path) or bool(subset or split))
        return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path.as_posix())) and not path.parent.exists()
    except OSError:  # reported when it is read as files
        return False


def dataset_rows(path: Path, subset: str | None, split: str | None) -> Iterator[tuple[str, object]]:
    datasets = _import("datasets", str(path) if path.exists() else f"{path} does not exist, and a data set on the hub")
    require(int(datasets.__version__.split(".")[0]) >= 4, "datasets before 4.0 can run remote code: upgrade it.")
    try:
        if _was_saved(path):
            data = datasets.load_from_disk(str(path))
        else:  # a bare folder name, such as json, would be taken for a file format
            data = datasets.load_dataset(
                str(path.absolute()) if path.exists() else path.as_posix(), subset, split=split
            )
    except Exception as error:  # the library's errors share no base class
        what = "cannot be read as a data set" if path.exists() else "is no file or folder, and the hub did not give it"
        raise SpecdecError(
            f"{path} {what} ({first_line(error)}); check data.path=, data.subset= and data.split="
        ) from error
    if isinstance(data, dict):
        split = split or (next(iter(data)) if len(data) == 1 else None)
        require(split in data, f"{path} has the splits {', '.join(data)}; choose one with data.split=")
        data = data[split]
    return _numbered(iter(data.to_list()))  # unlike iteration, this decodes no image or sound


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores messages that differ in their keys as Arrow's JSON type, which is read as strings."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in kind.fields}
    return value


def _was_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or all(
        (folder / name).exists() for name in ("state.json", "dataset_info.json")
    )


def _numbered(rows: Iterator[dict[str, Any]]) -> Iterator[tuple[str, object]]:
    for number, row in enumerate(rows, 1):
        plain = {name: _plain(value) for name, value in row.items()}
        if any(value is not None and str(value).strip() for value in plain.values()):
            yield f"row {number}", plain


def _plain(value: object) -> object:
    if isinstance(value, dict):  # Arrow gives each struct of a column the fields of all the others, as nulls
        return {str(name): _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):  # some writers store text so; what is no text is refused if it is the prompt
        return value.decode(errors="surrogateescape")
    if isinstance(value, float) and math.isnan(value):  # a data frame's empty cell
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _import(module: str, what: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise SpecdecError(f"{what} needs {package}; pip install {package}") from None
