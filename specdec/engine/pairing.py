"""The lists that `generate` and `stream` take: each prompt with its settings and its hint."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from numbers import Integral
from typing import Any, TypeVar

from specdec.errors import SpecdecError, require
from specdec.sampling.params import SamplingParams
from specdec.targets.frontend import Expected, Prompt

Result = TypeVar("Result")
ROLES = ("system", "user", "assistant")


def paired(
    prompts: Iterable[Prompt],
    params: SamplingParams | Iterable[SamplingParams] | None,
    hints: Iterable[Expected | None] | None,
) -> Iterator[tuple[Prompt, SamplingParams | None, Expected | None]]:
    prompts = [prompts] if isinstance(prompts, str) else prompts
    require(is_list(prompts), f"Give a list of prompts, not a {type(prompts).__name__}: a chat is [[message, ...]].")
    require(hints is None or is_list(hints), "Give a list of hints: wrap one in [ ].")
    each: Iterator[Any] = iter(params) if is_list(params) else repeat(params)  # type: ignore[arg-type]
    expected = repeat(None) if hints is None else iter(hints)
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, Integral | Mapping):
            kind = type(prompt).__name__
            raise SpecdecError(f"prompts[{index}] is one {kind}. Give a list of prompts: wrap one in [ ].")
        yield prompt, next_of(each, index, "SamplingParams"), next_of(expected, index, "hints")


def is_list(given: object) -> bool:
    """Going through a dict or a table would give the names of its fields, and through bytes their numbers."""
    other = isinstance(given, str | bytes | bytearray | memoryview | Mapping) or hasattr(given, "columns")
    # A map-style data set has only __getitem__.
    return (isinstance(given, Iterable) or hasattr(given, "__getitem__")) and not other


def next_of(items: Iterator[Any], count: int, name: str) -> Any:
    try:
        return next(items)
    except StopIteration:
        raise SpecdecError(f"There are more prompts than the {count} {name}: give one each.") from None


def doubtful_first(prompts: Sequence[Prompt]) -> list[int]:
    """An order in which to encode them. Tokenizing is slow, and what is wrong with plain text is mostly its length."""
    return sorted(range(len(prompts)), key=lambda index: -(characters_of(prompts[index]) or math.inf))


def characters_of(prompt: Any) -> int:
    """Of a string or a chat of strings, and 0 for anything else."""
    if isinstance(prompt, str):
        return len(prompt)
    if isinstance(prompt, list) and all(
        isinstance(turn, dict) and turn.get("role") in ROLES and isinstance(turn.get("content"), str) for turn in prompt
    ):
        return sum(len(turn["content"]) for turn in prompt)
    return 0


def naming_prompt(index: int, call: Callable[..., Result], *arguments: Any, **named: Any) -> Result:
    """A refusal says which of the prompts it is for."""
    try:
        return call(*arguments, **named)
    except SpecdecError as error:
        raise SpecdecError(f"prompts[{index}]: {error}") from error.__cause__
