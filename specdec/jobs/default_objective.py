"""What `auto` means for train.loss, train.slot_weights and train.vocabulary, and an unset drafter.block_size."""

from dataclasses import replace
from typing import Any

from specdec.jobs.job import Job
from specdec.jobs.provenance import Provenance
from specdec.jobs.settings import Settings
from specdec.storage.files import read_json
from specdec.training.settings import PLAIN_OBJECTIVE


def with_defaults(job: Job, on_gpu: bool) -> Settings:
    """A run that `out` holds keeps its own, so that it goes on whatever the defaults were when it began."""
    train, drafter = job.settings.train, job.settings.drafter
    earlier = {} if job.settings.overwrite else earlier_settings(job)
    chosen = (PLAIN_OBJECTIVE | earlier["train"]) if "train" in earlier else best_objective(job, on_gpu)
    train = replace(train, **{name: chosen[name] for name in train.left_to_us})
    if drafter.block_size is None and (start := job.given_drafter):
        drafter = replace(drafter, block_size=earlier.get("drafter", {}).get("block_size", start.block_size))
    return replace(job.settings, train=train, drafter=drafter)


def best_objective(job: Job, on_gpu: bool) -> dict[str, Any]:
    """No choice depends on another part of the objective, so that an ablation changes one thing."""
    swept = on_gpu and not job.has_pages  # the sweep of objectives is of text on a GPU
    has_plain_logits = not job.frontend.config.why_generic
    wants_decay = job.settings.train.decay_gamma is not None
    return PLAIN_OBJECTIVE | {
        "loss": "kl" if swept and has_plain_logits else "cross_entropy",
        "slot_weights": "dpace" if swept and not wants_decay else "decay",
    }


def earlier_settings(job: Job) -> dict[str, Any]:
    if finished := Provenance.read(job.out / "drafter"):
        return finished.made_with
    if (unfinished := job.out / "checkpoints" / "run.json").exists():
        return read_json(unfinished).get("made_with", {})
    return {}
