"""`specdec report`, and the report that ends a run."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, require
from specdec.keys import PathText, defaults
from specdec.report.comparison import Comparison, read_comparison
from specdec.report.document import render, save
from specdec.report.names import folder_names, shorten_sweeps
from specdec.report.notices import warnings_of
from specdec.report.outputs import pack_outputs
from specdec.report.page_images import PageImages
from specdec.report.runs import Run, find_runs, read_run
from specdec.report.sections import build_sections
from specdec.report.views import Section
from specdec.report.wandb_views import wandb_views
from specdec.tracking import Tracker

log = logging.getLogger(__name__)
DEFAULTS = defaults("report")


@dataclass
class Source:
    path: PathText | None = None


@dataclass
class ReportSettings:
    out: PathText
    runs: Any = None  # a folder or a list of them, which no type of a config's can say
    max_outputs: int = DEFAULTS["max_outputs"]
    max_tokens: int = DEFAULTS["max_tokens"]
    max_pages: int = DEFAULTS["max_pages"]
    data: Source = field(default_factory=Source)
    target: Source = field(default_factory=Source)

    def __post_init__(self) -> None:
        for key in ("max_outputs", "max_tokens", "max_pages"):
            require(getattr(self, key) >= 0, f"{key} is {getattr(self, key)}: give 0 or more.")
        if (path := self.data.path) is not None:
            require(Path(path).expanduser().exists(), f"{path} does not exist: point data.path= at the documents.")


def main(settings: ReportSettings) -> None:
    given = settings.runs if isinstance(settings.runs, list) else [settings.runs]
    write_report(find_runs([str(name) for name in given if name is not None] or [settings.out]), settings)


def report_run(out: Path, tracker: Tracker) -> None:
    """A stray file in the folder must not fail a run that has done its work."""
    try:
        sections = write_report([out], ReportSettings(str(out)))
    except SpecdecError as error:
        log.warning("No report was written. %s", error)
    else:
        if tracker.run:
            tracker.run.log(wandb_views(sections))


def read_folders(folders: list[Path]) -> tuple[list[Run], list[Comparison]]:
    runs: list[Run] = []
    comparisons = []
    for name, folder in zip(folder_names(folders), folders):
        run = read_run(name, folder)
        if comparison := read_comparison(f"{name}: " if len(folders) > 1 else "", folder):
            comparisons.append(comparison)
            runs += comparison.runs()
        if not comparison or run.evaluation or run.metrics or run.bench or run.quantization:  # a folder may be both
            runs.append(run)
    shorten_sweeps(runs)
    return runs, comparisons


def write_report(folders: list[Path], settings: ReportSettings) -> list[Section]:
    (runs, comparisons), path = read_folders(folders), Path(settings.out) / "report.html"
    sections, images = build_sections(runs, comparisons), PageImages(settings.max_pages, settings.data.path)
    outputs, notices = pack_outputs(runs, settings.max_outputs, settings.max_tokens, images, settings.target.path)
    for notice in notices:
        log.warning("%s", notice)
    warnings = [line for own in comparisons for line in own.failures()]
    warnings += [line for run in runs for line in warnings_of(run)]
    title = folders[0].resolve().name if len(folders) == 1 else f"{len(runs)} runs"
    save(path, render(title, runs, sections, outputs, warnings + notices))
    log.info("Report: %s (%.1f MB)", path, path.stat().st_size / 1e6)
    return sections
