"""What eval.json holds beside its measurements, so that a report needs neither the target nor the prompts."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from specdec.data.documents import PageSample
from specdec.data.samples import Sample
from specdec.drafters.folders import drafter_folder
from specdec.engine.settings import EngineSettings
from specdec.jobs.job import Job
from specdec.jobs.provenance import Provenance
from specdec.report.pieces import Speller
from specdec.targets.frontend import EncodedPrompt

PROMPT_CHARACTERS = 4000


def add_context(
    result: dict[str, Any], job: Job, engine: EngineSettings, encoded: Sequence[tuple[Sample, EncodedPrompt]]
) -> None:
    groups = {name: asdict(getattr(job.settings, name)) for name in ("target", "data", "evaluate")}
    result["settings"] = groups | {"sampling": asdict(job.params), "engine": asdict(engine)}
    result["settings"]["drafter.full_head"] = job.settings.drafter.full_head
    result["settings"] |= {f"drafter.options.{key}": value for key, value in job.settings.drafter.options.items()}
    is_folder = job.settings.drafter.is_trainable and Path(result["drafter"]).is_dir()
    provenance = Provenance.read(drafter_folder(result["drafter"])) if is_folder else None
    result["trained_with"] = provenance and provenance.made_with

    speller = None if job.frontend.tokenizer is None else Speller(job.frontend.tokenizer)
    for output, (sample, prompt) in zip(result["outputs"], encoded, strict=True):
        if speller is not None:
            output["pieces"] = speller.pieces(output["token_ids"])
            output["refused_pieces"] = speller.refused_pieces(output["refused_ids"])
        if isinstance(sample, PageSample):
            output["page"] = {"file": os.fsencode(sample.path).decode(errors="replace"), "digest": sample.group}
        elif text := job.frontend.decode(prompt.token_ids):
            output["prompt"] = text if len(text) <= PROMPT_CHARACTERS else "\u2026" + text[-PROMPT_CHARACTERS:]
