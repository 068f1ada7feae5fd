"""What `specdec compare` wrote: its runs, and its table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from specdec.report.formats import Compared, ComparedRow
from specdec.report.runs import Run, read_file, read_run
from specdec.report.summary import TERMS, cautions_by_run
from specdec.report.views import TIMES, Plot, Section, Series, Table

DIFFERENCE = (
    "is acceptance length less that of the first drafter, on the same prompts. If its 95% interval, beside it, "
    "holds 0, these prompts do not tell the two apart."
)
FORMATS = {"temperature": "g", "difference": "+.2f", "difference_low": "+.2f", "difference_high": "+.2f"}


@dataclass
class Comparison:
    prefix: str  # of its runs' names, in a report that holds other folders too
    folder: Path
    result: Compared

    def drafter(self, label: str) -> str:
        return self.prefix + label

    def cell(self, row: ComparedRow) -> str:
        return f"{self.drafter(row.drafter)} / {row.data} / T={row.temperature:g}"

    def seeded(self, name: str, folders: list[str]) -> dict[str, str]:
        """The folder of each seed's run, by its name."""
        if len(folders) == 1:
            return {name: folders[0]}
        seeds = self.result.seeds if len(folders) == len(self.result.seeds) else range(len(folders))
        return {f"{name} / seed {seed}": folder for seed, folder in zip(seeds, folders)}

    def runs(self) -> Iterator[Run]:
        """Each drafter's trainings, then its evaluations."""
        for drafter in self.result.drafters:
            family = self.drafter(drafter.label)
            folders = self.seeded(family, drafter.runs)
            for row in self.result.rows:
                if row.drafter == drafter.label:
                    folders |= self.seeded(self.cell(row), row.cells)
            yield from (read_run(name, self.folder / folder, family) for name, folder in folders.items())

    def failures(self) -> list[str]:
        return [f"{self.cell(row)} failed: {row.error}" for row in self.result.rows if row.error]


def read_comparison(prefix: str, folder: Path) -> Comparison | None:
    result = read_file(folder / "compare.json", Compared)
    return Comparison(prefix, folder, result) if result else None


def comparison_section(comparisons: Sequence[Comparison], runs: Sequence[Run]) -> Section:
    section, cautions = Section("Comparison"), cautions_by_run(runs)
    for own in comparisons:
        for temperature in own.result.temperatures:
            section.tables.append(by_drafter(own, temperature, cautions))
            section.plots += bars(own, temperature)
        section.tables[-1].terms = {"Difference": DIFFERENCE, "Lossless": TERMS["Lossless"]}
        section.tables[-1].note = "The figures on the left are the means over the sets." if own.result.means else ""
        section.tables.append(every_row(own))
    return section


def by_drafter(own: Comparison, temperature: float, cautions: dict[str, str]) -> Table:
    result = own.result
    columns = {"Drafter": "", "Acceptance length": ".2f", "Speed-up": TIMES, "Lossless": "", "95% from": ".2f"}
    columns |= {"to": ".2f", "Difference": "+.2f", "Diff. from": "+.2f", "Diff. to": "+.2f"}
    for data in result.data if result.means else ():
        columns |= {f"{data.label}: acceptance": ".2f", f"{data.label}: speed-up": TIMES}
    context = {"Target": result.target, "Batch": result.batch_size, "Measured on": f"{result.device}, {result.dtype}"}
    rows = []
    for mean in (row for row in result.means or result.rows if row.temperature == temperature):
        sets = {row.data: row for row in result.rows if (row.drafter, row.temperature) == (mean.drafter, temperature)}
        row = [own.drafter(mean.drafter), mean.acceptance_length, mean.speedup, verdict(list(sets.values()))]
        row += [mean.acceptance_low, mean.acceptance_high, mean.difference, mean.difference_low, mean.difference_high]
        for data in result.data if result.means else ():
            row += [sets[data.label].acceptance_length, sets[data.label].speedup] if data.label in sets else [None] * 2
        doubted = any(name in cautions for cell in sets.values() for name in own.seeded(own.cell(cell), cell.cells))
        rows.append([*row, *context.values(), "The Summary gives cause to doubt a speed-up." if doubted else None])
    columns |= dict.fromkeys([*context, "Caution"], "")
    title = f"{own.prefix}Temperature {temperature:g}" + ("" if result.means else f", {result.data[0].label}")
    return Table(title, columns, rows, bar="Acceptance length", by_run=True, context=[*context]).without_empty(
        "Caution"
    )


def verdict(rows: list[ComparedRow]) -> str:
    if any(row.lossless is False and row.acceptance_length is not None for row in rows):
        return "NO"
    return "passed" if all(row.lossless for row in rows) else "not measured"


def bars(own: Comparison, temperature: float) -> list[Plot]:
    sets, lengths, speedups = [data.label for data in own.result.data], [], []
    for drafter in own.result.drafters:
        rows = [row for row in own.result.rows if (row.drafter, row.temperature) == (drafter.label, temperature)]
        name, rows = own.drafter(drafter.label), [row for row in rows if row.data in sets and row.acceptance_length]
        points = [(float(sets.index(row.data)), row.acceptance_length or 0) for row in rows]
        lengths.append(Series(name, points, [(row.acceptance_low, row.acceptance_high) for row in rows]))
        speedups.append(Series(name, [(sets.index(row.data), row.speedup) for row in rows if row.speedup]))
    return [
        Plot(f"{own.prefix}{title}, T={temperature:g}", "data", unit, series, "bars", x_names=sets)
        for title, unit, series in [("Acceptance length", "tokens per step", lengths), ("Speed-up", "times", speedups)]
    ]


def every_row(own: Comparison) -> Table:
    """table.csv, with `failed` for its errors: they may quote the data, and this table goes to wandb."""
    keys = [field.name for field in fields(ComparedRow) if field.name not in ("drafter", "error", "cells")]
    rows = [
        [own.drafter(row.drafter), *(getattr(row, key) for key in keys), bool(row.error)]
        for row in own.result.rows + own.result.means
    ]
    columns = {key: FORMATS.get(key, "") for key in ("drafter", *keys, "failed")}
    return Table(f"{own.prefix}Every row", columns, rows, by_run=True, closed=True)
