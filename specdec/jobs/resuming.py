"""What a command's results depend on. Stored work is taken up again only while all of it is unchanged."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from specdec.data.samples import Sample, digest, file_digest
from specdec.drafters.checkpoint import drafter_folder
from specdec.engine.settings import EngineSettings
from specdec.errors import require
from specdec.hardware import describe_device
from specdec.jobs.job import Job
from specdec.storage.files import check_version, read_json, write_json
from specdec.storage.hub import fingerprint

# Beside the weights, these decide how a model reads and writes.
MODEL_FILES = ("*config.json", "tokenizer.*", "chat_template.*", "draft_vocabulary.json")
# The prompts that these keys choose are known by their fingerprint.
NO_PART_OF_OUTPUTS = ("path", "workers", "mix", "self_made", "self_prompts", "self_seed", "self_file", "topics")
NO_PART_OF_TARGET = ("path", "backend", "instruction", "page_edge")  # the last two are in the pages' ids
ONLY_FOR_TRAINING = ("train_documents", "variants", "variant_kinds")
PROVENANCE_FILE = "training.json"
FORMAT_VERSION = 1


@dataclass
class Provenance:
    """How a drafter was made, kept beside its weights. It spares a rerun, and keeps evaluation off its prompts."""

    made_with: dict[str, Any]
    groups: list[str]  # hashes of the prompts and documents that it was trained on
    effort: dict[str, Any] | None = None  # the steps, seconds, prompts and tokens of its training

    def save(self, folder: Path) -> None:
        write_json(folder / PROVENANCE_FILE, {"format_version": FORMAT_VERSION, **vars(self)})

    @classmethod
    def read(cls, folder: Path) -> "Provenance | None":
        """None for a drafter that was trained elsewhere."""
        if not (path := folder / PROVENANCE_FILE).exists():
            return None
        content = read_json(path)
        check_version(content, FORMAT_VERSION, path)
        require(content.keys() >= {"made_with", "groups"}, f"{path} is damaged: restore or delete it.")
        return cls(content["made_with"], content["groups"], content.get("effort"))


def rounded_cache(engine: EngineSettings) -> dict[str, str]:
    """Nothing by default, so that what was stored before there was a choice stays valid."""
    return {} if engine.cache_format == "bf16" else {"cache_format": engine.cache_format}


def sampling_settings(job: Job) -> dict[str, Any]:
    engine = job.settings.engine
    return {
        "sampling": asdict(job.params) | ({} if job.params.temperature else {"seed": None}),
        "engine": {"max_len": engine.max_len} | rounded_cache(engine),  # max_len cuts responses as max_tokens does
    }


def output_settings(job: Job, samples: Sequence[Sample]) -> dict[str, Any]:
    """All that the target's responses depend on. The drafter and the batch size are not among it."""
    settings, config = job.settings, job.frontend.config
    target = {key: value for key, value in asdict(settings.target).items() if key not in NO_PART_OF_TARGET}
    data = {k: v for k, v in asdict(settings.data).items() if k not in NO_PART_OF_OUTPUTS + ONLY_FOR_TRAINING}
    return {
        "target_fingerprint": model_fingerprint(settings.target.path, config.folder, config.adapter),
        "target": target | {"dtype": str(job.decoding_dtype).removeprefix("torch.")},
        **sampling_settings(job),
        "data": data,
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


def measured_settings(engine: EngineSettings) -> dict[str, Any]:
    """Without those of the prefix cache, which no stored figure depends on, and without the switches left unset."""
    unset = {"exact": None, "lookup": False, "recycle": False, "cache_format": "bf16", "drafter_cache_format": "bf16"}
    left_out = ["prefix_cache", "saved_states", *(key for key, value in unset.items() if getattr(engine, key) == value)]
    return {key: value for key, value in asdict(engine).items() if key not in left_out}


def execution_settings(job: Job) -> dict[str, Any]:
    """Where and how the engine runs, which a measurement depends on."""
    engine = measured_settings(job.settings.engine)
    return {"device": describe_device(job.device), "backend": job.settings.target.backend, "engine": engine}


def names_fingerprint(samples: Sequence[Sample]) -> dict[str, str]:
    """For results that name their samples. An id stays the same when its file is renamed."""
    return {"names_fingerprint": digest([sample.name for sample in samples])}


def evaluation_settings(job: Job, samples: Sequence[Sample], path: str | Path | None) -> dict[str, Any]:
    measuring = drafting_settings(job, path) | execution_settings(job) | {"evaluate": asdict(job.settings.evaluate)}
    return output_settings(job, samples) | names_fingerprint(samples) | measuring


def model_fingerprint(name: str | Path, *folders: Path | None) -> str:
    files = [path for folder in folders if folder for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))]
    return digest([fingerprint(name), *map(file_digest, files)])
