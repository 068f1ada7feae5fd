"""Acceptance, speed and losslessness of a drafter, all through the engine."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

from specdec.data.loops import is_loop
from specdec.data.samples import Sample
from specdec.drafters.interface import Drafter
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.engine.settings import EngineSettings
from specdec.errors import require, require_positive
from specdec.evaluation.acceptance import measure_acceptance
from specdec.evaluation.differences import Pair, find_differences
from specdec.evaluation.timing import decode, speed_of, transformers_speed
from specdec.hardware import describe_device
from specdec.keys import PathText
from specdec.sampling.params import SamplingParams
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target

FORMAT_VERSION = 1
# Above batch 1, each slot gets this many prompts where there are enough, so that a draining batch counts for little.
PROMPTS_PER_SLOT = 4


@dataclass
class EvaluateSettings:
    prompts: int
    batch_sizes: list[int]
    timed_prompts: int
    transformers: bool
    original: PathText | None = None
    held_out_from: PathText | None = None

    def __post_init__(self) -> None:
        require_positive("evaluate", self, "prompts", "timed_prompts")
        require(min(self.batch_sizes, default=0) > 0, "evaluate.batch_sizes must list sizes of 1 or more, as in [1,8].")


def evaluate(
    target: Target,
    new_drafter: Callable[[], Drafter],
    encoded: Sequence[tuple[Sample, EncodedPrompt]],
    params: SamplingParams,
    engine: EngineSettings,
    settings: EvaluateSettings,
) -> dict[str, Any]:
    """The content of eval.json. The prompts' hints count only under its key `hints`, since scans have none."""
    names, hinted = [sample.name for sample, _ in encoded], [prompt for _, prompt in encoded]
    prompts = [replace(prompt, hint=()) for prompt in hinted]
    engine = replace(engine, max_batch=min(engine.max_batch, len(prompts)))
    # Only under plain greedy decoding does a logit gap tell rounding from a fault.
    greedy = replace(params, temperature=0, repetition_penalty=1, frequency_penalty=0, presence_penalty=0)

    @cache
    def decoded(
        indices: tuple[int, ...], batch: int, drafted: bool, sampled: bool, automatic: bool, hints: bool
    ) -> list[Output]:
        own = replace(engine if automatic else engine.steady(), max_batch=batch)
        runner = Engine(target, new_drafter() if drafted else None, own)
        label = f"{'Speculative' if drafted else 'Plain'}, batch {batch}{', hinted' if hints else ''}"
        return decode(
            runner, [(hinted if hints else prompts)[i] for i in indices], params if sampled else greedy, label
        )

    def run(
        indices: tuple[int, ...], batch: int, drafted: bool, sampled: bool, timed: bool = False, hints: bool = False
    ) -> list[Output]:
        """Only speed is measured with the automatic choice, whose acceptance depends on the load."""
        return decoded(indices, batch, drafted, sampled, timed and drafted and engine.draft == "auto", hints)

    def pair_up(indices: tuple[int, ...], batch: int, timed: bool = False, hints: bool = False) -> list[Pair]:
        rows = zip(
            indices, run(indices, batch, False, False), run(indices, batch, True, False, timed, hints), strict=True
        )
        return [Pair(names[i], batch, prompts[i], plain.token_ids, drafted.token_ids) for i, plain, drafted in rows]

    everything, sampled = tuple(range(len(prompts))), params != greedy
    pairs = {(everything, engine.max_batch, False, False): pair_up(everything, engine.max_batch)}
    identical = sum(pair.plain == pair.speculative for pair in pairs[everything, engine.max_batch, False, False])
    outputs = run(everything, engine.max_batch, True, sampled)

    drafted = [i for i, output in enumerate(outputs) if output.step_lengths]
    require(drafted, "Every response ended with its first token: raise sampling.max_tokens, or use other prompts.")
    sound = tuple([i for i in drafted if not is_loop(outputs[i].token_ids)] or drafted)
    block_size = new_drafter().block_size
    acceptance, with_loops = (
        measure_acceptance([outputs[i].step_lengths for i in indices], block_size) for indices in (sound, drafted)
    )

    def time_each_batch_size(hints: bool) -> list[dict[str, Any]]:
        speeds = []
        for batch in dict.fromkeys(min(size, len(sound)) for size in settings.batch_sizes):  # as full as it can be
            timed = sound[: max(settings.timed_prompts, PROMPTS_PER_SLOT * batch if batch > 1 else 1)]
            slow, fast = run(timed, batch, False, sampled), run(timed, batch, True, sampled, True, hints)
            speeds.append(compare_speeds(batch, slow, fast))
            if not sampled:
                pairs[timed, batch, engine.draft == "auto", hints] = pair_up(timed, batch, True, hints)
        return speeds

    speeds = time_each_batch_size(False)
    with_hints: dict[str, Any] | None = None
    if count := sum(bool(hinted[i].hint) for i in sound):
        pairs[everything, engine.max_batch, False, True] = pair_up(everything, engine.max_batch, hints=True)
        helped = run(everything, engine.max_batch, True, sampled, hints=True)
        # A near-tie can end a response sooner than in the run without hints, or send it into a loop.
        kept = [helped[i] for i in sound if helped[i].step_lengths and not is_loop(helped[i].token_ids)]
        found = measure_acceptance([output.step_lengths or [1] for output in kept or [helped[i] for i in sound]], 1)
        with_hints = {"prompts": count, "acceptance_length": found.length, "acceptance_interval": found.interval}
        with_hints["speeds"] = time_each_batch_size(True)

    differences = find_differences(target, engine, [pair for group in pairs.values() for pair in group])
    return {
        "format_version": FORMAT_VERSION,
        "acceptance_length": acceptance.length,
        "acceptance_interval": acceptance.interval,
        "acceptance_by_position": acceptance.by_position,
        "acceptance_length_with_loops": with_loops.length,
        "speedup": speeds[0]["speedup"],
        "prompts": len(prompts),
        "loops": sum(is_loop(output.token_ids) for output in outputs),
        "identical": identical,
        "lossless": all(difference.near_tie for difference in differences),
        "block_size": block_size,
        "draft": engine.draft,
        "drafts_per_step": fmean(count for i in sound for count in outputs[i].step_drafts),
        "device": describe_device(target.device),
        "dtype": str(target.dtype).removeprefix("torch."),
        "speeds": speeds,
        "hints": with_hints,
        "transformers_tokens_per_second": transformers_speed(target, prompts[0]) if settings.transformers else None,
        "differences": [asdict(difference) for difference in differences],
        "outputs": [describe_output(name, output) for name, output in zip(names, outputs, strict=True)],
    }


def compare_speeds(size: int, plain: list[Output], drafted: list[Output]) -> dict[str, Any]:
    slow, fast = speed_of(plain), speed_of(drafted)
    lengths = [length for output in drafted for length in output.step_lengths]
    return {
        "batch_size": size,
        "prompts": len(plain),
        "acceptance_length": sum(lengths) / len(lengths) if lengths else None,
        "speedup": fast.tokens_per_second / slow.tokens_per_second if slow.tokens_per_second else None,
        "end_to_end_speedup": fast.prompts_per_second / slow.prompts_per_second,
        "plain": asdict(slow),
        "speculative": asdict(fast),
    }


def describe_output(name: str, output: Output) -> dict[str, Any]:
    fields = ("text", "finish_reason", "token_ids", "step_lengths", "refused_ids")
    return {"name": name, "loop": is_loop(output.token_ids)} | {field: getattr(output, field) for field in fields}
