"""The quantization map, and what it cost."""

from collections import defaultdict

from specdec.report.formats import Layer, Quantization
from specdec.report.views import Cell, Grid, Plot, Section, Series, Table

BITS = {"bf16": "16", "fp8": "8", "nvfp4": "4"}
COLUMNS = {"Recipe": "", "Size": ".1%", "KL": ".5f", "Agreement": ".2%", "Text similarity": ".3f"}
NOTE = (
    "Size is the share of the linear layers' BF16 bytes. KL is in nats per token, from the original to the quantized "
    "target. Quantizing a target changes its output."
)


def quantization(results: dict[str, Quantization]) -> Section:
    section = Section("Quantization", NOTE if results else "")
    for name, result in results.items():
        section.grids.append(format_map(name, result))
        rows = [[c.name, c.size, c.kl, c.agreement, c.text_similarity, c.acceptance_length] for c in result.comparisons]
        if rows:
            columns = COLUMNS | {"Acceptance length": ".2f"}
            section.tables.append(Table(f"{name}, on held-out responses", columns, rows, bar="KL", run=name))
    curves = [Series(name, [(round(100 * p.size, 1), p.kl) for p in own.curve]) for name, own in results.items()]
    plots = [Plot("KL by budget", "size, %", "KL", curves)]
    for format in ("nvfp4", "fp8"):
        series = [Series(name, sensitivity_by_depth(own.layers, format)) for name, own in results.items()]
        plots.append(Plot(f"Sensitivity to {format}, summed by depth", "depth", "KL", series, "bars"))
    for plot in plots:
        plot.series = [series for series in plot.series if series.points]
    section.plots = [plot for plot in plots if plot.series]
    return section


def format_map(name: str, result: Quantization) -> Grid:
    depths = sorted({layer.index for layer in result.layers})
    rows: dict[str, list[Cell | None]] = defaultdict(lambda: [None] * len(depths))
    for layer in result.layers:
        measured = "".join(f"; KL {kl:.2g} in {format}" for format, kl in layer.sensitivity.items() if kl is not None)
        detail = f"{layer.kind} at depth {layer.index}: {layer.format}{measured}"
        rows[layer.kind][depths.index(layer.index)] = Cell(layer.format, BITS.get(layer.format, "?"), detail)
    categories = list(dict.fromkeys([*BITS, *(layer.format for layer in result.layers)]))
    title = f"{name}, bits by depth"
    note = f"{result.target} at a size of {result.size:.1%}."
    return Grid(name, title, [*map(str, depths)], dict(rows), categories, note)


def sensitivity_by_depth(layers: list[Layer], format: str) -> list[tuple[float, float]]:
    sums: dict[float, float] = defaultdict(float)
    for layer in layers:
        if (kl := layer.sensitivity.get(format)) is not None:
            sums[layer.index] += kl
    return sorted(sums.items())
