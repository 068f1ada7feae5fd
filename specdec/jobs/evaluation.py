"""The stage that measures a drafter."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from random import Random
from typing import Any

from specdec.data.documents import PageSample
from specdec.data.samples import Sample
from specdec.data.split import select_samples
from specdec.data.variants import PageVariant
from specdec.drafters.checkpoint import Checkpoint, drafter_folder
from specdec.drafters.methods import is_trainable, is_untrained
from specdec.drafters.sources import Untrained, read_for_decoding, untrained_source
from specdec.engine.settings import EngineSettings
from specdec.errors import SpecdecError, require
from specdec.evaluation.better_buy import on_training_prompts
from specdec.evaluation.evaluate import evaluate
from specdec.evaluation.fidelity import compare_with_original, describe_quantization
from specdec.evaluation.shared import Shared, kept_engine
from specdec.evaluation.stored_mode import exact_as_begun
from specdec.evaluation.summary import print_summary
from specdec.jobs.job import Job
from specdec.jobs.resuming import Provenance, evaluation_settings, measured_settings
from specdec.jobs.self_prompts import self_file
from specdec.jobs.settings import Settings
from specdec.jobs.sources import is_self_made
from specdec.report.pieces import Speller
from specdec.storage.files import write_json
from specdec.storage.journal import Stages, compute_anew
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import load_target

log = logging.getLogger(__name__)

PROMPT_CHARACTERS = 4000
TRAINING_PROMPTS = {"cpu": 16, "cuda": 256}  # the most that are decoded beside the held-out ones


def trained_path(job: Job) -> str | Path:
    path, own = job.settings.drafter.path, job.out / "drafter"
    require(path or own.is_dir(), f"There is no drafter in {job.out}: run specdec train first, or give drafter.path=.")
    return path or own


def beside_trained(settings: Settings) -> Settings:
    """A baseline in a trained drafter's run gets that drafter's prompts, and a folder of its own for its results."""
    own = Path(settings.out, "drafter")
    if not (is_untrained(settings.drafter) and own.is_dir()):
        return settings
    out = Path(settings.out, settings.drafter.kind)
    other = settings.evaluate.held_out_from or (str(own) if Provenance.read(own) else None)
    data = replace(settings.data, self_file=str(self_file(settings))) if is_self_made(settings.data) else settings.data
    return replace(settings, out=str(out), data=data, evaluate=replace(settings.evaluate, held_out_from=other))


def choose_drafter(job: Job) -> tuple[Checkpoint | Untrained, list[Sample]]:
    """With the prompts to measure it on."""
    if is_trainable(job.settings.drafter):
        path = trained_path(job)
        return read_for_decoding(path, job.frontend, job.settings.drafter), unseen_samples(job, path)
    return untrained_source(job.settings.drafter, job.frontend), unseen_samples(job, None)


def groups_to_leave_out(job: Job) -> set[str]:
    """Those that the run named by evaluate.held_out_from was trained on."""
    if (other := job.settings.evaluate.held_out_from) is None:
        return set()
    if (provenance := Provenance.read(drafter_folder(other))) is None:
        raise SpecdecError(f"{other} has no record of its training data: unset evaluate.held_out_from.")
    groups = set(provenance.groups)
    if not any(sample.group in groups for sample in job.samples):
        log.warning("%s was trained on other data, so these are not its held-out prompts: check data.path=.", other)
    return groups


def unseen_samples(job: Job, drafter: str | Path | None) -> list[Sample]:
    """The held-out part of the data, or all that the drafter has not seen if it was trained on another split."""
    data, own = job.settings.data, Provenance.read(drafter_folder(drafter)) if drafter else None
    trained = groups_to_leave_out(job).union(own.groups if own else ())
    offered = select_samples(job.samples, data.held_out_documents, data.excluded_documents)
    unseen = [sample for sample in offered if sample.group not in trained]
    require(unseen, "The drafter was trained on all of these prompts: evaluate it on others.")
    if len(unseen) < len(offered) and data.held_out_documents:
        log.warning("Left out %d held-out pages that this drafter was trained on.", len(offered) - len(unseen))
    elif len(unseen) < len(offered):
        unseen = [sample for sample in job.split[1] if sample.group not in trained] or unseen
    return job.to_evaluate(unseen)


def evaluate_drafter(
    job: Job, drafter: Checkpoint | Untrained, samples: list[Sample], trained_on: Sequence[Sample] = ()
) -> dict[str, Any]:
    """Some of `trained_on` are decoded too, to set beside the held-out `samples`."""
    hinted = list(job.encode(samples, job.settings.hints))
    require(hinted, "None of the prompts to evaluate on could be read: see the lines above.")
    path = drafter.name if is_trainable(job.settings.drafter) else job.settings.drafter.path
    made_with = evaluation_settings(job, [sample for sample, _ in hinted], path)
    stages = Stages(job.out / "eval.partial.jsonl", made_with, overwrite=True)
    engine = exact_as_begun(job.engine_for(samples), job.target(job.decoding_dtype), stages)
    result = measure_drafter(job, drafter, hinted, engine, stages, trained_on)
    write_json(job.out / "eval.json", result)
    stages.remove()
    print_summary(result, job.out / "eval.json")
    return result


def measure_drafter(
    job: Job,
    drafter: Checkpoint | Untrained,
    hinted: Sequence[tuple[Sample, EncodedPrompt]],
    engine: EngineSettings,
    stages: Stages,
    trained_on: Sequence[Sample] = (),
    shared: Shared | None = None,
) -> dict[str, Any]:
    """The content of eval.json."""
    target, settings = job.target(job.decoding_dtype), job.settings.evaluate
    result = evaluate(target, drafter.new_drafter, hinted, job.params, engine, settings, stages.recall, shared)
    result = {"target": job.settings.target.path, "drafter": drafter.name} | result
    result["on_training_prompts"] = stages.recall(
        "training prompts", lambda: measure_fit(job, drafter, trained_on, result, engine, shared)
    )
    compared = None
    if settings.original is not None:
        original = load_target(settings.original, job.device, job.decoding_dtype, job.settings.target.backend)
        prompts, texts = [replace(prompt, hint=()) for _, prompt in hinted], [row["text"] for row in result["outputs"]]
        compared = {"path": settings.original}
        compared |= compare_with_original(
            original, drafter.new_drafter(), prompts, job.params, engine, texts, job.has_pages
        )
    result["quantization"] = describe_quantization(target, engine, compared)
    add_context(result, job, engine, hinted)
    return result


def measure_fit(
    job: Job,
    drafter: Checkpoint | Untrained,
    trained_on: Sequence[Sample],
    held_out: dict[str, Any],
    engine: EngineSettings,
    shared: Shared | None,
) -> dict[str, Any] | None:
    """A `shared` engine has room for the training prompts too."""
    if job.settings.evaluate.simulated_scans:  # the gap would be that between scans and clean pages
        return None
    count = min(len(trained_on), held_out["prompts"], TRAINING_PROMPTS[job.device.type])
    samples = Random(0).sample(list(trained_on), count)
    if not (prompts := [prompt for _, prompt in job.encode(samples)] if samples else []):
        return None
    if shared is None:
        engine = replace(job.engine_for(samples), max_batch=min(engine.max_batch, len(prompts)))
    keep, target = shared.keep if shared else compute_anew, job.target(job.decoding_dtype)
    decoder = kept_engine(keep, target, drafter.new_drafter, engine.steady())
    return on_training_prompts(decoder, prompts, job.params, held_out)


def add_context(
    result: dict[str, Any], job: Job, engine: EngineSettings, encoded: Sequence[tuple[Sample, EncodedPrompt]]
) -> None:
    """What eval.json holds beside its measurements, so that a report needs neither the target nor the prompts."""
    groups = {name: asdict(getattr(job.settings, name)) for name in ("target", "data", "evaluate")}
    result["settings"] = groups | {"sampling": asdict(job.params), "engine": measured_settings(engine)}
    result["settings"]["drafter.full_head"] = job.settings.drafter.full_head
    result["settings"] |= {f"drafter.options.{key}": value for key, value in job.settings.drafter.options.items()}
    is_folder = is_trainable(job.settings.drafter) and Path(result["drafter"]).is_dir()
    provenance = Provenance.read(drafter_folder(result["drafter"])) if is_folder else None
    result["trained_with"] = provenance and provenance.made_with
    result["effort"] = provenance and provenance.effort

    speller = None if job.frontend.tokenizer is None else Speller(job.frontend.tokenizer)
    for output, (sample, prompt) in zip(result["outputs"], encoded, strict=True):
        if speller is not None:
            output["pieces"] = speller.pieces(output["token_ids"])
            output["refused_pieces"] = speller.refused_pieces(output["refused_ids"])
        if isinstance(sample, PageSample):
            output["page"] = {"file": os.fsencode(sample.path).decode(errors="replace"), "digest": sample.group}
            output["page"] |= {"simulated_scan": True} if isinstance(sample, PageVariant) else {}
        elif text := job.frontend.decode(prompt.token_ids):
            output["prompt"] = text if len(text) <= PROMPT_CHARACTERS else "\u2026" + text[-PROMPT_CHARACTERS:]
