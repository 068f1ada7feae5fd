"""`specdec generate`: decode one prompt, or a workload."""

import logging
from dataclasses import replace

from specdec.data.split import select_samples
from specdec.engine.engine import Engine
from specdec.errors import require
from specdec.jobs.generation import Generations, print_response
from specdec.jobs.job import Job
from specdec.jobs.settings import Settings
from specdec.storage.claim import claimed

log = logging.getLogger(__name__)


def main(settings: Settings) -> None:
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
