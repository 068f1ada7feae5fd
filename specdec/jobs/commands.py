"""The commands. Each claims its `out` and makes all its checks before any long work."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from specdec.data.split import select_samples
from specdec.engine.engine import Engine
from specdec.errors import require
from specdec.evaluation.summary import require_lossless
from specdec.jobs.drafters import DrafterSource
from specdec.jobs.evaluation import (
    beside_trained,
    choose_drafter,
    evaluate_drafter,
    groups_to_leave_out,
    unseen_samples,
)
from specdec.jobs.examples import answer_prompts, response_file
from specdec.jobs.generation import Generations, print_response
from specdec.jobs.job import Job
from specdec.jobs.original import check_original
from specdec.jobs.report import report_run
from specdec.jobs.settings import Settings
from specdec.jobs.tracking import tracking
from specdec.jobs.training import plan_training, track_training, train_drafter
from specdec.jobs.training_job import TrainingJob
from specdec.storage.claim import claimed

log = logging.getLogger(__name__)

TRAINING_OUTPUTS = ("responses.jsonl", "metrics.jsonl", "checkpoints/", "drafter/")
EVALUATION_OUTPUTS = ("eval.json",)


def claimed_for_ranks(out: str, *outputs: str) -> AbstractContextManager[None]:
    """The first rank of a launch claims for all. The others write nothing until they have met it."""
    is_first = "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
    return claimed(out, *outputs) if is_first else nullcontext()


def run(settings: Settings) -> None:
    with claimed_for_ranks(settings.out, *TRAINING_OUTPUTS, *EVALUATION_OUTPUTS):
        job = TrainingJob(settings)
        check_original(job)
        groups_to_leave_out(job)
        plan, folder = plan_training(job), job.out / "drafter"
        with track_training(job, plan) as tracker:
            if plan is not None:
                train_drafter(job, plan, tracker)
            if not job.ranks.is_main:
                return
            result = evaluate_drafter(job, DrafterSource.of(job.read_drafter(folder)), unseen_samples(job, folder))
            tracker.log_evaluation(result)
            report_run(job.out, tracker)
    require_lossless(result)


def regenerate(settings: Settings) -> None:
    require(settings.train.responses != "given", "train.responses=given leaves nothing to regenerate: just train.")
    with claimed_for_ranks(settings.out, "responses.jsonl"):
        job = TrainingJob(settings)
        answer_prompts(job, response_file(job))


def train(settings: Settings) -> None:
    with claimed_for_ranks(settings.out, *TRAINING_OUTPUTS):
        job = TrainingJob(settings)
        if (plan := plan_training(job)) is not None:
            with track_training(job, plan) as tracker:
                train_drafter(job, plan, tracker)


def evaluate(settings: Settings) -> None:
    require(settings.drafter.kind != "none", "drafter=none leaves nothing to evaluate: give drafter.path=<folder>.")
    settings = beside_trained(settings)
    with claimed(settings.out, *EVALUATION_OUTPUTS):
        job = Job(settings)
        drafter, samples = choose_drafter(job)
        check_original(job)
        with tracking(settings) as tracker:
            result = evaluate_drafter(job, drafter, samples)
            tracker.log_evaluation(result)
            report_run(job.out, tracker)
    require_lossless(result)


def generate(settings: Settings) -> None:
    require(
        settings.prompt or settings.data.path, "There is nothing to decode: give prompt=<text> or data.path=<file>."
    )
    if settings.prompt is not None:
        job = Job(settings)
        print_response(job, generation_engine(job))
        return
    with claimed(settings.out, "generations.jsonl", "pages/"):
        job = Job(settings)
        kept = {sample.group for sample in select_samples(job.samples, (), settings.data.excluded_documents)}
        job.samples = [sample for sample in job.samples if sample.group in kept]
        generations = Generations(job)
        if generations.is_complete:
            log.info("%s is complete already, with these settings. overwrite=true decodes it again.", generations.path)
        else:
            generations.write(generation_engine(job))


def generation_engine(job: Job) -> Engine:
    drafter = job.new_drafter()
    job.engine.check_drafter(drafter)
    sized = replace(job.engine, max_batch=min(job.engine.max_batch, len(job.samples)))
    if job.settings.hints and job.has_pages:
        sized = sized.taking_hints(job.frontend.config, drafter)
    return Engine(job.target(job.decoding_dtype), drafter, sized)
