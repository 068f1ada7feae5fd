"""A comparison's table as CSV, Markdown and LaTeX. In each, a label is text and nothing more."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, fields
from html.entities import html5
from io import StringIO

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from specdec.report.formats import Row

LATEX_WORDS = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "|": "textbar"}
LATEX_WORDS |= {"<": "textless", ">": "textgreater"}
PLUS_MINUS, TIMES, MINUS = "\u00b1", "\u00d7", "\u2212"
# pdfLaTeX stops at these in text, and labels often name a Greek hyperparameter.
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi"
GREEK += " omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
LATEX_MATH = {html5[f"{name};"]: f"\\{name}" for name in (*GREEK.split(), "le", "ge", "approx")}
LATEX_MATH |= {PLUS_MINUS: r"\pm", TIMES: r"\times", MINUS: "-"}
AT_MOST_A_LINE = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


@dataclass
class Figure:
    text: str
    is_best: bool = False


@dataclass
class Table:
    caption: str
    groups: list[str]  # the sets, each over all of `columns`; or none
    columns: list[str]
    blocks: dict[str, list[tuple[str, list[Figure]]]]  # by title, each drafter's label and figures


def as_csv(rows: Sequence[Row]) -> str:
    def cell(value: object) -> object:
        """A spreadsheet would run such a text as a formula."""
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value) else value

    text = StringIO()
    csv.writer(text).writerows([[field.name for field in fields(Row)], *(map(cell, astuple(row)) for row in rows)])
    return text.getvalue()


def paper_tables(rows: Sequence[Row], means: Sequence[Row], measured: str) -> Iterator[Table]:
    """`measured` says on what."""
    sets = [*dict.fromkeys(row.data for row in rows), *(["Mean"] if means else [])]
    lines: dict[float, dict[str, list[Row]]] = {}
    for row in (*rows, *means):
        lines.setdefault(row.temperature, {}).setdefault(row.drafter, []).append(row)

    def blocks(figures: Callable[[Row, list[Row]], list[Figure]], skip: int = 0) -> dict:
        """`figures` gets a row, and every drafter's for the same set."""
        return {
            f"Temperature {temperature:g}": [
                (label, [x for row, *rivals in zip(own, *by_drafter.values()) for x in figures(row, rivals)])
                for label, own in list(by_drafter.items())[skip:]
            ]
            for temperature, by_drafter in lines.items()
        }

    seeds = f", pooled over {count} seeds" if (count := max(row.seeds or 1 for row in rows)) > 1 else ""
    timed = max(row.timed_prompts or 0 for row in rows)
    caption = f"Speed-up over plain decoding on up to {timed} prompts of each set, and acceptance length on all, "
    caption += f"with half of its 95% interval{seeds}. {measured}"
    yield Table(caption, sets, ["Speed-up", "Acceptance"], blocks(main_figures))
    if len(by_drafter := lines[rows[0].temperature]) > 1:
        caption = f"Acceptance length less that of {rows[0].drafter}, with the 95% interval over the same prompts."
        yield Table(caption, [], sets, blocks(difference_figures, skip=1))
    if any(row.loops for row in rows):
        caption = "Acceptance length with the responses that loop, which the other tables leave out, and their count."
        yield Table(caption, [], sets, blocks(loop_figures))
    if trained := [own[0] for own in by_drafter.values() if own[0].train_steps]:
        efforts = [(row.drafter, effort_figures(row)) for row in trained]
        yield Table("Training.", [], ["Steps", "Seconds", "Response tokens"], {"": efforts})


def main_figures(row: Row, rivals: list[Row]) -> list[Figure]:
    if row.acceptance_length is None or row.acceptance_low is None or row.acceptance_high is None:
        return [Figure("failed"), Figure("failed")]
    speedup, length = (
        len(rivals) > 1 and getattr(row, name) == max((getattr(x, name) or 0 for x in rivals if x.lossless), default=0)
        for name in ("speedup", "acceptance_length")
    )
    margin = (row.acceptance_high - row.acceptance_low) / 2
    speed = "not lossless" if not row.lossless else "-" if row.speedup is None else f"{row.speedup:.2f}{TIMES}"
    return [Figure(speed, speedup), Figure(f"{row.acceptance_length:.2f} {PLUS_MINUS} {margin:.2f}", length)]


def difference_figures(row: Row, _: list[Row]) -> list[Figure]:
    if row.difference is None:
        return [Figure("-")]
    return [Figure(f"{row.difference:+.2f} ({row.difference_low:+.2f} to {row.difference_high:+.2f})")]


def loop_figures(row: Row, _: list[Row]) -> list[Figure]:
    return [Figure("-" if row.loops is None else f"{row.acceptance_length_with_loops:.2f} ({row.loops})")]


def effort_figures(row: Row) -> list[Figure]:
    seconds = "-" if row.train_seconds is None else f"{row.train_seconds:,.1f}"
    return [Figure(f"{row.train_steps:,}"), Figure(seconds), Figure(f"{row.train_tokens:,}")]


def as_markdown(tables: Sequence[Table]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = []
    for table in tables:
        heads = [f"{group} {column.lower()}" for group in table.groups for column in table.columns] or table.columns
        lines += [markdown(table.caption), "", line(["Drafter", *map(markdown, heads)]), "|:--|" + "--:|" * len(heads)]
        for title, block in table.blocks.items():
            lines += [line([f"*{title}*", *[""] * len(heads)])] if title else []
            for label, figures in block:
                lines.append(line([markdown(label), *(f"**{x.text}**" if x.is_best else x.text for x in figures)]))
        lines.append("")
    return "\n".join(lines)


def markdown(text: str) -> str:
    return re.sub(r"[][\\`*_|<>&~$#!]", r"\\\g<0>", " ".join(text.split()))


def as_latex(tables: Sequence[Table]) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    def figure(x: Figure) -> str:
        text = latex(re.sub(r"-(?=\d)", MINUS, x.text))
        return rf"\textbf{{{text}}}" if x.is_best else text

    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        span, heads = len(table.columns), table.columns * (len(table.groups) or 1)
        lines += [r"\begin{table*}", r"\centering\small", rf"\caption{{{latex(table.caption)}}}"]
        lines += [AT_MOST_A_LINE + "{%", rf"\begin{{tabular}}{{l{'r' * len(heads)}}}", r"\toprule"]
        if table.groups:
            lines.append(line(["", *(rf"\multicolumn{{{span}}}{{c}}{{{latex(group)}}}" for group in table.groups)]))
            lines.append("".join(rf"\cmidrule(lr){{{at}-{at + span - 1}}}" for at in range(2, len(heads) + 2, span)))
        lines.append(line(["Drafter", *map(latex, heads)]))
        for title, block in table.blocks.items():
            lines.append(r"\midrule")
            lines += [line([rf"\multicolumn{{{len(heads) + 1}}}{{l}}{{\emph{{{title}}}}}"])] if title else []
            lines += [line([latex(label), *map(figure, figures)]) for label, figures in block]
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table*}", ""]
    return "\n".join(lines)


def latex(text: str) -> str:
    """At the start of a row, [ and * would be read as part of the line break before it."""
    signs = {sign: rf"\{word}{{}}" for sign, word in LATEX_WORDS.items()} | {sign: f"\\{sign}" for sign in "&%$#_{}"}
    signs |= {sign: f"{{{sign}}}" for sign in "[]*"} | {sign: f"${math}$" for sign, math in LATEX_MATH.items()}
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(str.maketrans(signs)))  # or -- would be a dash


def print_table(table: Table) -> None:
    """A line for each set, since a terminal has no room for them side by side."""
    shown, span = RichTable("", "Drafter", "Data", *table.columns, box=box.SIMPLE), len(table.columns)
    for title, block in table.blocks.items():
        for at, group in enumerate(table.groups):
            for label, figures in block:
                shown.add_row(title, label, group, *(figure.text for figure in figures[at * span : (at + 1) * span]))
                title = ""
            shown.add_section()
    Console(markup=False, highlight=False, emoji=False).print(shown)
