"""A job that regenerates or trains, perhaps as one of several ranks."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from itertools import chain
from typing import Any

from specdec.data.samples import Sample, digest
from specdec.data.split import split_samples
from specdec.data.variants import spread_among, training_variants
from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.methods import is_trainable, new_method
from specdec.drafters.trainable import Method
from specdec.errors import SpecdecError, require
from specdec.hardware import choose_device
from specdec.jobs.job import Job
from specdec.jobs.resuming import Provenance, model_fingerprint, sampling_settings
from specdec.jobs.self_prompts import SelfPrompts
from specdec.jobs.settings import Settings
from specdec.progress import console
from specdec.sampling.rules import Rules
from specdec.storage.claim import claimed
from specdec.storage.files import read_json
from specdec.storage.hub import fingerprint
from specdec.targets.frontend import Frontend
from specdec.training.ranks import join_ranks
from specdec.training.served import ServedResponses
from specdec.training.settings import PLAIN_OBJECTIVE


class TrainingJob(Job):
    def __init__(self, settings: Settings, frontend: Frontend | None = None) -> None:
        self.ranks = join_ranks(choose_device(settings.device).type == "cpu")
        shared = self.ranks.count > 1 and ":" in settings.device
        require(not shared, f"device={settings.device} would put every rank on one GPU: use device=auto.")
        require(
            self.ranks.count == 1 or not settings.regenerate.draft_after,
            "regenerate.draft_after is for one process: unset it, or give a trained drafter as regenerate.drafter.",
        )
        console.quiet = not self.ranks.is_main
        super().__init__(settings, frontend)
        self.settings = with_defaults(self, self.device.type == "cuda")
        is_answered = self.self_prompts is None or settings.train.responses != "given"
        require(is_answered, "The prompts that the target writes come with no responses: unset train.responses.")
        takes_served = settings.train.responses == "served"
        self.served = ServedResponses(chain(*self.given.values()) if takes_served else (), self.lengths)
        fault = "train.responses=served needs a server's record, and the data has none: give one, or unset that key."
        require(self.served or not takes_served, fault)

    def write_prompts(self, prompts: SelfPrompts) -> None:
        """The other ranks then find the file complete."""
        with self.ranks.main_first():
            prompts.complete(lambda: self.target(self.training_dtype))

    @cached_property
    def given_drafter(self) -> Checkpoint | None:
        drafter = self.settings.drafter
        return self.read_drafter(drafter.path) if is_trainable(drafter) and drafter.path is not None else None

    @cached_property
    def method(self) -> Method:
        return new_method(self.settings.drafter, self.frontend.config, self.given_drafter)

    @cached_property
    def parts(self) -> tuple[list[Sample], list[Sample]]:
        """The samples to train on, and those set aside from them for validation. Neither has a held-out one."""
        (samples, aside), data = self.validation_split(), self.settings.data
        return spread_among(samples, training_variants(samples, data.variants, data.variant_kinds)), aside

    def validation_split(self) -> tuple[list[Sample], list[Sample]]:
        samples, train = self.split[0], self.settings.train
        if train.validate_every is None:
            return samples, []
        advice = "Too few prompts or documents to set some aside for train.validate_every: give more, or unset it."
        try:
            aside = split_samples(samples, train.validation_prompts)[1]
        except SpecdecError:
            raise SpecdecError(advice) from None
        require(aside, advice)
        groups = {sample.group for sample in aside}
        return [sample for sample in samples if sample.group not in groups], aside[: train.validation_prompts]

    @cached_property
    def own_samples(self) -> dict[int, Sample]:
        """Those that this rank regenerates and trains on, by their number among all."""
        return dict(list(enumerate(self.parts[0]))[self.ranks.index :: self.ranks.count])

    @cached_property
    def response_settings(self) -> dict[str, Any]:
        path, config = self.settings.target.path, self.frontend.config
        weights = fingerprint(path)
        if (rules := self.frontend.generation.rules) != Rules():  # no key of its own, which earlier runs would lack
            weights += f" with the rules {digest(asdict(rules))} of its generation config"
        # With the same weights, another template or tokenizer gives other responses.
        files = model_fingerprint(path, config.folder, config.adapter)
        return {"target_fingerprint": weights, "target_files": files, **sampling_settings(self)}


def claimed_for_ranks(out: str, *outputs: str) -> AbstractContextManager[None]:
    """The first rank of a launch claims for all. The others write nothing until they have met it."""
    is_first = "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
    return claimed(out, *outputs) if is_first else nullcontext()


def with_defaults(job: TrainingJob, on_gpu: bool) -> Settings:
    """For the keys that are `auto` or unset. A run in `out` keeps its own, whatever the defaults were when it began."""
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
