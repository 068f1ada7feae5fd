"""`specdec compare`: drafters by data sets by temperatures, as one table."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from specdec.commands.report import report_run
from specdec.comparison.cells import PLAIN_FOLDER, Cell, DataSet, Evaluations, plan_cells
from specdec.comparison.contenders import Contender, Trainings, naming, slug
from specdec.comparison.rows import MEAN, table_rows
from specdec.comparison.settings import CompareSettings
from specdec.comparison.tables import Table, as_csv, as_latex, as_markdown, paper_tables, print_table
from specdec.errors import SpecdecError, require
from specdec.evaluation.fidelity import check_original
from specdec.hardware import describe_device, release_memory
from specdec.jobs.evaluation import groups_to_leave_out
from specdec.jobs.training_job import TrainingJob
from specdec.keys import defaults
from specdec.storage.claim import claimed
from specdec.storage.files import write_json, write_text
from specdec.tracking import tracking

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
OUTPUTS = ("compare.json", "table.csv", "table.md", "table.tex", "responses.jsonl", f"{PLAIN_FOLDER}/")
OWN_FOLDERS = (PLAIN_FOLDER, "wandb", "features", "drafter", "checkpoints")


def main(settings: CompareSettings) -> Path:
    """Returns the path of compare.json."""
    require(
        int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ,
        "compare runs in one process: train on several GPUs with specdec train, and list the drafters' folders here.",
    )
    contenders = contenders_of(settings)
    with claimed(settings.out, *OUTPUTS):
        common = TrainingJob(settings)
        temperatures = settings.compare.temperatures or [common.params.temperature or 0.0]
        sets = check_entries(common, contenders, settings, temperatures)
        trainings = Trainings(common, contenders)
        trained = trainings.groups | groups_to_leave_out(common)
        for contender in contenders:
            trained.update(found.groups if not contender.trains and (found := contender.provenance()) else ())
        for data in sets:
            with naming(data.entry.label):
                data.choose(trained)

        trainings.run()
        release_memory(common.device)
        cells, evaluations = list[Cell](), Evaluations(common, sets)
        for _, planned in groupby(plan_cells(contenders, sets, temperatures), key=lambda cell: cell.contender.folder):
            evaluations.run(own := list(planned))
            cells += own
            # After each drafter, so that a command that is cut short leaves the table of those that it finished.
            table = write_tables(common.out, cells, describe(common, settings, contenders, sets, temperatures))
        print_table(table)
        log.info("Tables: %s, with table.md and table.tex beside it", common.out / "table.csv")
        with tracking(common.out, settings.wandb, settings.without_text()) as tracker:
            report_run(common.out, tracker)
    if failed := [cell for cell in cells if cell.errors]:
        first = f"{failed[0].contender.entry.label} on {failed[0].data.entry.label}: {failed[0].errors[0]}"
        raise SpecdecError(
            f"{len(failed)} of {len(cells)} cells failed, and the table has the rest. The first, {first}"
        )
    return common.out / "compare.json"


def contenders_of(settings: CompareSettings) -> list[Contender]:
    """The folder of `seed` has no suffix, so that more seeds can be added to a finished comparison."""
    seeds = settings.compare.seeds or [settings.seed]
    suffixes = {seed: "" if seed == settings.seed else f"-seed{seed}" for seed in seeds}
    contenders = [
        Contender(entry, seed, Path(settings.out, slug(entry.label) + suffixes[seed]))
        for entry in settings.drafters
        for seed in seeds
    ]
    require_distinct("compare.drafters", [(c.entry.label, c.folder.name) for c in contenders], OWN_FOLDERS)
    require_distinct("compare.data", [(entry.label, slug(entry.label)) for entry in settings.sets], [MEAN])
    return contenders


def require_distinct(key: str, named: Sequence[tuple[str, str]], reserved: Sequence[str]) -> None:
    """`named` are labels with their folders. Some file systems do not tell letter cases apart."""
    taken = set(reserved)
    for label, folder in named:
        require(folder.lower() not in taken, f"In {key}, the label {label} is taken: give that entry another label=.")
        taken.add(folder.lower())


def check_entries(
    common: TrainingJob, contenders: Sequence[Contender], settings: CompareSettings, temperatures: Sequence[float]
) -> list[DataSet]:
    check_original(common.frontend.config, settings.evaluate)
    for temperature in temperatures:
        with naming("compare.temperatures"):
            replace(common.params, temperature=temperature)
    for contender in {contender.entry.label: contender for contender in contenders}.values():
        with naming(contender.entry.label):
            contender.check(common)
    sets = []
    for entry in settings.sets:
        with naming(entry.label):
            sets.append(DataSet(entry, common))
    data, default = asdict(settings.data), defaults("data/default")
    is_default = all(data.get(key) == default.get(key) for key in ("path", "mix", "self_made"))
    if is_default and settings.compare.data and any(contender.trains for contender in contenders):
        log.warning("Drafters are trained on the prompts that ship with specdec, not on compare.data: see data.path=.")
    return sets


def describe(
    common: TrainingJob,
    settings: CompareSettings,
    contenders: Sequence[Contender],
    sets: Sequence[DataSet],
    temperatures: Sequence[float],
) -> dict[str, Any]:
    drafters = [
        {"label": entry.label, "name": entry.name, "keys": entry.keys}
        | {"runs": [c.folder.name for c in contenders if c.entry is entry and c.trains and not c.errors]}
        for entry in settings.drafters
    ]
    return {
        "format_version": FORMAT_VERSION,
        "target": settings.target.path,
        "device": describe_device(common.device),
        "dtype": str(common.decoding_dtype).removeprefix("torch."),
        "batch_size": settings.evaluate.batch_sizes[0],
        "temperatures": list(temperatures),
        "seeds": settings.compare.seeds or [settings.seed],
        "drafters": drafters,
        "data": [{"label": data.entry.label, "prompts": len(data.samples)} for data in sets],
    }


def write_tables(out: Path, cells: Sequence[Cell], content: dict[str, Any]) -> Table:
    """Returns the main one."""
    with_cells, means = table_rows(cells)
    rows = [row for row, _ in with_cells]
    content["rows"] = [
        asdict(row) | {"cells": [str(cell.folder.relative_to(out)) for cell in own if cell.result]}
        for row, own in with_cells
    ]
    write_json(out / "compare.json", content | {"means": [asdict(row) for row in means]})
    measured = "{target} in {dtype}, at batch {batch_size} on {device}.".format_map(content)
    tables = list(paper_tables(rows, means, measured))
    write_text(out / "table.csv", as_csv(rows))
    write_text(out / "table.md", as_markdown(tables))
    write_text(out / "table.tex", as_latex(tables))
    return tables[0]
