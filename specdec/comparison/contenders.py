"""The drafters of a comparison: their checks, and their training from one regeneration."""

import logging
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import torch

from specdec.comparison.settings import DRAFTERS_DATA_KEYS, Entry
from specdec.data.samples import digest
from specdec.drafters.checkpoint import Checkpoint, drafter_folder
from specdec.drafters.methods import is_trainable, read_checkpoint
from specdec.drafters.sources import Untrained, untrained_source
from specdec.errors import SpecdecError, first_line, require
from specdec.hardware import release_memory
from specdec.jobs.budget import state_budget
from specdec.jobs.examples import Responses, gather_examples, open_responses
from specdec.jobs.job import Job
from specdec.jobs.resuming import Provenance
from specdec.jobs.settings import Settings
from specdec.jobs.training import TRAINING_OUTPUTS, Plan, check_training, plan_training, track_training, train_drafter
from specdec.jobs.training_job import TrainingJob, with_defaults
from specdec.storage.claim import claimed
from specdec.targets.frontend import Frontend
from specdec.training.views import ExamplesView

log = logging.getLogger(__name__)

# A job's cached properties that depend on the keys of an entry
OF_THE_SETTINGS = ("engine", "parts", "own_samples", "method", "given_drafter")
LONGEST_SLUG = 50

AnyJob = TypeVar("AnyJob", bound=Job)


@dataclass
class Contender:
    """A drafter with one seed."""

    entry: Entry
    seed: int
    folder: Path
    errors: list[str] = field(default_factory=list)  # of its training

    @property
    def trains(self) -> bool:
        return is_trainable(self.entry.settings.drafter) and not self.entry.is_trained

    @property
    def path(self) -> str | Path | None:
        """Of its weights."""
        return self.folder / "drafter" if self.trains else self.entry.settings.drafter.path

    def provenance(self) -> Provenance | None:
        has_record = is_trainable(self.entry.settings.drafter) and not self.errors
        return Provenance.read(drafter_folder(str(self.path))) if has_record else None

    def read(self, frontend: Frontend) -> Checkpoint | Untrained:
        settings = self.entry.settings.drafter
        if is_trainable(settings):
            return read_checkpoint(str(self.path), frontend.config, settings)
        return untrained_source(settings, frontend)

    def job(self, common: TrainingJob, overwrite: bool = False) -> TrainingJob:
        own = self.entry.settings
        wandb = replace(own.wandb, name=None, group=own.wandb.group or own.wandb.name or common.out.name)
        data = replace(common.settings.data, **{key: getattr(own.data, key) for key in DRAFTERS_DATA_KEYS})
        job = varied(common, replace(own, out=str(self.folder), overwrite=overwrite, seed=self.seed, data=data))
        job.settings = replace(with_defaults(job, job.device.type == "cuda"), wandb=wandb)
        return job

    def check(self, common: TrainingJob) -> None:
        settings, config = self.entry.settings, common.frontend.config
        require(settings.drafter.kind != "none", "every drafter is set against plain decoding already: leave it out.")
        settings.engine.tree_sizes(config)
        if self.trains:
            job = self.job(common, settings.overwrite)
            job.check_page_keys()
            check_training(job)
        else:
            self.read(common.frontend)


def varied(job: AnyJob, settings: Settings) -> AnyJob:
    """With other settings, and with the same prompts, tokenizer and target."""
    other = copy(job)
    for name in OF_THE_SETTINGS + (() if settings.data == job.settings.data else ("split",)):
        vars(other).pop(name, None)
    other.settings, other.out = settings, Path(settings.out)
    return other


def slug(label: str) -> str:
    """A folder's name. It stays distinct where more than spaces had to go."""
    name = re.sub(r"[^A-Za-z0-9_=+-]+", "_", label)[:LONGEST_SLUG]
    return name if name == label.replace(" ", "_") else f"{name}-{digest(label)[:6]}"


@contextmanager
def naming(what: str) -> Iterator[None]:
    try:
        yield
    except SpecdecError as error:
        raise SpecdecError(f"{what}: {error}") from None


@contextmanager
def surviving(what: str, errors: list[str]) -> Iterator[None]:
    """Notes a failure and goes on, so that one drafter's fault does not lose the others."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, SpecdecError)
        errors.append(first_line(error) if is_explained else f"{type(error).__name__}: {first_line(error)}")
        log.error("%s failed: %s", what, errors[-1] if is_explained else traceback.format_exc())


class Trainings:
    def __init__(self, common: TrainingJob, contenders: Sequence[Contender]) -> None:
        """Only reads, and refuses what other settings have left."""
        self.common, self.groups = common, set[str]()
        self.waiting: list[tuple[Contender, TrainingJob, Plan]] = []
        if not (contenders := [contender for contender in contenders if contender.trains]):
            return
        common.split  # noqa: B018 - made before the jobs are copied, and so only once
        jobs = [contender.job(common) for contender in contenders]
        self.responses = open_responses(self.pool(jobs))
        for contender, job in zip(contenders, jobs, strict=True):
            with naming(contender.entry.label):
                job, plan = self.plan(contender, job, self.responses)
            provenance = plan.provenance if plan else contender.provenance()
            self.groups.update(provenance.groups if provenance else ())
            self.waiting += [(contender, job, plan)] if plan else []

    def plan(self, contender: Contender, job: TrainingJob, responses: Responses) -> tuple[TrainingJob, Plan | None]:
        """overwrite=true trains anew only the drafters whose settings or code have changed."""
        try:
            return job, plan_training(job, responses)
        except SpecdecError:
            if not self.common.settings.overwrite:
                raise
        job = contender.job(self.common, overwrite=True)
        return job, plan_training(job, responses)

    def pool(self, jobs: Sequence[TrainingJob]) -> TrainingJob:
        """A job whose training prompts are those of all the `jobs`."""
        train = replace(self.common.settings.train, keep_loops=any(job.settings.train.keep_loops for job in jobs))
        pool = varied(self.common, replace(self.common.settings, train=train))
        largest_first = sorted((job.parts[0] for job in jobs), key=len, reverse=True)
        pool.parts = list({sample.id: sample for samples in largest_first for sample in samples}.values()), []
        return pool

    def run(self) -> None:
        if not self.waiting:
            return
        jobs = [job for _, job, _ in self.waiting]
        pool, needed = self.pool(jobs), [job.settings.train.layers_to_read(job.method) for job in jobs]
        layers = sorted({layer for own in needed for layer in own})
        state_budget(pool, self.responses, jobs)
        del jobs
        pool.loaded = self.common.target(pool.training_dtype)
        examples = gather_examples(pool, self.responses, layers, checkpoints=None)
        numbers = {sample.id: number for number, sample in pool.own_samples.items()}
        answered = [*self.responses.values(), *pool.served.values()] if pool.settings.train.keep_loops else ()
        loops = {response.id for response in answered if response.finish_reason == "loop"}
        # Each drafter adds variants of the compiled functions, and past its limit torch would run them uncompiled.
        most_variants = torch._dynamo.config.recompile_limit * len(needed)
        for own_layers in needed:
            contender, job, plan = self.waiting.pop(0)  # its method holds tensors, which must go with it
            job.loaded = pool.loaded
            log.info("Training %s, in %s", contender.entry.label, job.out)
            with surviving(f"Training {contender.entry.label}", contender.errors):
                left_out = () if job.settings.train.keep_loops else loops
                own = {n: numbers[sample.id] for n, sample in job.own_samples.items() if sample.id not in left_out}
                view = ExamplesView(examples, own, [layers.index(layer) for layer in own_layers])
                require(view.sizes, "None of its responses has two tokens and no loop: raise data.max_train.")
                with (
                    claimed(job.out, *TRAINING_OUTPUTS),
                    track_training(job, plan) as tracker,
                    torch._dynamo.config.patch(recompile_limit=most_variants),
                ):
                    train_drafter(job, plan, tracker, view)
            del job, plan
            release_memory(pool.device)
