"""Tables and plots as data, which the page draws and wandb is sent. They never hold a prompt or an output."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

TIMES = "{:.2f}\u00d7"  # the format of a speed-up


@dataclass
class Table:
    """A column named Caution is drawn as a mark on the row's speed-up, with its words below the table."""

    title: str
    columns: dict[str, str]  # each heading, and the format of the numbers under it
    rows: list[list[Any]]
    note: str = ""
    bar: str | None = None  # the heading of a column that is drawn as bars too
    by_run: bool = False  # each row begins with the name of its run
    run: str | None = None  # the run that all of it is about
    context: Collection[str] = ()  # the columns that are said once, above the table, if all rows agree in them
    terms: dict[str, str] = field(default_factory=dict)
    closed: bool = False  # until the reader opens it

    def column(self, heading: str) -> list[Any]:
        index = list(self.columns).index(heading)
        return [row[index] for row in self.rows]

    def without_empty(self, *headings: str) -> "Table":
        """Drops those of these columns in which no row has a value, and their terms."""
        for heading in headings:
            if all(value is None for value in self.column(heading)):
                index = list(self.columns).index(heading)
                self.rows = [row[:index] + row[index + 1 :] for row in self.rows]
                self.columns = {key: style for key, style in self.columns.items() if key != heading}
                self.terms = {key: meaning for key, meaning in self.terms.items() if key != heading}
        return self

    @property
    def worded(self) -> list[str]:
        """The columns that are not of numbers."""
        return [heading for heading in self.columns if any(isinstance(value, str) for value in self.column(heading))]

    @property
    def shared(self) -> dict[str, Any]:
        columns = {heading: self.column(heading) for heading in self.context if heading in self.columns}
        return {heading: values[0] for heading, values in columns.items() if len(set(values)) == 1}

    @property
    def cautions(self) -> dict[str, list[str]]:
        """The runs that each is about."""
        runs: dict[str, list[str]] = {}
        for row, caution in zip(self.rows, self.column("Caution") if "Caution" in self.columns else ()):
            if caution:
                runs.setdefault(caution, []).append(row[0])
        return runs


@dataclass
class Series:
    run: str
    points: list[tuple[float, float]]
    intervals: list[tuple[float | None, float | None]] | None = None  # of each point


@dataclass
class Plot:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    kind: Literal["line", "bars"] = "line"
    scale: Literal["linear", "log", "share"] = "linear"
    x_scale: Literal["linear", "log"] = "linear"
    x_names: list[str] | None = None  # of x = 0, 1, ...


@dataclass
class Cell:
    category: str
    mark: str
    detail: str


@dataclass
class Grid:
    """A table whose cells are a few categories, each drawn in a colour."""

    run: str
    title: str
    columns: list[str]
    rows: dict[str, list[Cell | None]]
    categories: list[str]
    note: str = ""


@dataclass
class Section:
    title: str
    note: str = ""
    plots: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    grids: list[Grid] = field(default_factory=list)
    missing: str = ""  # which runs lack its file

    @property
    def key(self) -> str:
        return self.title.lower().replace(" ", "-")

    @property
    def runs(self) -> list[str]:
        """Those that it shows."""
        names = [series.run for plot in self.plots for series in plot.series]
        names += [row[0] for table in self.tables if table.by_run for row in table.rows]
        return list(dict.fromkeys(names))
