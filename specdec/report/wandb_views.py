"""The page's tables and plots in wandb's types."""

import json
import re
from collections.abc import Sequence
from typing import Any

from specdec.report.views import Section


def wandb_views(sections: Sequence[Section]) -> dict[str, Any]:
    """Of one run, or the tables of a comparison. Training curves are in wandb already, step by step."""
    import wandb

    views: dict[str, Any] = {}
    for section in [section for section in sections if section.title == "Comparison"] or sections:
        for plot in section.plots if section.title not in ("Training", "Comparison") else ():
            points = wandb.Table([plot.x_label, plot.y_label], [list(point) for point in plot.series[0].points])
            draw = wandb.plot.bar if plot.kind == "bars" else wandb.plot.line
            views[key_of(section, plot.title)] = draw(points, plot.x_label, plot.y_label, title=plot.title)
        for table in section.tables:
            rows = [[json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row] for row in table.rows]
            views[key_of(section, table.title)] = wandb.Table([*table.columns], rows, allow_mixed_types=True)
        for grid in section.grids:
            rows = [[name, *(cell and cell.category for cell in cells)] for name, cells in grid.rows.items()]
            views[key_of(section, grid.title)] = wandb.Table(["kind", *grid.columns], rows)
    return views


def key_of(section: Section, title: str) -> str:
    """wandb makes file and artifact names of it, which are short and plain. A title's end is what sets it apart."""
    return f"{section.key}/{re.sub('[^a-z0-9]+', '_', title.lower())[-80:].strip('_')}"
