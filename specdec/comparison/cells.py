"""The data sets of a comparison, and the evaluation of each drafter on each."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

from specdec.comparison.contenders import Contender, slug, surviving, varied
from specdec.comparison.settings import DRAFTERS_ENGINE_KEYS, HELD_OUT, Entry
from specdec.data.samples import Sample, digest
from specdec.data.split import select_samples
from specdec.drafters.checkpoint import Checkpoint, drafter_folder
from specdec.drafters.code import code_fingerprint
from specdec.drafters.methods import is_trainable
from specdec.drafters.sources import Untrained
from specdec.errors import require
from specdec.evaluation.acceptance import FEWEST_PROMPTS
from specdec.evaluation.shared import DRAFTED, Kept, Shared
from specdec.evaluation.stored_mode import exact_as_begun
from specdec.evaluation.summary import require_lossless, timing_doubt
from specdec.jobs.evaluation import measure_drafter
from specdec.jobs.job import Job
from specdec.jobs.resuming import evaluation_settings, model_fingerprint
from specdec.jobs.settings import DataSettings, Settings
from specdec.jobs.sources import is_self_made
from specdec.jobs.training_job import TrainingJob
from specdec.storage.files import read_json, write_text, writing
from specdec.storage.journal import Stages
from specdec.targets.frontend import EncodedPrompt

log = logging.getLogger(__name__)

PLAIN_FOLDER = "plain-decoding"


class DataSet:
    def __init__(self, entry: Entry, common: TrainingJob) -> None:
        self.entry, self.common, self.is_held_out = entry, common, entry.name == HELD_OUT
        self.job = common if self.is_held_out else Job(with_own_file(entry, common.settings.data), common.frontend)
        self.samples: list[Sample] = []

    def choose(self, trained: set[str]) -> None:
        """Its prompts, none of which is in the `trained` groups."""
        data = self.entry.settings.data
        if self.is_held_out:
            offered = self.common.split[1]
            self.job = varied(self.common, self.entry.settings)
            self.job.params = self.job.sampling_params()
            self.job.check_page_keys()
        else:
            self.job.loaded = self.common.loaded  # if the target writes these prompts, one copy of it will do
            offered = select_samples(self.job.samples, data.held_out_documents, data.excluded_documents)
            self.job.loaded = None
        unseen = [sample for sample in offered if sample.group not in trained]
        require(unseen, "a compared drafter is trained on each of these prompts: evaluate on others.")
        self.samples = self.job.to_evaluate(unseen)
        seen = f", with {count} left out that a drafter is trained on" if (count := len(offered) - len(unseen)) else ""
        log.info("%s: %d of %d prompts%s", self.entry.label, len(self.samples), len(offered), seen)
        if len(self.samples) < FEWEST_PROMPTS:
            log.warning("%s has too few prompts for its intervals to mean anything.", self.entry.label)

    def max_len(self) -> int:
        """Beside held-out prompts, some training prompts are decoded."""
        return self.job.engine_for(self.job.samples if self.is_held_out else self.samples).max_len or 0

    @cached_property
    def encoded(self) -> list[tuple[Sample, EncodedPrompt]]:
        encoded = list(self.job.encode(self.samples, self.job.settings.hints))
        require(encoded, "None of the prompts to evaluate on could be read: see the lines above.")
        return encoded


def with_own_file(entry: Entry, training: DataSettings) -> Settings:
    """Prompts that the target writes for a set must not take the place of those that it wrote for training."""
    settings, data = entry.settings, entry.settings.data
    if not is_self_made(data) or data.self_file:
        return settings
    # Where rounding made one differ from its twin, it would pass for a prompt that no drafter has seen.
    are_twins = is_self_made(training) and (data.self_seed, data.topics) == (training.self_seed, training.topics)
    require(not are_twins, "these would be the training prompts again: give the entry another data.self_seed.")
    path = Path(settings.out, f"self_prompts.{slug(entry.label)}.jsonl")
    return replace(settings, data=replace(data, self_file=str(path)))


@dataclass
class Cell:
    """One drafter with one seed, on one set at one temperature."""

    contender: Contender
    data: DataSet
    temperature: float
    folder: Path
    errors: list[str] = field(default_factory=list)
    result: dict[str, Any] | None = None  # eval.json, with no more of each output than the table needs

    def job(self) -> Job:
        own, common = self.contender.entry.settings, self.data.job.settings
        engine = replace(common.engine, **{key: getattr(own.engine, key) for key in DRAFTERS_ENGINE_KEYS})
        job = varied(self.data.job, replace(common, out=str(self.folder), drafter=own.drafter, engine=engine))
        job.params = replace(job.params, temperature=self.temperature, seed=self.contender.seed)
        return job


def plan_cells(contenders: Sequence[Contender], sets: Sequence[DataSet], temperatures: Sequence[float]) -> list[Cell]:
    """Greedy decoding with a drafter that is not trained here is the same for every seed, and is measured once."""
    firsts = {contender.entry.label: contender for contender in reversed(contenders)}
    return [
        Cell(contender, data, temperature, contender.folder / f"{slug(data.entry.label)}-t{temperature:g}")
        for contender in contenders
        for data in sets
        for temperature in temperatures
        if temperature or contender.trains or contender is firsts[contender.entry.label]
    ]


class Evaluations:
    def __init__(self, common: TrainingJob, sets: Sequence[DataSet]) -> None:
        self.common = common
        # The same sizes for every set, so that they can share engines and their graphs.
        self.max_len = max(data.max_len() for data in sets)
        self.max_batch = min(common.settings.engine.max_batch, max(len(data.samples) for data in sets))
        self.kept: Kept | None = None
        self.drafter: Checkpoint | Untrained | None = None

    def run(self, cells: Sequence[Cell]) -> None:
        """The cells of one contender."""
        for cell in cells:
            entry, start = cell.contender.entry, perf_counter()
            # A user's drafter may learn as it drafts, and must not bring that along from another cell.
            if cell is cells[0] or entry.settings.drafter.code:
                self.forget_drafter()
            what = f"{entry.label} on {cell.data.entry.label} at temperature {cell.temperature:g}"
            cell.errors += cell.contender.errors
            if cell.errors:
                continue
            with surviving(what, cell.errors):
                cell.result = result = self.evaluate(cell)
                figures = result["acceptance_length"], result["speedup"] or 0, perf_counter() - start
                log.info("%s: acceptance length %.2f, speed-up %.2fx (%.1f s)", what, *figures)
                if doubt := timing_doubt(result):
                    log.warning("%s", doubt)
                require_lossless(result)
            if cell.errors and self.kept:
                self.kept.forget()  # an engine may have stopped within a step

    def forget_drafter(self) -> None:
        self.drafter = None
        if self.kept:
            self.kept.forget(DRAFTED)

    def evaluate(self, cell: Cell) -> dict[str, Any]:
        job, path = cell.job(), cell.folder / "eval.json"
        made_with = cell_settings(job, cell)
        result = read_json(path) if path.exists() else {}
        if result.get("fingerprint") != digest(made_with):
            stages = Stages(cell.folder / "eval.partial.jsonl", made_with, overwrite=True)
            result = self.measure(cell, job, stages) | {"fingerprint": digest(made_with)}
            write_text(path, json.dumps(result, ensure_ascii=False) + "\n")  # with indents it takes ten times as long
            stages.remove()
        outputs = [(sum(row["step_lengths"]), len(row["step_lengths"]), row["loop"]) for row in result["outputs"]]
        return result | {"outputs": outputs}

    def measure(self, cell: Cell, job: Job, stages: Stages) -> dict[str, Any]:
        with writing(cell.folder):
            cell.folder.mkdir(parents=True, exist_ok=True)
        job.loaded = self.common.target(job.decoding_dtype)
        self.kept = self.kept or Kept(job.device)
        self.drafter = self.drafter or cell.contender.read(job.frontend)
        engine = replace(job.settings.engine, max_len=self.max_len, max_batch=self.max_batch)
        plain = self.plain_stages(cell, job)
        engine, shared = exact_as_begun(engine, job.loaded, plain, stages), Shared(plain.recall, self.kept.recall)
        trained_on = cell.contender.job(self.common).parts[0] if cell.data.is_held_out and cell.contender.trains else ()
        return measure_drafter(job, self.drafter, cell.data.encoded, engine, stages, trained_on, shared)

    def plain_stages(self, cell: Cell, job: Job) -> Stages:
        """A journal is named by what it depends on, so that every drafter finds the same one."""
        made_with = evaluation_settings(job, cell.data.samples, None)
        del made_with["drafter"], made_with["drafter_fingerprint"]
        made_with["engine"] |= dict.fromkeys(DRAFTERS_ENGINE_KEYS)
        return Stages(self.common.out / PLAIN_FOLDER / f"{digest(made_with)}.jsonl", made_with, is_quiet=True)


def cell_settings(job: Job, cell: Cell) -> dict[str, Any]:
    """All that its figures depend on."""
    path, code = cell.contender.path, job.settings.drafter.code
    made_with = evaluation_settings(job, cell.data.samples, None if code else path) | {"timed": "typical prompts"}
    if code:  # where `evaluate` would always measure again
        folder = drafter_folder(path) if path and is_trainable(job.settings.drafter) else None
        weights = folder and model_fingerprint(folder, folder)
        made_with["drafter_fingerprint"] = [code_fingerprint(code, "drafter.code"), weights]
    return made_with
