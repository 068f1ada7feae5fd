import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

# A notebook gets plain lines, on stdout, which it does not paint red. rich's bars would need ipywidgets there.
WHERE: dict[str, Any] = {"force_jupyter": False, "force_terminal": False} if Console().is_jupyter else {"stderr": True}
# Paths and model output pass through here, and must never be read as markup.
console = Console(**WHERE, markup=False, highlight=False, emoji=False)

SECONDS_BETWEEN_LOG_LINES = 20


@contextmanager
def progress_bar(label: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Yields `advance(note)`. Where there is no terminal to redraw, a line is printed now and then."""
    columns = TextColumn(label, markup=False), BarColumn(14), MofNCompleteColumn(), TimeElapsedColumn()
    note_column = TextColumn("{task.fields[note]}", markup=False)
    with Progress(
        *columns, TimeRemainingColumn(), note_column, console=console, refresh_per_second=2, speed_estimate_period=3600
    ) as bar:
        task = bar.add_task(label, total=total, completed=done, note="")
        printed = monotonic()

        def advance(note: str) -> None:
            nonlocal printed
            bar.update(task, advance=1, note=note)
            is_due = monotonic() - printed > SECONDS_BETWEEN_LOG_LINES
            if is_due and not console.is_terminal and not bar.finished:  # rich prints the last line itself
                console.print(bar.get_renderable())
                printed = monotonic()

        yield advance


class ConsoleHandler(logging.Handler):
    """Prints log lines above a running bar, where another stream would tear it."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), soft_wrap=True)


def log_to_console(level: int = logging.INFO) -> None:
    logger = logging.getLogger("specdec")
    logger.handlers, logger.propagate = [ConsoleHandler()], False
    logger.setLevel(level)
