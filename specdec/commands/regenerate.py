"""`specdec regenerate`: have the target answer the prompts."""

from specdec.errors import require
from specdec.jobs.budget import state_budget
from specdec.jobs.examples import answer_prompts, response_file
from specdec.jobs.settings import Settings
from specdec.jobs.training_job import TrainingJob, claimed_for_ranks


def main(settings: Settings) -> None:
    require(settings.train.responses != "given", "train.responses=given leaves nothing to regenerate: just train.")
    with claimed_for_ranks(settings.out, "responses.jsonl"):
        job = TrainingJob(settings)
        state_budget(job, file := response_file(job))
        answer_prompts(job, file)
