"""A user's class or function, named as file.py:name or package.module:name."""

import inspect
import sys
import sysconfig
from contextvars import ContextVar, copy_context
from functools import cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from specdec.drafters.imports import imported_files, imports_of, module_files
from specdec.errors import SpecdecError, require

LIBRARIES = [Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]
GIVEN = "__given__"  # the module of what was given as an object

FIRST_READ: WeakKeyDictionary[ModuleType, bytes] = WeakKeyDictionary()
BEING_READ: ContextVar[Path | None] = ContextVar("being_read", default=None)  # the file whose top level is running


def find_code(code: str | None, key: str = "drafter.code") -> Any:
    """None if the module has no such name. An error inside the user's code keeps its traceback."""
    return getattr(module_of(code, key), (code or "").rpartition(":")[2], None)


def module_of(code: str | None, key: str) -> ModuleType:
    home, _, name = (code or "").rpartition(":")
    require(home and name, f"{key} is {code!r}: write file.py:Class or package.module:Class.")
    if home.endswith(".py"):
        require((path := Path(home).expanduser()).is_file(), f"There is no file {home}: check {key}.")
        return run_file(path.resolve())
    require(all(part.isidentifier() for part in home.split(".")), f"{home} is no module or .py file: name one.")
    try:
        return import_module(home)
    except ModuleNotFoundError as error:
        if not f"{home}.".startswith(f"{error.name}."):
            raise
        raise SpecdecError(f"There is no module {home}: install it, or give its file as file.py:Class.") from None


@cache
def run_file(path: Path) -> ModuleType:
    """Once for each command, so that an edit never reaches one that is running."""
    source = path.read_bytes()
    module = ModuleType(f"user_code_{sha256(bytes(path) + source).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses and torch.compile look for it
    FIRST_READ[module] = source
    if str(path.parent) not in sys.path:  # as for a script, but last, so that nothing beside it hides a library
        sys.path.append(str(path.parent))
    context = copy_context()
    context.run(BEING_READ.set, path)
    context.run(exec, compile(source, path, "exec", dont_inherit=True), vars(module))
    # Python keeps one module of a name, so in a sweep over copies of a folder all would get the first one's.
    for _, (name, *_) in imports_of(source):
        other, beside = file_of(sys.modules.get(name)), next(module_files(path.parent, [name]), None)
        require(
            not (other and beside) or is_installed(other) or other.resolve() == beside.resolve(),
            f"{path.name} imports {name}, which Python has from {other} and not from {beside}: rename one.",
        )
    return module


def code_fingerprint(code: str, key: str) -> str:
    """Of its file, and of those that it imports, as far as they are no installed library."""
    if not hasattr(module := module_of(code, key), "__file__"):  # it was given as an object, or is a notebook's
        from specdec.drafters.live_code import live_fingerprint  # not at the top, since --help imports this file

        found = find_code(code, key)
        own = found.__module__ if inspect.isclass(found) or inspect.isfunction(found) else None  # even if installed
        return live_fingerprint(found, lambda name: name == own or not is_library(name))
    return sha256(b"".join(sorted(sources_of(module)))).hexdigest()[:16]


def sources_of(first: ModuleType) -> list[bytes]:
    loaded = {file_of(module): module for module in (*sys.modules.values(), first)}
    sources: dict[Path, bytes] = {}
    waiting = [file_of(first)]
    while waiting:
        if (file := waiting.pop()) is None or file in sources or not file.is_file() or (sources and is_installed(file)):
            continue
        source = sources[file] = file.read_bytes()
        waiting += imported_files(file, source)
        if module := loaded.get(file):
            is_current = FIRST_READ.setdefault(module, source) == source
            require(is_current, f"{file} has changed since Python imported it: start Python again.")
            waiting += map(file_of, map(inspect.getmodule, vars(module).values()))  # as by import_module
    return list(sources.values())


def file_of(module: object) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would load itself for getattr
    return Path(file) if isinstance(file, str) else None


def is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & {*file.parts}) or any(map(file.is_relative_to, LIBRARIES))


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    file = file_of(sys.modules.get(package))
    return (file is not None and is_installed(file)) or package in sys.stdlib_module_names


def name_given(code: object) -> str:
    """Makes a class or a function the one that `find_code` finds under the name that this returns."""
    name = getattr(code, "__name__", type(code).__name__)
    setattr(sys.modules.setdefault(GIVEN, ModuleType(GIVEN)), name, code)
    return f"{GIVEN}:{name}"
