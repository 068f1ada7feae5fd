"""The files that a user's source imports, found without running it."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path


def imported_files(file: Path, source: bytes) -> Iterator[Path]:
    """By its text, since neither a constant nor an import inside a function leaves a trace in the module."""
    for dots, parts in imports_of(source):
        for folder in file.parents[dots - 1 : dots] if dots else folders_with(parts[0]):
            yield from module_files(folder, parts)


def imports_of(source: bytes) -> Iterator[tuple[int, list[str]]]:
    """Each one's leading dots and the parts of its name: `from .a.b import c` gives 1 and [a, b, c]."""
    with suppress(SyntaxError, ValueError):  # a compiled module, or one that is never run
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import(names):
                    yield from ((0, alias.name.split(".")) for alias in names)
                case ast.ImportFrom(home, names, dots):
                    yield from ((dots, [*(home.split(".") if home else ()), alias.name]) for alias in names)


def folders_with(package: str) -> list[Path]:
    """Where Python would import it from. Nothing is imported."""
    try:
        spec = find_spec(package)
    except ValueError:  # such as __main__
        return []
    if spec is not None and spec.submodule_search_locations:
        return [Path(folder).parent for folder in spec.submodule_search_locations]
    return [Path(str(spec.origin)).parent] if spec is not None and spec.has_location else []


def module_files(folder: Path, parts: list[str]) -> Iterator[Path]:
    """Of a module and the packages around it."""
    for part in parts:
        folder /= part
        yield from filter(Path.is_file, (folder.with_suffix(".py"), folder / "__init__.py"))
