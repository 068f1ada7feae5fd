"""The fingerprint of a class or function as it is in memory. A notebook's has no file, and a file may have changed."""

import dis
import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from hashlib import sha256
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import uuid4

import torch

log = logging.getLogger(__name__)


def live_fingerprint(root: object, is_users: Callable[[str], bool]) -> str:
    """Of all that it refers to: code, base classes, globals and closures.

    `is_users` takes a module's name. What the others define counts by its name alone.
    """
    digest, waiting = sha256(), [root]
    seen: dict[int, tuple[int, object]] = {}  # each is kept, so that no other takes its id
    while waiting:
        value = waiting.pop()
        if value is None or value is ... or isinstance(value, str | bytes | int | float | complex):
            digest.update(f"{value!r},".encode())
        elif id(value) in seen:
            digest.update(f"as {seen[id(value)][0]},".encode())
        else:
            if not isinstance(value, tuple | frozenset):  # Python shares equal ones as it likes
                seen[id(value)] = len(seen), value
            try:
                parts = parts_of(value, is_users)
            except Exception as error:  # a lock, a file, or whatever else cannot be pickled
                log.warning("Your code uses what cannot be compared (%s), so it counts as edited at every call.", error)
                return uuid4().hex[:16]
            digest.update(f"{type(value).__name__} of {len(parts)},".encode())
            waiting += parts
    return digest.hexdigest()[:16]


def parts_of(value: Any, is_users: Callable[[str], bool]) -> list[Any]:
    match value:
        case ModuleType():
            return members(value) if is_users(value.__name__) else [value.__name__]
        case type() if is_users(value.__module__):
            return [*value.__bases__, *members(value)]
        case type():
            return [value.__qualname__]
        case FunctionType():
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            if not is_users(value.__globals__.get("__name__", "")):
                return [value.__code__.co_qualname, getattr(value, "__wrapped__", closure)]
            used = [value.__globals__.get(name) for name in globals_read(value.__code__)]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *closure, *used]
        case CodeType():  # without its file and lines, which change whenever a cell is run
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
        case property():
            return [value.fget, value.fset]
        case cached_property():
            return [value.func]
        case torch.Tensor():
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return [str(value.dtype), *value.shape, sha256(content.data).digest()]
        case set() | frozenset():
            return sorted(value, key=repr)
        case list() | tuple():
            return list(value)
        case _ if type(value) is dict:
            return list(value.items())
        case _ if hasattr(value, "__wrapped__"):  # such as a staticmethod, or a function with a cache
            return [value.__wrapped__]
    return [value.__reduce_ex__(4)]  # what pickle would store of it


def members(owner: type | ModuleType) -> list[tuple[str, Any]]:
    """Without Python's own records, such as __dict__ and _abc_impl."""
    return [item for item in vars(owner).items() if not item[0].startswith(("__", "_abc_")) or callable(item[1])]


def globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from globals_read(constant)
