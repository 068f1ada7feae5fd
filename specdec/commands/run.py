"""`specdec run`: regenerate, train and evaluate in one go."""

from pathlib import Path

from specdec.commands.report import report_run
from specdec.evaluation.fidelity import check_original
from specdec.evaluation.summary import require_lossless
from specdec.hardware import release_memory
from specdec.jobs.budget import state_budget
from specdec.jobs.evaluation import evaluate_drafter, groups_to_leave_out, unseen_samples
from specdec.jobs.settings import Settings
from specdec.jobs.training import TRAINING_OUTPUTS, plan_training, track_training, train_drafter
from specdec.jobs.training_job import TrainingJob, claimed_for_ranks


def main(settings: Settings) -> Path | None:
    """The first rank returns the path of eval.json."""
    with claimed_for_ranks(settings.out, *TRAINING_OUTPUTS, "eval.json"):
        job = TrainingJob(settings)
        check_original(job.frontend.config, settings.evaluate)
        groups_to_leave_out(job)
        plan, folder = plan_training(job), job.out / "drafter"
        with track_training(job, plan) as tracker:
            if plan is not None:
                state_budget(job, plan.responses, [job])
                train_drafter(job, plan, tracker)
                release_memory(job.device)  # the features, which would leave evaluation's caches no room
            if not job.ranks.is_main:
                return None
            result = evaluate_drafter(job, job.read_drafter(folder), unseen_samples(job, folder), job.parts[0])
            tracker.log_evaluation(result)
            report_run(job.out, tracker)
    require_lossless(result)
    return job.out / "eval.json"
