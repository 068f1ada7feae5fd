"""A job that regenerates or trains, perhaps as one of several ranks."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cached_property
from typing import Any

from specdec.data.samples import Sample, digest
from specdec.data.split import split_samples
from specdec.drafters.methods import new_method
from specdec.drafters.trainable import Method
from specdec.errors import SpecdecError, require
from specdec.hardware import choose_device
from specdec.jobs.default_objective import with_defaults
from specdec.jobs.job import Job
from specdec.jobs.resuming import model_fingerprint
from specdec.jobs.settings import Settings
from specdec.progress import console
from specdec.sampling.rules import Rules
from specdec.storage.claim import claimed
from specdec.storage.hub import fingerprint
from specdec.training.ranks import join_ranks


class TrainingJob(Job):
    def __init__(self, settings: Settings) -> None:
        self.ranks = join_ranks(choose_device(settings.device).type == "cpu")
        shared = self.ranks.count > 1 and ":" in settings.device
        require(not shared, f"device={settings.device} would put every rank on one GPU: use device=auto.")
        console.quiet = not self.ranks.is_main
        super().__init__(settings)
        self.settings = with_defaults(self, self.device.type == "cuda")

    @cached_property
    def method(self) -> Method:
        return new_method(self.settings.drafter, self.frontend.config, self.given_drafter)

    @cached_property
    def parts(self) -> tuple[list[Sample], list[Sample]]:
        """The samples to train on, and those set aside from them for validation. Neither has a held-out one."""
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
        sampling = asdict(self.params) | ({} if self.params.temperature else {"seed": None})
        engine = {"max_len": self.settings.engine.max_len}  # it cuts responses as max_tokens does
        path, config = self.settings.target.path, self.frontend.config
        weights = fingerprint(path)
        if (rules := self.frontend.generation.rules) != Rules():  # no key of its own, which earlier runs would lack
            weights += f" with the rules {digest(asdict(rules))} of its generation config"
        # With the same weights, another template or tokenizer gives other responses.
        files = model_fingerprint(path, config.folder, config.adapter)
        return {"target_fingerprint": weights, "target_files": files, "sampling": sampling, "engine": engine}


def claimed_for_ranks(out: str, *outputs: str) -> AbstractContextManager[None]:
    """The first rank of a launch claims for all. The others write nothing until they have met it."""
    is_first = "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
    return claimed(out, *outputs) if is_first else nullcontext()
