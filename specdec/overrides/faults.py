"""Rewords what Hydra and OmegaConf raise about a user's overrides as one line with the cause and the fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import get_origin

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    GrammarParseError,
    InterpolationResolutionError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from specdec.errors import SpecdecError, first_line
from specdec.overrides.schema import Schema
from specdec.overrides.words import key_of
from specdec.storage.files import write_failure


@contextmanager
def explained_faults(schema: Schema, words: Sequence[str] = ()) -> Iterator[None]:
    """For a block that reads configs and runs no job, so that whatever these libraries raise is about the input."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.MarkedYAMLError) as error:
        raise SpecdecError(explain(error, schema, words)) from error
    except UnicodeDecodeError:
        raise SpecdecError("one of your config files is not in UTF-8; save it so") from None
    except RecursionError:
        raise SpecdecError("a preset is among its own defaults; give yours another name than its base's") from None
    except OSError as error:
        if error.filename is None:
            raise
        raise write_failure(error.filename, error) from error  # Hydra makes a sweep's folders


def explain(error: BaseException, schema: Schema, words: Sequence[str]) -> str:
    match error:
        case OverrideParseException():
            return f"cannot parse {error.override}; write key=value, key=[a,b] for a list, or \"key='any text'\""
        case MissingConfigException(missing_cfg_file=str(missing), options=[*presets]) if presets:
            group, _, preset = missing.rpartition("/") if missing.startswith("hydra/") else missing.partition("/")
            own = f"{group}.code" if ":" in preset else f"{group}.path"
            hint = f", or give your own as {own}=" if own in schema.types else ""
            return f"no {group} preset '{preset}'; choose one of {', '.join(presets)}{hint}"
        case MissingConfigException(missing_cfg_file=str(missing)):
            return f"no config '{missing}'; check its name, or add its folder with --config-dir"
        case HydraException(__cause__=OmegaConfBaseException() as cause):
            return explain(cause, schema, words)
        case ConfigKeyError(full_key="experiment"):  # Hydra has put the file's keys under its folder's name
            return "an experiment's first line must be '# @package _global_'; add it, and save with no byte order mark"
        case ConfigAttributeError() | ConfigKeyError():
            typed = (key for key in map(key_of, words) if key.startswith(f"{error.full_key}."))
            return unknown_key(next(typed, str(error.full_key)), [*schema.types, "experiment"])
        case MissingMandatoryValue():
            return f"{error.full_key} has no default; pass {error.full_key}=<value>"
        case InterpolationResolutionError() | GrammarParseError():
            return f"bad ${{...}} in {error.full_key}: {reason(error)}; name a key, or write \\${{ for plain text"
        case OmegaConfBaseException(full_key=str(key)) if get_origin(schema.types.get(key)) is dict:
            return f"{key} takes entries by name; write each as {key}.<name>=..., or all as a JSON object"
        case OmegaConfBaseException():
            return f"bad value for {error.full_key or 'a key'}: {reason(error)}; --help shows each key's default"
        case yaml.MarkedYAMLError(problem_mark=yaml.Mark() as mark):
            return f"{mark.name}:{mark.line + 1}: {error.problem}; fix the YAML there"
    return str(error)


def unknown_key(typed: str, keys: list[str]) -> str:
    keys = [key for key in keys if key != typed]  # commands share dataclasses, and each has some of their keys
    same_name = [key for key in keys if key.rpartition(".")[2] == typed.rpartition(".")[2]]
    nearest = get_close_matches(typed, keys, n=1, cutoff=0.85) or get_close_matches(typed, same_name, n=1, cutoff=0)
    if not nearest and typed.startswith("drafter.") and "drafter.options" in keys:
        return f"unknown key '{typed}'; --help lists the keys, and a method's own go under drafter.options"
    nearest = nearest or get_close_matches(typed, keys, n=1)
    return f"unknown key '{typed}'; " + (f"did you mean '{nearest[0]}'?" if nearest else "--help lists the keys")


def reason(error: BaseException) -> str:
    return first_line(error).rstrip(".")
