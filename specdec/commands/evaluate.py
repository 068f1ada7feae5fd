"""`specdec evaluate`: measure a drafter."""

from pathlib import Path

from specdec.commands.report import report_run
from specdec.errors import require
from specdec.evaluation.fidelity import check_original
from specdec.evaluation.summary import require_lossless
from specdec.jobs.evaluation import beside_trained, choose_drafter, evaluate_drafter
from specdec.jobs.job import Job
from specdec.jobs.settings import Settings
from specdec.storage.claim import claimed
from specdec.tracking import tracking


def main(settings: Settings) -> Path:
    """Returns the path of eval.json."""
    require(settings.drafter.kind != "none", "drafter=none leaves nothing to evaluate: give drafter.path=<folder>.")
    settings = beside_trained(settings)
    with claimed(settings.out, "eval.json"):
        job = Job(settings)
        check_original(job.frontend.config, settings.evaluate)
        drafter, samples = choose_drafter(job)
        with tracking(job.out, settings.wandb, settings.without_text()) as tracker:
            result = evaluate_drafter(job, drafter, samples)
            tracker.log_evaluation(result)
            report_run(job.out, tracker)
    require_lossless(result)
    return job.out / "eval.json"
