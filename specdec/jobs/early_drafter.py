"""A drafter that is trained briefly on the first responses, only to draft the rest of them."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.methods import new_method
from specdec.errors import require
from specdec.jobs.training_job import TrainingJob
from specdec.progress import progress_bar
from specdec.training.examples import Example, HeldExamples
from specdec.training.objective import new_objective
from specdec.training.trainer import Trainer
from specdec.training.views import ExamplesView

log = logging.getLogger(__name__)


def layers_to_record(job: TrainingJob, wanted: Sequence[int]) -> Sequence[int]:
    """For the first responses. `wanted` are those that the command records anyway, if any."""
    own = job.settings.train.layers_to_read(job.method)
    require(
        not wanted or set(own) <= set(wanted),
        f"regenerate.draft_after trains the command's own drafter=, which reads layers {list(own)}: "
        "give the compared drafters those too, or unset it.",
    )
    return wanted or own


def train_early_drafter(job: TrainingJob, examples: Sequence[Example], layers: Sequence[int]) -> Checkpoint:
    """`examples` hold the features of `layers`. It drafts only tokens that they have, as suits a short training."""
    require(examples, "None of the first responses can be trained on: raise regenerate.draft_after.")
    settings, config, steps = job.settings, job.frontend.config, job.settings.regenerate.drafter_steps
    train = replace(settings.train, steps=steps, seconds=None)
    method = new_method(settings.drafter, config, job.given_drafter)  # not the job's, which keeps state in training
    held = HeldExamples(enumerate(examples), config.vocab_size, job.device)
    view = ExamplesView(held, {n: n for n in held.sizes}, [layers.index(n) for n in train.layers_to_read(method)])

    torch.manual_seed(settings.seed)
    objective = new_objective(method, job.target(job.training_dtype), view, train)
    trainer = Trainer(objective, train, view, settings.seed, job.ranks)
    with progress_bar("Training a drafter for regeneration", steps) as advance:
        for _ in range(steps):
            figures = trainer.take_step()
            advance("")
    require(figures["loss"].isfinite(), "The loss of regeneration's drafter is not finite: lower train.learning_rate.")
    drafter = trainer.drafter(full_head=False)
    assert drafter is not None
    if train.compile:  # or its variants would count against the main training's limit on recompiles
        torch.compiler.reset()
    log.info("Trained a drafter for %d steps on %d responses. It drafts the rest.", steps, len(examples))
    return drafter
