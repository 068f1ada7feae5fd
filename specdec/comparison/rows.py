"""From the cells' outputs to the table's figures, with intervals and paired differences by resampling prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

from specdec.comparison.cells import Cell
from specdec.data.samples import digest
from specdec.evaluation.acceptance import RESAMPLES
from specdec.report.formats import Row

MEAN = "mean"
DRAWS_AT_ONCE = 100


@dataclass
class Resampled:
    """A row with its acceptance length in each resampling of the prompts, which all drafters share."""

    row: Row
    draws: np.ndarray | None = None  # [RESAMPLES]; None if a cell has no result

    def set_intervals(self, first: "Resampled") -> None:
        row, base = self.row, first.row.acceptance_length
        if self.draws is None or row.acceptance_length is None:
            return
        row.acceptance_low, row.acceptance_high = interval(self.draws)
        if first is not self and first.draws is not None and base is not None:
            row.difference = row.acceptance_length - base
            row.difference_low, row.difference_high = interval(self.draws - first.draws)


def interval(draws: np.ndarray) -> list[float]:
    """A resampling that holds only loops has no figure."""
    return np.nanquantile(draws, [0.025, 0.975]).tolist()


def pooled(cells: Sequence[Cell]) -> Resampled:
    """Of one drafter, set and temperature: all seeds' tokens over all seeds' steps."""
    first, results = cells[0], [cell.result for cell in cells if cell.result]
    row = Row(first.contender.entry.label, first.data.entry.label, first.temperature, seeds=len(cells))
    row.error = next((error for cell in cells for error in cell.errors), None)
    if efforts := [found.effort for cell in cells if (found := cell.contender.provenance()) and found.effort]:
        row.train_steps, row.train_tokens = (round(fmean(e[key] for e in efforts)) for key in ("steps", "tokens"))
        row.train_seconds = mean_of([effort["seconds"] for effort in efforts])
    if len(results) < len(cells):
        return Resampled(row)

    outputs = np.array([result["outputs"] for result in results])  # [seeds, prompts, (tokens, steps, is a loop)]
    counts = np.sum([without_loops(own) for own in outputs], axis=0)  # [prompts, 2]
    row.acceptance_length = float(counts[:, 0].sum() / counts[:, 1].sum())
    row.acceptance_length_with_loops = float(outputs[..., 0].sum() / outputs[..., 1].sum())
    if len(results) > 1:
        row.seed_deviation = stdev(result["acceptance_length"] for result in results)
    speeds = [result["speeds"][0] for result in results]
    row.speedup = mean_of([speed["speedup"] for speed in speeds])
    row.tokens_per_second = fmean(speed["speculative"]["tokens_per_second"] for speed in speeds)
    row.plain_tokens_per_second = fmean(speed["plain"]["tokens_per_second"] for speed in speeds)
    row.timed_prompts = speeds[0]["prompts"]
    row.timed_acceptance_length = mean_of([speed["acceptance_length"] for speed in speeds])
    row.prompts, row.loops = outputs.shape[1], int(outputs[..., 2].sum())
    row.lossless = all(result["lossless"] for result in results)
    return Resampled(row, resampled(counts, seed=int(digest(row.data), 16)))


def without_loops(outputs: np.ndarray) -> np.ndarray:
    """As in an evaluation, loops count only if there is nothing else."""
    counts = outputs[:, :2] * (1 - outputs[:, 2:])
    return counts if counts.any() else outputs[:, :2]


def resampled(counts: np.ndarray, seed: int) -> np.ndarray:
    """[RESAMPLES] from each prompt's tokens and steps, [prompts, 2]. The same seed draws the same prompts."""
    random, size = np.random.default_rng(seed), len(counts)
    draws = (random.integers(size, size=(DRAWS_AT_ONCE, size)) for _ in range(RESAMPLES // DRAWS_AT_ONCE))
    tokens, steps = np.concatenate([counts.T.take(draw, axis=1).sum(2) for draw in draws], axis=1)
    with np.errstate(invalid="ignore"):
        return tokens / steps


def mean_over_sets(parts: Sequence[Resampled]) -> Resampled:
    """Each set counts the same, whatever its size, and is resampled by itself."""
    rows, draws = [part.row for part in parts], [part.draws for part in parts if part.draws is not None]
    kept = ("drafter", "temperature", "seeds", "train_steps", "train_seconds", "train_tokens")
    mean = Row(data=MEAN, **{name: getattr(rows[0], name) for name in kept})
    mean.error = next((row.error for row in rows if row.error), None)
    if len(draws) < len(parts):
        return Resampled(mean)
    for name in ("acceptance_length", "acceptance_length_with_loops", "speedup"):
        setattr(mean, name, mean_of([getattr(row, name) for row in rows]))
    for name in ("prompts", "loops"):
        setattr(mean, name, sum(getattr(row, name) for row in rows))
    mean.lossless = all(row.lossless for row in rows)
    return Resampled(mean, np.mean(draws, axis=0))


def mean_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if len(known) == len(values) else None


def table_rows(cells: Sequence[Cell]) -> tuple[list[tuple[Row, list[Cell]]], list[Row]]:
    """The rows with their cells, and the means over the sets. They are in the order of temperature, drafter and set."""
    grouped: dict[float, dict[str, dict[str, list[Cell]]]] = {}
    for cell in cells:
        by_set = grouped.setdefault(cell.temperature, {}).setdefault(cell.contender.entry.label, {})
        by_set.setdefault(cell.data.entry.label, []).append(cell)
    rows, means = list[tuple[Row, list[Cell]]](), list[Row]()
    for by_drafter in grouped.values():
        firsts: list[Resampled] = []
        for by_set in by_drafter.values():
            parts = [pooled(seeds) for seeds in by_set.values()]
            rows += zip([part.row for part in parts], by_set.values(), strict=True)
            if len(parts) > 1:
                parts.append(mean_over_sets(parts))
                means.append(parts[-1].row)
            firsts = firsts or parts
            for part, first in zip(parts, firsts, strict=True):
                part.set_intervals(first)
    return rows, means
