"""The stage that makes a drafter."""

import logging
import math
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from specdec.data.samples import Sample, digest
from specdec.drafters.checkpoint import drafter_folder
from specdec.drafters.code import code_fingerprint
from specdec.errors import SpecdecError, require
from specdec.jobs.examples import Responses, gather_examples, open_responses
from specdec.jobs.resuming import Provenance, model_fingerprint
from specdec.jobs.training_job import TrainingJob
from specdec.jobs.validation import Validation
from specdec.storage.files import first_difference, replacing_folder, require_room
from specdec.tracking import Tracker, tracking
from specdec.training.batches import batch_tokens
from specdec.training.checkpoints import Checkpoints
from specdec.training.examples import Examples
from specdec.training.loop import Figures, Loop
from specdec.training.objective import new_objective
from specdec.training.ranks import launched_with
from specdec.training.settings import PLAIN_OBJECTIVE, TrainSettings
from specdec.training.trainer import Trainer
from specdec.training.zero import zero_config

log = logging.getLogger(__name__)

TRAINING_OUTPUTS = ("responses.jsonl", "metrics.jsonl", "checkpoints/", "drafter/")
MOST_ANCHORS_PER_PAGE = 3500  # five times what the document recipe draws
# These keys change where and when the work is done, and the weights by rounding at most.
INCIDENTAL = ("log_every", "checkpoint_seconds", "features", "features_dir", "activation_checkpointing")
INCIDENTAL_GIVEN_THE_REST = ("accumulation", "validate_every", "validation_prompts")  # see the lanes and the data
# What a training.json that lacks these keys was trained with.
UNSTATED = {"responses": "regenerate", "loss": "cross_entropy", "decay_gamma": None, "selector_weight": 1.0}
UNSTATED |= {"codebooks": "derived", "batches_per_step": 1, "seconds": None, "keep_loops": False}
UNSTATED |= {"even_anchors": False, "feature_loss": 0.0}


@dataclass
class Plan:
    provenance: Provenance
    responses: Responses
    checkpoints: Checkpoints


def training_settings(job: TrainingJob) -> dict[str, Any]:
    """All that the trained weights depend on."""
    settings, samples = job.settings, job.parts[0]
    start = drafter_folder(settings.drafter.path) if settings.drafter.path else None  # it may be trained again
    train = {k: v for k, v in asdict(settings.train).items() if k not in INCIDENTAL + INCIDENTAL_GIVEN_THE_REST}
    code = {"drafter.code": settings.drafter.code, "train.loss": ":" in settings.train.loss and settings.train.loss}
    return job.response_settings | {
        "seed": settings.seed,
        "drafter": asdict(settings.drafter),
        "start_fingerprint": start and model_fingerprint(start, start),
        "train": train | {"batches_per_step": job.ranks.count * settings.train.accumulation},
        "code_fingerprint": [code_fingerprint(name, key) for key, name in code.items() if name],
        "data_fingerprint": digest([content_fingerprint(job, sample) for sample in samples]),
    }


def content_fingerprint(job: TrainingJob, sample: Sample) -> str:
    """Of its prompt, and of its response if that comes with the data."""
    if job.settings.train.responses == "given":
        return digest([sample.id, sample.response()])
    return digest([sample.id, job.served[sample.id].token_ids]) if sample.id in job.served else sample.id


def check_training(job: TrainingJob) -> None:
    """As far as can be told without the prompts."""
    settings = job.settings
    settings.train.layers_to_read(job.method)  # a method checks itself as it is made
    require(
        job.method._feature_loss_class or not settings.train.feature_loss,
        f"train.feature_loss is for DFlash, DFlash2 and DSpark, and not for {type(job.method).__name__}: set it to 0.",
    )
    require(job.device.type == "cuda" or not settings.train.compile, "train.compile=true needs a GPU: set it to false.")
    require(
        not (settings.train.compile and settings.train.sample_after),
        "train.sample_after changes a step's shapes, which a CUDA graph cannot: set it to 0, or train.compile=false.",
    )
    if launched_with("DEEPSPEED"):
        zero_config(settings.train)


def plan_training(job: TrainingJob, responses: Responses | None = None) -> Plan | None:
    """None if the run's folder holds already just what training would make. `responses` are shared with other runs."""
    check_training(job)
    if (start := job.given_drafter) and start.block_size != job.method.block_size:
        log.warning("Training goes on with drafter.block_size=%d, not %d.", job.method.block_size, start.block_size)
    settings, folder, made_with = job.settings, job.out / "drafter", training_settings(job)
    if folder.exists() and not settings.overwrite:
        if stored := Provenance.read(folder):
            stored.made_with["train"] = UNSTATED | stored.made_with.get("train", {})
        if difference := first_difference(stored.made_with, made_with) if stored else "another tool":
            if difference.startswith("code_fingerprint"):
                difference += " (your code was edited; `evaluate` runs it on these weights)"
            raise SpecdecError(f"{folder} was trained with {difference}: choose another out=, or overwrite=true.")
        log.info("%s is trained already, with these settings", folder)
        return None
    warn_of_few_pages(job)
    earlier = Provenance.read(drafter_folder(settings.drafter.path)) if settings.drafter.path else None
    groups = sorted({sample.group for sample in job.split[0]}.union(earlier.groups if earlier else ()))
    checkpoints = Checkpoints(job.out / "checkpoints", made_with, settings.overwrite)
    return Plan(Provenance(made_with, groups), open_responses(job) if responses is None else responses, checkpoints)


def warn_of_few_pages(job: TrainingJob) -> None:
    """A recipe is sized for thousands, and most people first try it on what they have at hand."""
    train, pages = job.settings.train, len(job.parts[0])
    most = max(1, pages * MOST_ANCHORS_PER_PAGE // (train.anchors * train.accumulation * job.ranks.count))
    if job.has_pages and train.seconds is None and train.steps > most:
        head = ", with drafter.full_head=false" if job.settings.drafter.full_head else ""
        log.warning(
            f"Training pages: {pages:,}. That is few for train.steps={train.steps}, so the drafter may learn them by "
            f"heart and draft new pages poorly. Give more pages, or train.steps={most} at most{head}."
        )


def track_training(job: TrainingJob, plan: Plan | None) -> AbstractContextManager[Tracker]:
    wandb = job.settings.wandb if job.ranks.is_main else replace(job.settings.wandb, mode="disabled")
    return tracking(job.out, wandb, job.settings.without_text(), resumes=plan is None or plan.checkpoints.resumes)


def train_drafter(job: TrainingJob, plan: Plan, tracker: Tracker, examples: Examples | None = None) -> None:
    """`examples` are given where several drafters share them."""
    settings, ranks, checkpoints = job.settings, job.ranks, plan.checkpoints
    with ranks.main_first():
        if ranks.is_main:
            checkpoints.begin()
        resumed = checkpoints.latest()
    log.info("Training with %s", " ".join(f"train.{key}={getattr(settings.train, key)}" for key in PLAIN_OBJECTIVE))
    validation = Validation(job) if job.parts[1] and ranks.is_main else None
    examples = examples or gather_examples(job, plan.responses, settings.train.layers_to_read(job.method), checkpoints)
    warn_of_few_steps(settings.train, examples)

    torch.manual_seed(settings.seed)
    target = job.target(job.training_dtype)
    objective = new_objective(job.method, target, examples, settings.train, ranks)
    if ranks.is_main:
        require_room(job.out, sum(x.nbytes for x in objective.checkpoint(target.dtype).tensors.values()), "The drafter")
    trainer = Trainer(objective, settings.train, examples, settings.seed, ranks, resumed)
    loop = Loop(trainer, checkpoints, resumed)
    del resumed
    if trainer.step:
        log.info("Going on from step %d", trainer.step)
    if ranks.is_main:
        tracker.start_training(trainer.step)

    def validate() -> Figures:
        drafter = trainer.drafter(settings.drafter.full_head)
        return validation(drafter) if validation and drafter else {}

    loop.run(tracker.log_training if ranks.is_main else lambda _: None, validate)
    plan.provenance.effort = effort_of(loop, examples)
    if drafter := trainer.drafter(settings.drafter.full_head):
        with replacing_folder(job.out / "drafter") as folder:
            drafter.save(folder)
            plan.provenance.save(folder)
        checkpoints.finish()
        log.info("Saved the drafter in %s", job.out / "drafter")
    ranks.wait()


def warn_of_few_steps(train: TrainSettings, examples: Examples) -> None:
    sizes = examples.sizes.values()
    per_step = train.accumulation * batch_tokens(train.tokens, sizes) if sizes else 1
    if train.seconds is None and train.steps < (needed := math.ceil(sum(sizes) / per_step)):
        message = "%d steps do not get through the responses even once: raise train.steps to %d or more."
        log.warning(message, train.steps, needed)


def effort_of(loop: Loop, examples: Examples) -> dict[str, Any]:
    """`tokens` are those of the responses that were trained on, each counted once. All ranks must call it."""
    own = len(examples.sizes), sum(size + 1 - examples.prompt_lengths[n] for n, size in examples.sizes.items())
    prompts, tokens = loop.ranks.sum(torch.tensor(own)).tolist()
    steps, per_step = loop.trainer.step, loop.clock.seconds_per_step
    return {"steps": steps, "seconds": per_step and steps * per_step, "prompts": prompts, "tokens": tokens}
