"""A table of figures for the terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_rows(title: str, rows: list[dict[str, Any]]) -> None:
    columns = [
        Column(key.replace("_", " "), justify="left" if isinstance(value, str) else "right", overflow="fold")
        for key, value in rows[0].items()
    ]
    table = Table(*columns, title=title, box=box.SIMPLE, collapse_padding=True)
    for row in rows:
        table.add_row(*(format(value, {float: ",.2f", int: ","}.get(type(value), "")) for value in row.values()))
    Console(markup=False, highlight=False, emoji=False).print(table)
