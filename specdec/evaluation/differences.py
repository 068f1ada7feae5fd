"""Where an output leaves plain decoding, and whether rounding can explain that and all that follows."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.engine.settings import EngineSettings
from specdec.engine.text import TextStream
from specdec.evaluation.judge import PLACES_AT_ONCE, Judge, head_rows
from specdec.hardware import free_bytes
from specdec.quant.layers import quantized_layers
from specdec.sampling.params import SamplingParams
from specdec.storage.journal import Recall, compute_anew
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target, load_target

log = logging.getLogger(__name__)

TIE_STEPS = 4
OUTPUTS_AT_ONCE = 32
MOST_WIDENING = 4  # of the bound, by what plain decoding shows of rounding; else a fault in both would excuse itself


@dataclass
class Pair:
    name: str
    batch_size: int
    prompt: EncodedPrompt
    plain: list[int]
    speculative: list[int]
    params: SamplingParams | None = None  # None is greedy, with no rule for the end


@dataclass
class Difference:
    name: str
    batch_size: int
    index: int  # among the new tokens
    plain_token: int | None  # what the target writes after the tokens before; None if the output ends there
    speculative_token: int | None
    logit_gap: float | None = None
    bound: float | None = None
    near_tie: bool = False


class Case(NamedTuple):
    """One of a pair's outputs, to be judged from `start` on."""

    pair: Pair
    tokens: list[int]
    start: int


def tie_bound(logit: float, dtype: torch.dtype) -> float:
    """Four BF16 steps at the size of `logit`. Wider types get a 256th of that."""
    step = 2.0 ** (math.frexp(logit)[1] - 8)
    return TIE_STEPS * step if dtype.itemsize == 2 else TIE_STEPS * step / 256


def find_differences(
    target: Target, settings: EngineSettings, pairs: Sequence[Pair], keep: Recall = compute_anew
) -> list[Difference]:
    """The first difference of each pair that has one. If that is a near-tie, also the first fault from there on.

    `keep` holds the judges for a later call with the same target and max_len.
    """
    if not (pairs := [pair for pair in pairs if pair.plain != pair.speculative]):
        return []
    if settings.is_exact(target):  # so rounding excuses nothing
        return [first_difference(pair) for pair in pairs]
    judge = keep("judge", lambda: Judge(target, settings, min(settings.max_batch, OUTPUTS_AT_ONCE)))
    found = doubts_of(pairs, judge, lambda: keep("float32 judge", lambda: float32_judge(judge, settings)))
    later_doubts = [doubt for first, *later in found if first.near_tie for doubt in later]
    if target.dtype.itemsize == 2 and later_doubts:  # a first difference is held to the bound as it is
        widening = min(2 * plain_share(pairs, judge, keep("plain shares", dict)), MOST_WIDENING)
        for doubt in later_doubts:
            if doubt.logit_gap is not None and doubt.bound is not None:
                doubt.bound *= max(1, widening)
                doubt.near_tie = doubt.logit_gap <= doubt.bound
    differences = []
    for first, *later in found:
        differences += [first, *[doubt for doubt in later if first.near_tie and not doubt.near_tie][:1]]
    return differences


def first_difference(pair: Pair) -> Difference:
    places = enumerate(zip_longest(pair.plain, pair.speculative))
    return next(Difference(pair.name, pair.batch_size, at, a, b) for at, (a, b) in places if a != b)


def doubts_of(pairs: Sequence[Pair], judge: Judge, wide_judge: Callable[[], Judge | None]) -> list[list[Difference]]:
    """For each pair its first difference, and then each token from there on that is past its bound."""
    doubts, cases = [], {}
    for number, pair in enumerate(pairs):
        first = first_difference(pair)
        doubts.append([first])
        end = proper_length(pair, judge.target, judge.engine.max_len)
        if first.plain_token is not None and first.speculative_token is not None and first.index < end:
            cases[number] = Case(pair, pair.speculative[:end], first.index), end

    dtype = judge.target.dtype
    judged = dict(zip(cases, judge_cases(judge, [case for case, _ in cases.values()], dtype), strict=True))
    # The fresh pass has rounding of its own, which can double a gap. Float32 says what the gap really is.
    doubtful = [number for number, verdicts in judged.items() if not all(verdict.near_tie for verdict in verdicts)]
    if doubtful and (wide := wide_judge()) is not None:
        for number, again in zip(doubtful, judge_cases(wide, [cases[n][0] for n in doubtful], dtype), strict=True):
            judged[number] = [old if old.near_tie else new for old, new in zip(judged[number], again, strict=True)]

    for number, verdicts in judged.items():
        pair, end = pairs[number], cases[number][1]
        if end != len(pair.speculative):
            at = min(end, len(pair.speculative))
            verdicts.append(Difference(pair.name, pair.batch_size, at, None, [*pair.speculative, None][at]))
        doubts[number] = [verdicts[0], *(verdict for verdict in verdicts[1:] if not verdict.near_tie)]
    return doubts


def plain_share(pairs: Sequence[Pair], judge: Judge, known: dict[str, float]) -> float:
    """The widest gap in plain decoding, as a share of its bound. Among many tokens, rounding alone can pass that."""
    named = {repr((pair.name, pair.prompt.token_ids, pair.plain, pair.params)): pair for pair in pairs}
    new = {name: Case(pair, pair.plain, 0) for name, pair in named.items() if name not in known}
    for name, verdicts in zip(new, judge_cases(judge, list(new.values()), judge.target.dtype), strict=True):
        known[name] = max((v.logit_gap / v.bound for v in verdicts if v.logit_gap and v.bound), default=0)
    return max(known[name] for name in named)


def float32_judge(judge: Judge, settings: EngineSettings) -> Judge | None:
    target = judge.target
    if target.dtype.itemsize > 2 or quantized_layers(target.decoder) or settings.cache_format != "bf16":
        return None
    if 4 * sum(weight.nbytes for weight in target.decoder.parameters()) > free_bytes(target.device):
        log.warning("There is no room for the target in float32, so gaps include the rounding of their own pass")
        return None
    return Judge(
        load_target(target.frontend, target.device, torch.float32, "reference"), settings, judge.engine.max_batch
    )


def proper_length(pair: Pair, target: Target, max_len: int) -> int:
    """Where the speculative output must end, by its own tokens. Past its length if it has ended too early."""
    if (params := pair.params) is None:
        return len(pair.speculative)
    stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else target.frontend.eos_token_ids)}
    ends = [params.max_tokens, max_len - len(pair.prompt.token_ids)]
    ends += [at for at, token in enumerate(pair.speculative, 1) if token in stop_ids]
    if params.stop_strings:
        text = TextStream(target.frontend, params.stop_strings, pair.prompt, params.skip_special_tokens)
        text.advance(pair.speculative)
        ends += [text.read] if text.stopped else []
    return min(ends)


def judge_cases(judge: Judge, cases: Sequence[Case], decoded_in: torch.dtype) -> Iterator[list[Difference]]:
    for first in range(0, len(cases), OUTPUTS_AT_ONCE):
        some = cases[first : first + OUTPUTS_AT_ONCE]
        for case, states in zip(some, judge.states_of([(case.pair.prompt, case.tokens) for case in some]), strict=True):
            yield judge_tokens(judge, case, states[case.start :], decoded_in)


def judge_tokens(judge: Judge, case: Case, states: Tensor, decoded_in: torch.dtype) -> list[Difference]:
    """The token at `start` against plain decoding's, and then each one from there on against the target's choice."""
    pair, tokens, start = case
    params, prompt = pair.params or SamplingParams(), pair.prompt.token_ids
    allowances = judge.allowances(pair.prompt, tokens, states)
    allowances = allowances.maximum(allowances.square().mean().sqrt())  # one place's estimate is often too low
    stretch = max(params.repetition_penalty, 1 / params.repetition_penalty)  # that penalty scales rounding too

    found: list[tuple[int, int, float, float]] = []
    for part, allowance in zip(states.split(PLACES_AT_ONCE), allowances.split(PLACES_AT_ONCE), strict=True):
        logits, indices = judge.logits(part), range(start + len(found), start + len(found) + len(part))
        sizes = logits.amax(dim=1).abs()
        sizes = sizes.maximum(sizes.median())  # rounding is no smaller where the target is unsure, and its logits low
        bounds = stretch * (logits.new_tensor([tie_bound(size, decoded_in) for size in sizes.tolist()]) + allowance)
        gaps, choices = judge.gaps(logits, prompt, tokens[: indices.stop], params, bounds)
        found += zip(indices, choices.tolist(), gaps.tolist(), bounds.tolist(), strict=True)

    # The head rounds its results, by up to a quarter of the bound. These two are worked out exactly.
    decoder, logits, rivals = judge.target.decoder, judge.logits(states[:1]), [pair.plain[start], tokens[start]]
    exact = decoder.finish_logits(head_rows(decoder.lm_head, rivals) @ states[0].double(), rivals)
    greedy_bound = stretch * (tie_bound(float(exact.abs().max()), decoded_in) + float(allowances[0]))
    logits[0, rivals] = exact.to(logits.dtype)
    bounds = logits.new_tensor([found[0][3] if params.temperature else greedy_bound])  # sampled rivals may be far down
    plain, drafted = (judge.gaps(logits, prompt, [*tokens[:start], token], params, bounds)[0] for token in rivals)
    return [
        Difference(pair.name, pair.batch_size, at, choice, tokens[at], finite(gap), finite(bound), gap <= bound)
        for at, choice, gap, bound in [(start, rivals[0], abs(float(plain - drafted)), float(bounds)), *found]
    ]


def finite(number: float) -> float | None:
    """JSON has no infinity, which is the gap of a forbidden token."""
    return number if math.isfinite(number) else None
