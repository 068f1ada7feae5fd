"""Acceptance, speed and losslessness of a drafter, all through the engine."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from specdec.data.loops import is_loop
from specdec.data.samples import Sample
from specdec.drafters.interface import Drafter
from specdec.engine.output import Output
from specdec.engine.settings import EngineSettings
from specdec.errors import require, require_positive
from specdec.evaluation.acceptance import measure_acceptance
from specdec.evaluation.differences import Pair, find_differences
from specdec.evaluation.shared import Shared, kept_engine
from specdec.evaluation.timed_prompts import typical_prompts
from specdec.evaluation.timing import Decoded, decode, speed_of, transformers_speed
from specdec.hardware import describe_device
from specdec.keys import PathText, defaults
from specdec.sampling.params import SamplingParams
from specdec.storage.journal import Recall, compute_anew
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target

FORMAT_VERSION = 1
# Above batch 1, each slot gets this many prompts where there are enough, so that a draining batch counts for little.
PROMPTS_PER_SLOT = 4


@dataclass
class EvaluateSettings:
    prompts: int | None  # None is all
    batch_sizes: list[int]
    timed_prompts: int
    transformers: bool
    original: PathText | None = None
    held_out_from: PathText | None = None
    simulated_scans: bool = defaults("common")["evaluate"]["simulated_scans"]

    def __post_init__(self) -> None:
        require_positive("evaluate", self, "prompts", "timed_prompts")
        require(min(self.batch_sizes, default=0) > 0, "evaluate.batch_sizes must list sizes of 1 or more, as in [1,8].")


class Run(NamedTuple):
    """One engine's decoding of some of the prompts."""

    numbers: tuple[int, ...]  # of the prompts
    batch_size: int
    drafted: bool = True
    automatic: bool = False  # only speed is measured so, since acceptance then depends on the load
    hints: bool = False

    @property
    def plain(self) -> "Run":
        return Run(self.numbers, self.batch_size, drafted=False)

    @property
    def label(self) -> str:
        return f"{'Speculative' if self.drafted else 'Plain'}, batch {self.batch_size}{', hinted' * self.hints}"


def evaluate(
    target: Target,
    new_drafter: Callable[[], Drafter],
    encoded: Sequence[tuple[Sample, EncodedPrompt]],
    params: SamplingParams,
    engine: EngineSettings,
    settings: EvaluateSettings,
    recall: Recall = compute_anew,
    shared: Shared | None = None,
) -> dict[str, Any]:
    """The content of eval.json. The prompts' hints count only under its key `hints`, since scans have none."""
    names, hinted = [sample.name for sample, _ in encoded], [prompt for _, prompt in encoded]
    prompts = [replace(prompt, hint=()) for prompt in hinted]
    is_page = [prompt.tiles is not None for prompt in prompts]
    everything = Run(tuple(range(len(prompts))), min(engine.max_batch, len(prompts)))
    engine.tell_whether_exact(target)
    exact = engine.is_exact(target)  # by the settings as given, as a journal's mark is
    engine = replace(engine, exact=exact)  # for all runs, whatever their batch and draft
    # Spare slots change nothing for prompts that all run at once, and let a larger set's engine serve.
    engine = engine if shared else replace(engine, max_batch=everything.batch_size)
    keep, recall_plain = (shared.keep, shared.plain) if shared else (compute_anew, recall)
    params = target.frontend.generation.fill(params)
    if params.temperature and params.seed is None:  # outputs can be compared only if they share their draws
        params.seed = recall("seed", lambda: secrets.randbelow(2**31))
    decoded: dict[Run, list[Decoded]] = {}

    def decode_anew(run: Run) -> list[dict[str, Any]]:
        slots = engine.max_batch if run[:2] == everything[:2] else run.batch_size
        sized = replace(engine if run.automatic else engine.steady(), max_batch=slots)
        chosen = [(hinted if run.hints else prompts)[number] for number in run.numbers]
        # The automatic choice learns as it goes, so each run has its own.
        keeper = compute_anew if run.automatic else keep
        decoder = kept_engine(keeper, target, new_drafter if run.drafted else None, sized, run.hints)
        return [Decoded.json_of(output) for output in decode(decoder, chosen, params, run.label, run.numbers)]

    def outputs_of(run: Run) -> list[Decoded]:
        if run not in decoded:
            rows = (recall if run.drafted else recall_plain)(repr(run), lambda: decode_anew(run))
            decoded[run] = [Decoded(**row) for row in rows]
        return decoded[run]

    def pairs_of(run: Run) -> Iterator[Pair]:
        """In exact decoding the batch must not matter either, so one plain run is the measure of all."""
        measure = [outputs_of(everything.plain)[n] for n in run.numbers] if exact else outputs_of(run.plain)
        for number, plain, drafted in zip(run.numbers, measure, outputs_of(run), strict=True):
            seeded = params.for_request(number)
            yield Pair(names[number], run.batch_size, prompts[number], plain.token_ids, drafted.token_ids, seeded)

    identical = sum(pair.plain == pair.speculative for pair in pairs_of(everything))
    outputs = outputs_of(everything)
    described = [describe_output(*row) for row in zip(names, outputs, is_page, strict=True)]

    drafted = [i for i, output in enumerate(outputs) if output.step_lengths]
    require(drafted, "Every response ended with its first token: raise sampling.max_tokens, or use other prompts.")
    counted = tuple([i for i in drafted if not described[i]["loop"]] or drafted)
    block_size = new_drafter().block_size
    acceptance, with_loops = (
        measure_acceptance([outputs[i].step_lengths for i in indices], block_size) for indices in (counted, drafted)
    )

    # By plain decoding's outputs, so that they suit every drafter that shares those.
    stepped = [i for i, output in enumerate(outputs_of(everything.plain)) if len(output.token_ids) > 1] or drafted
    timable = tuple([i for i in stepped if not is_loop(decoded[everything.plain][i].token_ids, is_page[i])] or stepped)
    choose = partial(typical_prompts, {i: outputs[i].step_lengths for i in timable}, names, length=acceptance.length)

    def time_each_batch_size(hints: bool) -> list[dict[str, Any]]:
        speeds = []
        for batch in dict.fromkeys(min(size, len(timable)) for size in settings.batch_sizes):  # as full as it can be
            count = max(settings.timed_prompts, PROMPTS_PER_SLOT * batch if batch > 1 else 1)
            timed = recall_plain(f"{count} timed prompts", partial(choose, count))  # a table's first drafter chooses
            run = Run(tuple(timed), batch, automatic=engine.draft == "auto", hints=hints)
            speeds.append(compare_speeds(batch, outputs_of(run.plain), outputs_of(run)))
        return speeds

    speeds = time_each_batch_size(hints=False)
    with_hints: dict[str, Any] | None = None
    if count := sum(bool(hinted[i].hint) for i in counted):
        helped = outputs_of(everything._replace(hints=True))
        # A near-tie can end a response sooner than in the run without hints, or send it into a loop.
        kept = [helped[i] for i in counted if helped[i].step_lengths and not is_loop(helped[i].token_ids, is_page[i])]
        found = measure_acceptance([output.step_lengths or [1] for output in kept or [helped[i] for i in counted]], 1)
        with_hints = {"prompts": count, "acceptance_length": found.length, "acceptance_interval": found.interval}
        with_hints["speeds"] = time_each_batch_size(hints=True)

    pairs = [pair for run in list(decoded) if run.drafted or exact for pair in pairs_of(run)]
    differences = recall(
        "differences", lambda: [asdict(found) for found in find_differences(target, engine, pairs, keep)]
    )
    return {
        "format_version": FORMAT_VERSION,
        "acceptance_length": acceptance.length,
        "acceptance_interval": acceptance.interval,
        "acceptance_by_position": acceptance.by_position,
        "acceptance_length_with_loops": with_loops.length,
        "speedup": speeds[0]["speedup"],
        "prompts": len(prompts),
        "loops": sum(output["loop"] for output in described),
        "identical": identical,
        "lossless": all(difference["near_tie"] for difference in differences),
        "exact": exact,
        "block_size": block_size,
        "draft": engine.draft,
        "lookup": engine.lookup,
        "recycle": engine.recycle,
        "drafts_per_step": fmean(count for i in counted for count in outputs[i].step_drafts),
        "device": describe_device(target.device),
        "dtype": str(target.dtype).removeprefix("torch."),
        "speeds": speeds,
        "hints": with_hints,
        "transformers_tokens_per_second": transformers_speed(target, prompts[0]) if settings.transformers else None,
        "differences": differences,
        "outputs": described,
    }


def compare_speeds(size: int, plain: list[Decoded], drafted: list[Decoded]) -> dict[str, Any]:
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


def describe_output(name: str, output: Output | Decoded, page: bool = True) -> dict[str, Any]:
    fields = ("text", "finish_reason", "token_ids", "step_lengths", "refused_ids")
    return {"name": name, "loop": is_loop(output.token_ids, page)} | {field: getattr(output, field) for field in fields}
