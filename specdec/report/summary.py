"""A row for each evaluation: its figures, what they were measured with, and any cause to doubt them."""

from collections.abc import Iterator, Sequence

from specdec.evaluation.acceptance import is_untypical
from specdec.report.formats import Evaluation, Timing
from specdec.report.runs import Run
from specdec.report.settings import Setting, candidates, compare_settings, method, telling
from specdec.report.views import TIMES, Section, Table

MOST_SETTINGS = 4  # columns
FEW_PROMPTS = 4  # to time
NOISE = 1.05
SLOW = 2 / 3  # of the fastest plain decoding of the same job
NAMED = {"target.path", "target.dtype", "device", "drafter", "drafter.kind", "drafter.code", "drafter.block_size"}
NAMED |= {"engine.draft", "engine.lookup", "engine.recycle"}
TERMS = {
    "Acceptance length": "is tokens per verify step, the target's own included, with a 95% interval over prompts.",
    "Speed-up": "is tokens per second over those of plain decoding, without prefill.",
    "Lossless": (
        "says that each output is that of plain decoding, or leaves it only at near-ties: places where the target "
        "scores two tokens so closely that rounding decides between them."
    ),
    "On training prompts": "is the acceptance length on prompts that the drafter was trained on.",
    "With hints": "is the acceptance length when a page's text layer gives drafts too.",
    "Block": "is the most tokens that a step can give.",
    "Batch": "is how many requests were decoded at once for the speed-up.",
    "Draft": "is a chain of guesses or a tree of them; with auto, the speed-up is that of the engine's own choice.",
    "Loops": "are outputs that repeat themselves. The figures leave them out, unless every output is one.",
    "Identical": "counts the outputs that equal plain decoding in every token.",
}
COLUMNS = {"Run": "", "Acceptance length": ".2f", "Speed-up": TIMES, "Lossless": "", "95% from": ".2f", "to": ".2f"}
COLUMNS |= {"On training prompts": ".2f", "With hints": ".2f", "Speed-up with hints": TIMES}
CONTEXT = ("Target", "Drafter", "Block", "Batch", "Draft")
COUNTS = {"Prompts": ",", "Loops": ",", "Length with loops": ".2f", "Identical": ",", "Measured on": "", "Caution": ""}


def summary(runs: Sequence[Run]) -> Section:
    evaluated = [(run, run.evaluation) for run in runs if run.evaluation]
    if not evaluated:
        return Section("Summary")
    differing = unnamed_differences([run for run, _ in evaluated])
    shown, cautions, rows = differing[:MOST_SETTINGS], cautions_by_run(runs), []
    for index, (run, result) in enumerate(evaluated):
        seen, hints, batch = result.on_training_prompts, result.hints, result.speeds and result.speeds[0].batch_size
        row = [run.name, result.acceptance_length, result.speedup, verdict(result), *result.acceptance_interval]
        row += [own.acceptance_length if own else None for own in (seen, hints)]
        row += [hints.speeds[0].speedup if hints and hints.speeds else None]
        row += [result.target, method(run), result.block_size, batch or None, draft(result)]
        row += [setting.values[index] for setting in shown]
        row += [result.prompts, result.loops, result.acceptance_length_with_loops, result.identical]
        rows.append([*row, f"{result.device}, {result.dtype}", cautions.get(run.name)])
    columns = COLUMNS | dict.fromkeys([*CONTEXT, *(setting.key for setting in shown)], "") | COUNTS
    note = "Settings has all that differs between the runs." if len(differing) > len(shown) else ""
    context = (*CONTEXT, "Measured on")
    table = Table("Results", columns, rows, note, "Acceptance length", by_run=True, context=context, terms=TERMS)
    optional = "On training prompts", "With hints", "Speed-up with hints", "Caution"
    return Section("Summary", tables=[table.without_empty(*optional)])


def unnamed_differences(runs: Sequence[Run]) -> list[Setting]:
    """Those that have no column of their own. First come the few that tell apart runs which those columns do not."""
    differing = candidates(compare_settings(runs))
    first = telling(sorted(differing, key=lambda setting: setting.key not in NAMED))
    # Otherwise each key that only one method has would get a column.
    rest = [own for own in differing if own not in first and len(set(own.values) - {None}) > 1]
    return [setting for setting in first + rest if setting.key not in NAMED]


def verdict(result: Evaluation) -> str:
    if not all(difference.near_tie for difference in result.differences):
        return "NO"
    return "up to near-ties" if result.differences else "yes"


def draft(result: Evaluation) -> str:
    is_tree = result.draft == "tree" and result.drafts_per_step
    kind = f"tree of {result.drafts_per_step:.0f} drafts" if is_tree else result.draft
    aids = [name for name, is_on in (("lookup", result.lookup), ("recycling", result.recycle)) if is_on]
    return f"{kind}, with {' and '.join(aids)}" if aids else kind


def cautions_by_run(runs: Sequence[Run]) -> dict[str, str]:
    """About the speed-up of the first batch size."""
    results = {run.name: run.evaluation for run in runs if run.evaluation and run.evaluation.speeds}
    found = {}
    for name, result in results.items():
        found[name] = list(doubts(result, result.speeds[0], result.acceptance_length))
        alike = [other for other in results.values() if plain_job(other) == plain_job(result)]
        own, best = (max(one.speeds[0].plain.tokens_per_second for one in some) for some in ([result], alike))
        if own < SLOW * best:
            found[name].append(f"Plain decoding was far slower than the {best:,.0f} tokens/s of another run.")
    return {name: " ".join(sentences) for name, sentences in found.items() if sentences}


def plain_job(result: Evaluation) -> tuple[object, ...]:
    groups = (result.settings.get(group) for group in ("target", "data", "sampling"))
    return result.target, result.device, result.dtype, result.speeds[0].batch_size, *groups


def doubts(result: Evaluation, timing: Timing, length: float) -> Iterator[str]:
    """`length` is the acceptance length of all prompts, timed or not."""
    speedup = timing.speedup or 0
    if speedup > NOISE * (timing.acceptance_length or length):
        yield "A speed-up above the acceptance length points to a disturbed timing, as on a shared card."
    elif (timed := timing.acceptance_length) and (
        speedup > NOISE * length or is_untypical(timed, length, result.draft)
    ):
        kind = "easier" if timed > length else "harder"
        yield f"The timed prompts are {kind} than the rest: their acceptance length is {timed:.2f}."
    if timing.prompts < FEW_PROMPTS:
        yield f"Timed on only {timing.prompts} prompt{'s' * (timing.prompts != 1)}."
    if result.loops == result.prompts:
        yield "Every output is a loop, and loops are easy to draft."
