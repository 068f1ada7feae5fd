"""Real acceptance during training: the engine decodes, with the drafter as it stands, prompts that it never saw."""

from collections.abc import Sequence
from dataclasses import replace

from specdec.data.loops import is_loop
from specdec.drafters.checkpoint import Checkpoint
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.errors import require
from specdec.evaluation.acceptance import Acceptance, measure_acceptance
from specdec.evaluation.timing import speed_of
from specdec.jobs.training_job import TrainingJob


class Validation:
    def __init__(self, job: TrainingJob) -> None:
        self.job, self.prompts = job, [prompt for _, prompt in job.encode(job.parts[1])]
        require(self.prompts, "None of the prompts to validate on could be read: see the lines above.")

    def __call__(self, drafter: Checkpoint) -> dict[str, float]:
        """Nothing where every response ends with its first token."""
        outputs, block_size = self.decode(drafter), drafter.block_size
        if not outputs:
            return {}
        acceptance = acceptance_of(outputs, block_size)
        figures = {"acceptance_length": acceptance.length, "tokens_per_second": speed_of(outputs).tokens_per_second}
        figures |= {f"accepted_at_{slot}": share for slot, share in enumerate(acceptance.by_position, 1)}
        for part, without in self.job.method.ablations(drafter).items():
            figures[f"{part}_gain"] = acceptance.length - acceptance_of(self.decode(without), block_size).length
        return {f"validation_{name}": value for name, value in figures.items()}

    def decode(self, drafter: Checkpoint) -> list[Output]:
        """As in evaluation, loops are left out unless there is nothing else."""
        job, count = self.job, len(self.prompts)
        sized = replace(job.engine_for(job.parts[1]).steady(), max_batch=min(job.settings.engine.max_batch, count))
        engine = Engine(job.target(job.training_dtype), drafter.new_drafter(), sized)
        engine.warm_up(job.params)
        outputs = engine.generate(self.prompts, [job.params.for_request(index) for index in range(count)])
        drafted = [output for output in outputs if output.step_lengths]
        return [output for output in drafted if not is_loop(output.token_ids, job.has_pages)] or drafted


def acceptance_of(outputs: Sequence[Output], block_size: int) -> Acceptance:
    return measure_acceptance([output.step_lengths for output in outputs], block_size)
