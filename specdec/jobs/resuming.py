"""What a command's results depend on. Stored work is taken up again only while all of it is unchanged."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any
from uuid import uuid4

from specdec.data.samples import Sample, digest, file_digest
from specdec.drafters.folders import drafter_folder
from specdec.hardware import describe_device
from specdec.jobs.job import Job
from specdec.storage.hub import fingerprint
from specdec.targets.frontend import EncodedPrompt

# Beside the weights, these decide how a model reads and writes.
MODEL_FILES = ("*config.json", "tokenizer.*", "chat_template.*", "draft_vocabulary.json")


def output_settings(job: Job, samples: Sequence[Sample]) -> dict[str, Any]:
    """All that the target's responses depend on. The drafter and the batch size are not among it."""
    settings, config = job.settings, job.frontend.config
    target = {key: value for key, value in asdict(settings.target).items() if key not in ("path", "backend")}
    return {
        "target_fingerprint": model_fingerprint(settings.target.path, config.folder, config.adapter),
        "target": target | {"dtype": str(job.decoding_dtype).removeprefix("torch.")},
        "sampling": asdict(job.params) | ({} if job.params.temperature else {"seed": None}),
        "engine": {"max_len": settings.engine.max_len},  # it cuts responses as max_tokens does
        "data": {key: value for key, value in asdict(settings.data).items() if key not in ("path", "workers")},
        "data_fingerprint": digest([sample.id for sample in samples]),
    }


def drafting_settings(job: Job, path: str | Path | None) -> dict[str, Any]:
    """All that acceptance depends on besides. `path` is the drafter's, if it has weights."""
    drafter = asdict(job.settings.drafter) | {"path": None}
    identity = None
    if job.settings.drafter.code:
        identity = uuid4().hex  # its code, or what that imports, may have changed
    elif path is not None:
        identity = model_fingerprint(folder := drafter_folder(path), folder)
    return {"drafter": drafter, "drafter_fingerprint": identity, "hints": job.settings.hints}


def execution_settings(job: Job) -> dict[str, Any]:
    """Where and how the engine runs, which a measurement depends on."""
    engine = asdict(job.settings.engine)
    return {"device": describe_device(job.device), "backend": job.settings.target.backend, "engine": engine}


def names_fingerprint(samples: Sequence[Sample]) -> dict[str, str]:
    """For results that name their samples. An id stays the same when its file is renamed."""
    return {"names_fingerprint": digest([sample.name for sample in samples])}


def evaluation_settings(
    job: Job, encoded: Sequence[tuple[Sample, EncodedPrompt]], path: str | Path | None
) -> dict[str, Any]:
    samples = [sample for sample, _ in encoded]
    measuring = drafting_settings(job, path) | execution_settings(job) | {"evaluate": asdict(job.settings.evaluate)}
    return output_settings(job, samples) | names_fingerprint(samples) | measuring


def model_fingerprint(name: str | Path, *folders: Path | None) -> str:
    files = [path for folder in folders if folder for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))]
    return digest([fingerprint(name), *map(file_digest, files)])
