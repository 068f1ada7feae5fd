"""`specdec train`: train a drafter."""

from pathlib import Path

from specdec.jobs.budget import state_budget
from specdec.jobs.settings import Settings
from specdec.jobs.training import TRAINING_OUTPUTS, plan_training, track_training, train_drafter
from specdec.jobs.training_job import TrainingJob, claimed_for_ranks


def main(settings: Settings) -> Path:
    """Returns `out`."""
    with claimed_for_ranks(settings.out, *TRAINING_OUTPUTS):
        job = TrainingJob(settings)
        if (plan := plan_training(job)) is not None:
            with track_training(job, plan) as tracker:
                state_budget(job, plan.responses, [job])
                train_drafter(job, plan, tracker)
    return job.out
