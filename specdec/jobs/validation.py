"""Real acceptance during training: the engine decodes, with the drafter as it stands, prompts that it never saw."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from specdec.data.loops import is_loop
from specdec.drafters.checkpoint import DrafterCheckpoint
from specdec.drafters.dflash_drafter import DFlashDrafter
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.errors import require
from specdec.evaluation.acceptance import Acceptance, measure_acceptance
from specdec.evaluation.timing import speed_of
from specdec.jobs.training_job import TrainingJob

SELECTOR_GATE = "candidate_selector.hidden_projection.weight"


class Validation:
    def __init__(self, job: TrainingJob) -> None:
        self.job, self.prompts = job, [prompt for _, prompt in job.encode(job.parts[1])]
        require(self.prompts, "None of the prompts to validate on could be read: see the lines above.")

    def __call__(self, drafter: DrafterCheckpoint) -> dict[str, float]:
        """Nothing where every response ends with its first token."""
        outputs, block_size = self.decode(drafter), drafter.config.block_size
        if not outputs:
            return {}
        acceptance = acceptance_of(outputs, block_size)
        figures = {"acceptance_length": acceptance.length, "tokens_per_second": speed_of(outputs).tokens_per_second}
        figures |= {f"accepted_at_{slot}": share for slot, share in enumerate(acceptance.by_position, 1)}
        if SELECTOR_GATE in drafter.tensors and self.job.settings.drafter.selector:
            closed = drafter.tensors | {SELECTOR_GATE: torch.zeros_like(drafter.tensors[SELECTOR_GATE])}
            without = acceptance_of(self.decode(replace(drafter, tensors=closed)), block_size)
            figures["selector_gain"] = acceptance.length - without.length
        return {f"validation_{name}": value for name, value in figures.items()}

    def decode(self, drafter: DrafterCheckpoint) -> list[Output]:
        """As in evaluation, loops are left out unless there is nothing else."""
        job, count = self.job, len(self.prompts)
        sized = replace(job.engine_for(job.parts[1]).steady(), max_batch=min(job.settings.engine.max_batch, count))
        engine = Engine(job.target(job.training_dtype), DFlashDrafter(drafter), sized)
        engine.warm_up(job.params)
        outputs = engine.generate(self.prompts, [job.params.for_request(index) for index in range(count)])
        drafted = [output for output in outputs if output.step_lengths]
        return [output for output in drafted if not is_loop(output.token_ids, job.has_pages)] or drafted


def acceptance_of(outputs: Sequence[Output], block_size: int) -> Acceptance:
    return measure_acceptance([output.step_lengths for output in outputs], block_size)
