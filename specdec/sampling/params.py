import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from numbers import Integral, Real
from typing import Any, TypeVar

from specdec.errors import require

T = TypeVar("T")


def records_arguments(cls: type[T]) -> type[T]:
    """Each instance of the dataclass keeps, as `_given`, the names of the fields that it was made with."""
    init, names = cls.__init__, list(signature(cls).parameters)

    @wraps(init)
    def recording_init(self: Any, *args: Any, **kwargs: Any) -> None:
        self._given = frozenset([*names[: len(args)], *kwargs])
        init(self, *args, **kwargs)

    cls.__init__ = recording_init  # type: ignore[method-assign]
    return cls


@records_arguments
@dataclass
class SamplingParams:
    """How one request chooses its tokens and when it ends.

    The controls apply in this order: penalties, temperature, top_k, top_p, min_p.
    """

    __slots__ = ("__dict__", "__weakref__", "_given")  # so that `vars` holds the fields alone

    max_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the output
    frequency_penalty: float = 0.0  # on tokens of the output
    presence_penalty: float = 0.0  # likewise
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True  # False prints them too, all but the end tokens

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k"):
            require(isinstance(getattr(self, name), Integral), f"{name} is {getattr(self, name)!r}: give an integer.")
        for name in ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"):
            value = getattr(self, name)
            require(isinstance(value, Real) and math.isfinite(value), f"{name} is {value!r}: give a finite number.")
        require(self.max_tokens >= 1, f"max_tokens is {self.max_tokens}: give 1 or more.")
        require(self.temperature >= 0, f"temperature is {self.temperature}: give 0 (greedy) or more.")
        require(0 < self.top_p <= 1, f"top_p is {self.top_p}: give a number above 0 and at most 1.")
        require(self.top_k >= -1, f"top_k is {self.top_k}: give a positive number, or 0 for no limit.")
        require(0 <= self.min_p <= 1, f"min_p is {self.min_p}: give a number from 0 to 1.")
        require(self.repetition_penalty > 0, f"repetition_penalty is {self.repetition_penalty}: give more than 0.")
        require(self.seed is None or isinstance(self.seed, Integral), f"seed is {self.seed!r}: give an integer.")
        require(
            isinstance(self.stop, Sequence | None)
            and all(text and isinstance(text, str) for text in self.stop_strings),
            f"stop is {self.stop!r}: give a string or a list of strings, none of them empty.",
        )
        skip = self.skip_special_tokens
        require(isinstance(skip, bool), f"skip_special_tokens is {skip!r}: give true or false.")
        ids = [] if self.stop_token_ids is None else self.stop_token_ids
        require(
            isinstance(ids, Sequence) and all(isinstance(token, Integral) and token >= 0 for token in ids),
            f"stop_token_ids is {self.stop_token_ids!r}: give a list of token ids.",
        )

    def for_request(self, number: int) -> "SamplingParams":
        """A copy with a seed of its own. Requests that share a seed also share their noise."""
        if self.seed is None:
            return self
        params = copy(self)
        params.seed = self.seed * 2**32 + number
        return params

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


def is_left_out(params: SamplingParams, name: str) -> bool:
    """Whether the caller neither gave a field nor changed it, so that a target's generation config may."""
    given = getattr(params, "_given", ())  # a released version's pickles lack it
    return name not in given and getattr(params, name) == getattr(SamplingParams, name)
