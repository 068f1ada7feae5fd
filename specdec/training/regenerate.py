"""The target answers the training prompts, and its features are kept as it does."""

import logging
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import tee
from time import perf_counter

from specdec.data.loops import TOKENS_BETWEEN_LOOP_CHECKS, is_loop
from specdec.data.samples import Sample
from specdec.drafters.interface import Drafter
from specdec.engine.bulk import BulkEngine
from specdec.engine.recorder import DraftingRecorder, FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.progress import progress_bar
from specdec.sampling.params import SamplingParams
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target
from specdec.training.examples import Example, placed

log = logging.getLogger(__name__)


@dataclass
class Response:
    id: str  # the sample's
    name: str
    token_ids: list[int]
    text: str
    finish_reason: str  # "stop", "length" or "loop"


def regenerate(
    target: Target,
    settings: EngineSettings,
    prompts: Iterable[tuple[Sample, EncodedPrompt]],
    total: int,
    params: SamplingParams,
    known: Mapping[str, Response],
    keep: Callable[[Response], None],
    feature_layers: Sequence[int] = (),
    fp8: bool = False,
    replayed: Container[str] = (),
    *,
    drafter: Drafter | None = None,
    keep_loops: bool = False,
) -> dict[str, Example]:
    """`keep` the responses that are not `known`. With `feature_layers`, return the examples to train on, by id.

    A known response is only read again, as the end of its prompt, for its features. That rounds otherwise than
    decoding, so those in `replayed` are decoded again. One that then comes out differently gets no example.
    """
    recorder = FeatureRecorder(feature_layers) if feature_layers else None
    if drafter is None:
        engine = BulkEngine(target, recorder, settings)
    else:  # the automatic choice would hand the recorder some features late, and a large batch has no time for trees
        chain = replace(settings, draft="chain", tree_nodes=None, lookup=False)
        engine = BulkEngine(target, drafter if recorder is None else DraftingRecorder(drafter, recorder), chain)
    running: dict[int, tuple[Sample, list[int], Response | None]] = {}

    def requests() -> Iterator[tuple[EncodedPrompt, SamplingParams]]:
        for index, (sample, prompt) in enumerate(prompts):
            stored = known.get(sample.id)
            running[index] = sample, prompt.token_ids, stored
            if stored and sample.id not in replayed:
                yield with_response(prompt, stored.token_ids), SamplingParams(max_tokens=1)
            else:
                yield prompt, params.for_request(int(sample.id, 16))

    def examples() -> Generator[tuple[str, Example], None, None]:
        tokens, start, (first, second) = 0, perf_counter(), tee(requests())
        step_tokens = steps = 0
        with progress_bar("Regenerating", total) as advance:
            for index, output in engine.stream((prompt for prompt, _ in first), (own for _, own in second)):
                if output.finish_reason == "abort":  # a loop comes once more, when its cache may be another's
                    continue
                if output.finish_reason is None:
                    grown = output.step_lengths[-1] if output.step_lengths else 1
                    is_due = len(output.token_ids) % TOKENS_BETWEEN_LOOP_CHECKS < grown
                    if not (is_due and is_loop(output.token_ids, running[index][0].is_page)):
                        continue
                    engine.abort(output)
                sample, prompt_ids, response = running.pop(index)
                if response is None:
                    reason = "loop" if is_loop(output.token_ids, sample.is_page) else str(output.finish_reason)
                    keep(response := Response(sample.id, sample.name, output.token_ids, output.text, reason))
                strayed = sample.id in replayed and output.token_ids != response.token_ids
                if recorder is not None and is_trainable(response, keep_loops) and not strayed:
                    features = recorder.read(output).unflatten(1, (len(feature_layers), -1))
                    yield sample.id, Example.create(prompt_ids, response.token_ids, features, fp8)
                tokens += len(response.token_ids)
                step_tokens, steps = step_tokens + sum(output.step_lengths), steps + len(output.step_lengths)
                advance(f"{tokens / (perf_counter() - start):,.0f} tokens/s")
        seconds = perf_counter() - start
        log.info(f"Went through {tokens:,} response tokens in {seconds:.1f} s: {tokens / seconds:,.0f} tokens/s")
        if drafter is not None and steps:
            log.info("Regeneration's drafter had an acceptance length of %.2f, loops included", step_tokens / steps)

    with closing(examples()) as made:  # so that an error takes the progress bar down
        return placed(made, target.device)


def with_response(prompt: EncodedPrompt, response: list[int]) -> EncodedPrompt:
    """The last token is left out, since no block sees its features."""
    return replace(prompt, token_ids=prompt.token_ids + response[:-1])


def is_trainable(response: Response, keep_loops: bool = False) -> bool:
    """A block needs an anchor and a token after it."""
    return (keep_loops or response.finish_reason != "loop") and len(response.token_ids) >= 2
