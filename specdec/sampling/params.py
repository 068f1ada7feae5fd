import math
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from numbers import Integral, Real

from specdec.errors import require


class DefaultFloat(float):
    """A value that the caller did not give, so that a target's generation config may."""

    def __deepcopy__(self, memo: object) -> float:
        return float(self)  # `asdict` gives plain numbers, which any format can store


class DefaultInt(int):
    def __deepcopy__(self, memo: object) -> int:
        return int(self)


def is_default(value: object) -> bool:
    return isinstance(value, DefaultFloat | DefaultInt | None)


ZERO, ONE, NO_LIMIT, MAX_TOKENS = DefaultFloat(0), DefaultFloat(1), DefaultInt(0), DefaultInt(256)


@dataclass
class SamplingParams:
    """How one request chooses its tokens and when it ends.

    The controls apply in this order: penalties, temperature, top_k, top_p, min_p.
    """

    max_tokens: int = MAX_TOKENS
    temperature: float = ZERO  # 0 is greedy
    top_p: float = ONE
    top_k: int = NO_LIMIT  # 0 or -1 keeps every token
    min_p: float = ZERO
    repetition_penalty: float = ONE  # on tokens of the prompt and the output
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

    def __deepcopy__(self, memo: dict[int, object]) -> "SamplingParams":
        """Keeps track of the fields that were left out, which a deep copy of each would turn into given ones."""
        given = {name: deepcopy(value, memo) for name, value in vars(self).items() if not is_default(value)}
        vars(copied := copy(self)).update(given)
        return copied

    def for_request(self, number: int) -> "SamplingParams":
        """A copy with a seed of its own. Requests that share a seed also share their noise."""
        return self if self.seed is None else replace(self, seed=self.seed * 2**32 + number)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)
