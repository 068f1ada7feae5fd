"""From runs to the report's tables and plots."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Literal

from specdec.report.comparison import Comparison, comparison_section
from specdec.report.formats import Bench, Effort, Evaluation
from specdec.report.quantization import quantization
from specdec.report.runs import Run
from specdec.report.summary import doubts, summary
from specdec.report.views import TIMES, Plot, Section, Series, Table

MOST_POINTS = 400
MOST_BARS = 4  # side by side
SIZES_APART = 1.5  # the least ratio of training tokens that is worth a plot
BETTER_BUY = (
    "is data if the drafter does clearly better on its training prompts, steps if it does about the same, and a dash "
    "if the prompts are too few to tell."
)
FORCED = "Measured with random weights and forced acceptance: it shows the engine's speed, and no drafter's quality."


def build_sections(runs: Sequence[Run], comparisons: Sequence[Comparison] = ()) -> list[Section]:
    results = {run.name: run.evaluation for run in runs if run.evaluation}
    benches = {run.name: run.bench for run in runs if run.bench}
    quantized = {run.name: run.quantization for run in runs if run.quantization}
    trained = [run.name for run in runs if run.metrics]
    laddered = [name for name, bench in benches.items() if bench.suites.ladder]

    def noting(section: Section, having: Collection[str], what: str, command: str) -> Section:
        if lacking := [run.name for run in runs if run.name not in having and run.family is None]:
            where = f" for {', '.join(lacking)}" if having else ""
            section.missing = f"No {what}{where}: specdec {command} writes that."
        return section

    sections = [
        comparison_section(comparisons, runs),
        noting(summary(runs), results, "eval.json", "evaluate"),
        acceptance(results),
        noting(training(runs), trained, "training steps in metrics.jsonl", "train"),
        data_or_steps(results),
        speed(results),
        noting(ladder(benches), laddered, "ladder in bench.json", "bench"),
        benchmarks(benches),
        noting(quantization(quantized), quantized, "quantization.json", "quantize"),
    ]
    return [section for section in sections if section.plots or section.tables or section.grids or section.missing]


def acceptance(results: dict[str, Evaluation]) -> Section:
    kept, given, lengths = [], [], []
    for name, result in results.items():
        reached = [1.0, *result.acceptance_by_position]  # the share of steps with at least 1, 2, ... tokens
        kept.append(Series(name, list(enumerate(reached[1:], 1))))
        given.append(Series(name, [(at, b / a) for at, (a, b) in enumerate(pairwise(reached), 1) if a]))
        lengths.append(Series(name, [(at, a - b) for at, (a, b) in enumerate(pairwise([*reached, 0.0]), 1)]))
    histogram: Literal["line", "bars"] = "bars" if len(results) <= MOST_BARS else "line"
    plots = [
        Plot("Steps that kept the draft", "position in the block", "share", kept, scale="share"),
        Plot("Kept, where all before it were", "position in the block", "share", given, scale="share"),
        Plot("Steps by length", "tokens in the step", "share", lengths, histogram, "share"),
    ]
    return Section("Acceptance", plots=plots if results else [])


def training(runs: Sequence[Run]) -> Section:
    curves: dict[str, dict[str, dict[float, float]]] = {}
    for run in runs:
        for row in run.metrics:
            for key, value in (row.model_extra or {}).items():
                if isinstance(value, int | float) and math.isfinite(value) and key != "seconds":
                    curves.setdefault(key, {}).setdefault(run.name, {})[row.step] = value
    plots = []
    for key in sorted(curves, key=lambda key: ("acceptance" not in key, "loss" not in key)):
        series = [Series(name, thinned(sorted(points.items()))) for name, points in curves[key].items()]
        falls_far = key.endswith(("loss", "norm")) and all(y > 0 for own in series for _, y in own.points)
        title = key.replace("_", " ").capitalize()
        plots.append(Plot(title, "step", key, series, scale="log" if falls_far else "linear"))
    note = "Where the acceptance on the training data is far above the summary's, the drafter needs more data."
    return Section("Training", note if plots else "", plots)


def thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return points[::-1][:: math.ceil(len(points) / MOST_POINTS)][::-1]  # from the end, to keep the last


def data_or_steps(results: dict[str, Evaluation]) -> Section:
    columns = {"Run": "", "Held out": ".2f", "On training prompts": ".2f", "Better buy": "", "95% from": ".2f"}
    columns |= {"to": ".2f", "Steps": ",", "Seconds": ",.0f", "Prompts": ",", "Tokens": ","}
    rows, curve = [], []
    for name, result in results.items():
        effort = result.effort or Effort()
        if seen := result.on_training_prompts:
            lengths = result.acceptance_length, seen.acceptance_length
            spent = effort.steps, effort.seconds, effort.prompts, effort.tokens
            rows.append([name, *lengths, seen.better_buy, *seen.acceptance_interval, *spent])
        if effort.tokens:
            curve.append(Series(name, [(effort.tokens, result.acceptance_length)], [result.acceptance_interval]))
    note = "The interval is that on training prompts. Steps, seconds, prompts and tokens are those of the training."
    table = Table("Acceptance length", columns, rows, note, by_run=True, terms={"Better buy": BETTER_BUY})
    plot = Plot("Held-out acceptance length", "tokens of training data", "tokens per step", curve, x_scale="log")
    sizes = [series.points[0][0] for series in curve]
    is_curve = sizes and max(sizes) >= SIZES_APART * min(sizes)
    return Section("Data or steps", plots=[plot] if is_curve else [], tables=[table] if rows else [])


def speed(results: dict[str, Evaluation]) -> Section:
    columns = {"Run": "", "Hints": "", "Batch": ",", "Prompts": ",", "Plain tokens/s": ",.1f"}
    columns |= {"Speculative tokens/s": ",.1f", "Speed-up": TIMES, "With prefill": TIMES, "Caution": ""}
    rows, note = [], "Tokens per second are per request, from its first token to its last."
    for name, result in results.items():
        for measured in (result, result.hints) if result.hints else (result,):
            for timing in measured.speeds:
                job = name, "with" if measured is result.hints else None, timing.batch_size, timing.prompts
                rates = timing.plain.tokens_per_second, timing.speculative.tokens_per_second
                caution = " ".join(doubts(result, timing, measured.acceptance_length))
                rows.append([*job, *rates, timing.speedup, timing.end_to_end_speedup, caution or None])
        if theirs := result.transformers_tokens_per_second:
            note += f" For {name}, transformers gave {theirs:,.1f} at batch 1."
    table = Table("Decoding", columns, rows, note, bar="Speed-up", by_run=True).without_empty("Hints", "Caution")
    return Section("Speed", tables=[table] if rows else [])


def ladder(benches: dict[str, Bench]) -> Section:
    columns, tables = {"Rung": "", "Tokens/s per user": ",.0f", "Step, ms": ".2f"}, []
    for name, bench in benches.items():
        for batch in sorted({rung.batch for rung in bench.suites.ladder}):
            rows = [[r.rung, r.tokens_per_second, r.step_ms] for r in bench.suites.ladder if r.batch == batch]
            title = f"{name}, batch {batch}, {bench.device} (random weights, forced acceptance)"
            tables.append(Table(title, columns, rows, bar="Tokens/s per user", run=name))
    return Section("Speed ladder", FORCED if tables else "", tables=tables)


def benchmarks(benches: dict[str, Bench]) -> Section:
    tables = []
    for name, bench in benches.items():
        for suite, rows in (bench.suites.model_extra or {}).items():
            if keys := list({key: None for row in rows for key in row}):
                columns = {key.replace("_", " "): "" for key in keys}
                cells = [[row.get(key) for key in keys] for row in rows]
                tables.append(Table(f"{name}, {suite}, {bench.device}", columns, cells, run=name))
    return Section(
        "Benchmarks", "Measured with random weights and inputs, and any drafting with forced acceptance.", tables=tables
    )
