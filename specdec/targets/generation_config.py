"""The settings in a target's generation_config.json that change what transformers' `generate` writes."""

import logging
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from specdec.errors import SpecdecError, first_line, require, require_choice
from specdec.sampling.params import SamplingParams, is_left_out
from specdec.sampling.rules import Rules
from specdec.targets.config import TargetConfig

log = logging.getLogger(__name__)

CHOICES = ("ignore", "apply")
# Each setting, with the value at which it changes nothing. Null and an empty list never do.
APPLIED: dict[str, object] = {
    "do_sample": False,
    "temperature": None,
    "top_k": None,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "max_new_tokens": None,
    "min_new_tokens": 0,
    "min_length": 0,
    "stop_strings": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "no_repeat_ngram_size": 0,
}
REFUSED: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": None,
    "constraints": None,
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
}
ONLY_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
PARAMS_NAMES = {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}  # transformers' own


@dataclass(frozen=True)
class Generation:
    """The settings that are applied, which are none unless the user asks."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # of SamplingParams' fields
    rules: Rules = field(default_factory=Rules)

    def fill(self, params: SamplingParams) -> SamplingParams:
        """A copy, with the target's value for each field that its maker left out."""
        left_out = {name: value for name, value in self.defaults.items() if is_left_out(params, name)}
        return replace(params, **left_out)


def read_generation(config: TargetConfig, ends: frozenset[int], choice: str | None) -> Generation:
    if choice is None:
        return Generation()
    require_choice("generation_config", choice, CHOICES)
    settings = active_settings(config.generation)
    named = ", ".join(f"{name}={reprlib.repr(value)}" for name, value in settings.items())
    if choice == "ignore":
        if settings:
            log.warning(
                "Ignored in %s's generation config: %s. target.generation_config=apply applies them.",
                config.name,
                named,
            )
        return Generation()
    refused = " and ".join(name for name in settings if name in REFUSED)
    require(
        not refused,
        f"{config.name} sets {refused} in its generation config, which specdec cannot apply: remove that, or use "
        "target.generation_config=ignore.",
    )
    try:
        generation = Generation(defaults_from(settings), rules_from(settings, ends, config.vocab_size))
    except (TypeError, ValueError) as error:
        raise SpecdecError(f"{config.name} has a faulty generation config: {first_line(error)}") from error
    if settings:
        log.info("Applied from %s's generation config, where you set nothing else: %s", config.name, named)
    return generation


def active_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    idle = () if stored.get("do_sample") else ONLY_WHEN_SAMPLING
    known = (APPLIED | REFUSED).items()
    return {name: stored[name] for name, off in known if name not in idle and stored.get(name) not in (None, [], off)}


def defaults_from(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = {PARAMS_NAMES.get(name, name): value for name, value in settings.items()}
    defaults: dict[str, Any] = SAMPLING_DEFAULTS if settings.get("do_sample") else {"temperature": 0.0}
    defaults = defaults | {name: value for name, value in given.items() if name in vars(SamplingParams())}
    checked = SamplingParams(**defaults)
    return defaults | ({"stop": list(checked.stop_strings)} if checked.stop else {})


def rules_from(settings: Mapping[str, Any], ends: frozenset[int], vocab_size: int) -> Rules:
    def ids(name: str, tokens: Any) -> tuple[int, ...]:
        require(
            isinstance(tokens, list) and all(type(t) is int for t in tokens), f"{name} must hold lists of token ids."
        )
        return tuple(tokens)

    def known(name: str) -> tuple[int, ...]:
        return tuple(token for token in ids(name, settings.get(name, [])) if 0 <= token < vocab_size)

    def count(name: str) -> int:
        require(type(value := settings.get(name, 0)) is int and value >= 0, f"{name} must be an integer from 0.")
        return value

    words = [ids("bad_words_ids", word) for word in settings.get("bad_words_ids", [])]
    biases = {ids("sequence_bias", tokens): float(bias) for tokens, bias in settings.get("sequence_bias", [])}
    biases |= {word: -math.inf for word in words if not (len(word) == 1 and word[0] in ends)}
    biases |= {(token,): -math.inf for token in known("suppress_tokens")}
    inside = all(tokens and min(tokens) >= 0 and max(tokens) < vocab_size for tokens in biases)
    require(inside, f"bad_words_ids and sequence_bias must hold token ids from 0 to {vocab_size - 1}.")
    min_new_tokens = count("min_new_tokens")
    min_length = 0 if min_new_tokens else count("min_length")  # as in transformers
    return Rules(
        biases=tuple(biases.items()),
        not_first=known("begin_suppress_tokens"),
        ends=tuple(sorted(ends)) if min_new_tokens or min_length else (),
        min_new_tokens=min_new_tokens,
        min_length=min_length,
        no_repeat_ngram_size=count("no_repeat_ngram_size"),
    )
