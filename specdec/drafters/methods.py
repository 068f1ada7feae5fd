"""The trainable methods, by their settings and by their files."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from specdec.drafters.checkpoint import FORMAT_VERSION, METHOD_FILE, Checkpoint, MethodConfig, drafter_folder
from specdec.drafters.code import GIVEN, find_code
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.method import DFlash2Method, DFlashMethod
from specdec.drafters.dspark.method import DSparkMethod
from specdec.drafters.eagle3.method import Eagle3Method
from specdec.drafters.options import check_options, merged, typed_options
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.trainable import Method
from specdec.errors import SpecdecError, require, require_choice
from specdec.storage.files import check_version, read_json
from specdec.targets.config import TargetConfig

METHODS: dict[str, type[Method]] = {
    "dflash": DFlashMethod,
    "dflash2": DFlash2Method,
    "dspark": DSparkMethod,
    "eagle3": Eagle3Method,
}
NO_OPTIONS = ("target", "settings", "start")  # the fields of every Method


def method_class(settings: DrafterSettings) -> type[Method] | None:
    """None for a drafter that needs no training."""
    require_choice("drafter.kind", settings.kind, (*METHODS, "ngram", "model", "custom", "none"))
    cls = METHODS.get(settings.kind)
    if settings.code and (cls or settings.kind == "custom"):
        found = find_code(settings.code)
        fix = "name one, or choose drafter=custom" if found else "its file has nothing of that name"
        require(is_method(found) or not cls, f"{settings.code} is no specdec.Method: {fix}.")
        cls = found if is_method(found) else None
    if cls is not None:
        check_class(cls)
        if not settings.code:  # a user's class also gets those that its drafter was trained with
            check_options(cls, dict.fromkeys(NO_OPTIONS) | settings.options, NO_OPTIONS)
    return cls


def check_class(cls: type[Method]) -> None:
    require(is_method(cls), f"{cls!r} is no subclass of specdec.Method: give the class itself.")
    missing = ", ".join(sorted(cls.__abstractmethods__))
    require(not missing, f"{cls.__name__} lacks these methods: {missing}. Write them.")
    parameters = inspect.signature(cls).parameters.values()
    require(
        any(parameter.name == "target" or parameter.kind == parameter.VAR_KEYWORD for parameter in parameters),
        f"{cls.__name__} has an __init__ of its own: make it a @dataclass with its settings as fields.",
    )


def is_method(found: object) -> bool:
    return isinstance(found, type) and issubclass(found, Method)


def is_trainable(settings: DrafterSettings) -> bool:
    return method_class(settings) is not None


def is_untrained(settings: DrafterSettings) -> bool:
    return settings.kind != "none" and not is_trainable(settings)


def new_method(settings: DrafterSettings, target: TargetConfig, start: Checkpoint | None = None) -> Method:
    """For a new drafter, or one that goes on from the weights of `start`."""
    if (cls := method_class(settings)) is None:
        raise SpecdecError(f"drafter={settings.kind} leaves nothing to train: use one of {', '.join(METHODS)}.")
    if start is not None and start.method is not None:  # its model is built from the settings that it began with
        settings = replace(start.method.settings, block_size=settings.block_size, code=settings.code)
    method = instance_of(cls, settings, target, start)
    method.check()
    return method


def instance_of(cls: type[Method], settings: DrafterSettings, target: TargetConfig, start: Checkpoint | None) -> Method:
    if start is not None:
        layout = type(start)
        related = layout is cls.checkpoint_class or (
            layout is not Checkpoint and issubclass(cls.checkpoint_class, layout)
        )
        require(related, f"{start.name} is a drafter of another method than {cls.__name__}: choose its drafter=.")
    require(settings.options.keys().isdisjoint(NO_OPTIONS), "No option can be named target, settings or start.")
    check_options(cls, dict.fromkeys(NO_OPTIONS) | settings.options, NO_OPTIONS)
    method = cls(target=target, settings=settings, start=start, **typed_options(cls, settings.options))
    for name in ("block_size", "feature_layers"):
        require(not callable(getattr(method, name)), f"{cls.__name__}.{name} is a function: make it a @property.")
    require(isinstance(method.feature_layers, Iterable), f"{cls.__name__}.feature_layers is no list: list the layers.")
    MethodConfig.of(target, method.block_size, method.feature_layers).check_fits(target)
    return method


def needs_its_code(method: Method) -> bool:
    """False for a user's method that only trains differently: what it makes is an ordinary drafter."""
    return is_users(method.model) or is_users(method.drafter)


def is_users(function: Callable[..., object]) -> bool:
    return not function.__module__.startswith("specdec.")


def read_checkpoint(
    name: str | Path, target: TargetConfig, settings: DrafterSettings | None = None, cls: type[Method] | None = None
) -> Checkpoint:
    """A user's method is `cls`, or that of `settings`. Code that only a folder names is never run."""
    folder = drafter_folder(name)
    raw, trained_with = read_json(folder / "config.json"), stored_settings(folder)
    cls = method_class(settings) if settings and settings.code else cls
    if cls is not None:
        check_class(cls)
    elif trained_with:
        code = str(trained_with.code).removeprefix(f"{GIVEN}:")
        raise SpecdecError(f"{name} was trained with {code}: name that class with drafter.code=, or method= in Python.")
    layouts: list[type[Checkpoint]] = [cls.checkpoint_class, Checkpoint] if cls else [Checkpoint]
    layouts += [method.checkpoint_class for method in METHODS.values()]
    # DFlash's reader says best what an unknown config lacks.
    layout = next((layout for layout in layouts if layout.recognises(raw)), DFlashCheckpoint)
    checkpoint = layout.read(name).adapted(target, settings)
    checkpoint.check_fits(target)
    if cls is not None and (own := trained_with or settings):
        options = merged(own.options, settings.options if settings else {})
        method = instance_of(cls, replace(own, block_size=checkpoint.block_size, options=options), target, checkpoint)
        checkpoint = replace(checkpoint, method=method if needs_its_code(method) else None)
    return checkpoint.with_full_head() if settings and settings.full_head else checkpoint


def stored_settings(folder: Path) -> DrafterSettings | None:
    if not (path := folder / METHOD_FILE).exists():
        return None
    content = read_json(path)
    check_version(content, FORMAT_VERSION, path)
    try:
        return DrafterSettings(**content["drafter"])
    except (KeyError, TypeError):
        raise SpecdecError(f"{path} is damaged: restore it.") from None
