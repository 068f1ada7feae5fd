"""A user's class or function, named as file.py:name or package.module:name."""

import inspect
import sys
import sysconfig
from functools import cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from specdec.errors import SpecdecError, require

LIBRARIES = [Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]

FIRST_READ: WeakKeyDictionary[ModuleType, bytes] = WeakKeyDictionary()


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
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def code_fingerprint(code: str, key: str) -> str:
    """Of its file, and of those that it imports from, as far as they are no installed library."""
    waiting = [module_of(code, key)]
    if not hasattr(waiting[0], "__file__"):  # it was given as an object, or is a notebook's
        from specdec.drafters.live_code import live_fingerprint  # not at the top, since --help imports this file

        found = find_code(code, key)
        own = found.__module__ if inspect.isclass(found) or inspect.isfunction(found) else None  # even if installed
        return live_fingerprint(found, lambda name: name == own or not is_library(name))
    sources: dict[str, bytes] = {}
    while waiting:
        module = waiting.pop()
        if module.__name__ in sources or not (file := getattr(module, "__file__", None)) or not Path(file).is_file():
            continue
        if sources and any(Path(file).is_relative_to(library) for library in LIBRARIES):
            continue
        source = sources[module.__name__] = Path(file).read_bytes()
        is_current = FIRST_READ.setdefault(module, source) == source
        require(is_current, f"{file} has changed since Python imported it: start Python again.")
        waiting += filter(None, map(inspect.getmodule, vars(module).values()))
    return sha256(b"".join(sorted(sources.values()))).hexdigest()[:16]


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    is_installed = "site-packages" in file.parts or any(map(file.is_relative_to, LIBRARIES))
    return is_installed or package in sys.stdlib_module_names


def name_given(code: object) -> str:
    """Makes a class or a function the one that `find_code` finds under the name that this returns."""
    name = getattr(code, "__name__", type(code).__name__)
    setattr(sys.modules.setdefault("__given__", ModuleType("__given__")), name, code)
    return f"__given__:{name}"


def check_options(cls: type, arguments: dict[str, Any]) -> None:
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        raise SpecdecError(f"drafter.options do not fit {cls.__name__} ({error}): change them.") from None
