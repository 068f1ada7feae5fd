"""From `drafter.options` to the arguments of a class."""

import inspect
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model

from specdec.errors import SpecdecError, require

NO_TEXT = {"bool": "true or false", "int": "an integer", "float": "a number"}
TYPING = ConfigDict(extra="forbid", arbitrary_types_allowed=True)


def check_options(cls: type, arguments: dict[str, Any], ours: tuple[str, ...] = ()) -> None:
    """`ours` are parameters that are no options."""
    signature = inspect.signature(cls)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        fix = "it takes " + (", ".join(name for name in signature.parameters if name not in ours) or "none")
        if any(hasattr(cls, name) for name in arguments.keys() - signature.parameters.keys()):
            fix += ", since a field needs a type, and its class @dataclass"
        raise SpecdecError(f"drafter.options do not fit {cls.__name__} ({error}): {fix}.") from None
    for name, parameter in signature.parameters.items():  # `no`, say, is text, and would count as true
        wanted = NO_TEXT.get(str(getattr(parameter.annotation, "__name__", parameter.annotation)))
        value = arguments.get(name)
        require(not (wanted and isinstance(value, str)), f"drafter.options.{name} is {value!r}: give {wanted}.")


def typed_options(cls: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """As the fields of the dataclass `cls` are annotated. A config holds no tuples, and no dataclasses."""
    try:
        types = get_type_hints(cls) if options else {}
    except NameError as error:
        raise SpecdecError(f"{cls.__name__}'s annotations need {error.name}: import it at the top.") from None
    factories = {field.name: field.default_factory for field in fields(cls)}
    typed = dict(options)
    for name, value in options.items():
        if value is None or name not in factories:
            continue
        whole = value if (factory := factories[name]) is MISSING else merged(factory(), value)
        holder: Any = create_model("Option", __config__=TYPING, value=(types[name], ...))
        try:
            typed[name] = holder(value=whole).value
        except ValidationError as error:
            fault = error.errors()[0]
            within = "".join(f" at {part}" for part in fault["loc"][1:2])
            raise SpecdecError(f"drafter.options.{name} is {value!r}: {fault['msg'].lower()}{within}.") from None
    return typed


def merged(base: Any, changes: Any) -> Any:
    """As in Hydra, to set one entry of a nested option leaves its others as they were."""
    base = vars(base) if is_dataclass(base) else base
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{name: merged(base.get(name), value) for name, value in changes.items()}}
