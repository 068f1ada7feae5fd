"""`specdec quantize`: calibrate on the target's responses, choose each layer's format, and measure the result."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import torch

from specdec.data.loops import TOKENS_BETWEEN_LOOP_CHECKS, is_loop
from specdec.data.samples import Sample, digest
from specdec.drafters.sources import new_drafter
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.errors import require
from specdec.evaluation.fidelity import acceptance_length, compare_texts
from specdec.evaluation.quantization_study import QuantSettings, Study
from specdec.evaluation.transcripts import Answered, remembering_images
from specdec.jobs.job import Job
from specdec.jobs.resuming import drafting_settings, execution_settings, output_settings
from specdec.jobs.settings import Settings
from specdec.progress import progress_bar
from specdec.quant.writing import write_checkpoint
from specdec.report.terminal import print_rows
from specdec.storage.claim import claimed
from specdec.storage.files import read_json, remove, replacing_folder, write_json, writing
from specdec.storage.journal import Stage, Stages
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.weights import copy_small_files, read_weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SHOWN = {"size": ".1%", "kl": ".5f", "agreement": ".2%", "text_similarity": ".3f", "acceptance_length": ".2f"}
UNFINISHED = "quantization.partial"  # a folder, with the finished stages and the rounded layers


@dataclass
class QuantizeSettings(Settings):
    quant: QuantSettings = field(default_factory=QuantSettings)


def main(settings: QuantizeSettings) -> None:
    with claimed(settings.out, "target/", "quantization.json", f"{UNFINISHED}/"):
        job = Job(settings)
        config, folder, path = job.frontend.config, job.out / "target", job.out / "quantization.json"
        require(not config.why_generic, f"{config.name} cannot be quantized, since {config.why_generic}: use another.")
        require(config.quantization is None, f"{config.name} is quantized already: give the original as target.path.")
        require(not settings.evaluate.simulated_scans, "evaluate.simulated_scans is for evaluating drafters: unset it.")
        originals = filter(None, (config.folder, config.adapter))
        is_inside = any(original.resolve().is_relative_to(folder.resolve()) for original in originals)
        require(not is_inside, f"{folder} is the original: choose another out=.")
        made_with, compared_with = quantization_settings(job, settings.quant)
        record = {"made_with": made_with, "compared_with": compared_with}
        if not settings.overwrite and folder.exists() and path.exists() and record.items() <= read_json(path).items():
            log.info("%s is complete already, with these settings. overwrite=true makes it again.", folder)
            return
        stages = Stages(job.out / UNFINISHED / "stages.jsonl", made_with, settings.overwrite)
        for made in (folder, path) if "checkpoint" not in stages else ():
            require(settings.overwrite or not made.exists(), f"{made} exists: choose another out=, or overwrite=true.")
        result = write_quantized(job, settings.quant, stages, digest(compared_with))
        write_json(path, {"format_version": FORMAT_VERSION, "target": config.name, **result, **record})
        with writing(job.out / UNFINISHED):
            remove(job.out / UNFINISHED)
    print_rows("On held-out responses", summary_rows(result["comparisons"]))
    log.info("Use it as target.path=%s. Details: %s", folder, path)


def quantization_settings(job: Job, quant: QuantSettings) -> list[dict[str, Any]]:
    """What the checkpoint depends on, and what only its comparisons do, as they read back from JSON."""
    own = {"quant": asdict(quant), "seed": job.settings.seed, "evaluate": {"prompts": job.settings.evaluate.prompts}}
    if documents := job.settings.data.train_documents:  # calibration draws from them
        own["train_documents"] = {"names": documents}
    drafting = drafting_settings(job, job.settings.drafter.path) if quant.decode else {}
    return json.loads(json.dumps([own | output_settings(job, job.samples), drafting | execution_settings(job)]))


def write_quantized(job: Job, quant: QuantSettings, stages: Stages, compared_with: str) -> dict[str, Any]:
    """Returns what was measured, which takes longer than the checkpoint and so comes after it.

    `compared_with` is a hash of the drafter and the engine's settings.
    """
    # This and the split may be refused, so they come before the weights are read.
    new_drafter(job.settings.drafter, job.frontend)
    config, (training, held_out) = job.frontend.config, job.split
    study = Study(job.target(job.decoding_dtype), quant, stages)
    study.check_room(job.out)
    used = quant.calibration_prompts + study.measures_sensitivity * quant.sensitivity_prompts
    with (
        torch.inference_mode(),
        torch.cuda.device(job.device if job.device.type == "cuda" else -1),
        remembering_images(study.target),
    ):
        seen, unseen = responses(job, stages, training[:used], held_out[: job.settings.evaluate.prompts])
        study.calibrate(seen, unseen)
        formats = stages.recall("formats", study.choose)
        layers = study.calibration.layers(formats | study.head)
        require(layers, "Every layer would stay as it is: choose a narrower format, or a tighter budget.")
        with replacing_folder(job.out / "target") as folder:
            tensors = read_weights(config)
            with writing(job.out / "target"):
                copy_small_files(config, folder, tied_head="lm_head.weight" not in tensors)
            write_checkpoint(tensors, config.shape, layers, folder)
            del tensors
            stages.append(Stage("checkpoint", None))  # from here on, target/ is this run's to replace
            with writing(stale := job.out / "quantization.json"):
                stale.unlink(missing_ok=True)
        measure = partial(study.measure, decode=partial(decode, job, unseen))
        return study.describe(formats) | {
            "comparisons": [
                stages.recall(f"comparison {trial.name} with {compared_with}", partial(measure, trial))
                for trial in study.trials(formats, job.settings.seed)
            ]
        }


def responses(job: Job, stages: Stages, *parts: list[Sample]) -> list[list[Answered]]:
    """Loops are left out, unless there is nothing else: they are easy to predict, and would flatter the result."""
    encoded = list(job.encode([sample for part in parts for sample in part]))
    for ids in (part_ids := [{sample.id for sample in part} for part in parts]):
        require(any(s.id in ids for s, _ in encoded), "Too few prompts could be read: see the lines above.")
    names = [f"response {number} to {s.id}" for number, (s, _) in enumerate(encoded)]
    if missing := {number: prompt for number, (_, prompt) in enumerate(encoded) if names[number] not in stages}:
        engine = job.engine_for([sample for sample, _ in encoded])
        sized = replace(engine, max_batch=min(job.settings.regenerate.max_batch, len(missing)))
        for number, output in answer(job, Engine(job.target(job.decoding_dtype), None, sized), missing, "Answering"):
            stages.append(Stage(names[number], output.token_ids))
    rows = [(sample.id, (prompt, stages[name].result)) for (sample, prompt), name in zip(encoded, names)]
    groups = [[row for own, row in rows if own in ids] for ids in part_ids]
    return [[row for row in group if not is_loop(row[1], job.has_pages)] or group for group in groups]


def answer(job: Job, engine: Engine, prompts: Mapping[int, EncodedPrompt], label: str) -> Iterator[tuple[int, Output]]:
    """Each prompt's number, which seeds it, and its output as it ends. A response that loops is cut short."""
    numbers, checks = list(prompts), [0] * len(prompts)
    with progress_bar(label, len(prompts)) as advance:
        for index, output in engine.stream(list(prompts.values()), map(job.params.for_request, numbers)):
            if output.finish_reason is not None:
                yield numbers[index], output
                advance("")
            elif (due := len(output.token_ids) // TOKENS_BETWEEN_LOOP_CHECKS) > checks[index]:
                checks[index] = due
                if is_loop(output.token_ids, job.has_pages):
                    engine.abort(output)


def decode(job: Job, held_out: list[Answered], label: str) -> dict[str, Any]:
    prompts, responses = zip(*held_out)
    drafter = new_drafter(job.settings.drafter, job.frontend)
    engine = job.engine_for(job.split[1][: job.settings.evaluate.prompts])
    sized = replace(engine.steady(), max_batch=min(engine.max_batch, len(prompts)))
    decoder = Engine(job.target(job.decoding_dtype), drafter, sized)
    answered = dict(answer(job, decoder, dict(enumerate(prompts)), f"Decoding {label}"))
    outputs = [answered[number] for number in range(len(prompts))]
    text_of = job.frontend.decode
    texts = compare_texts([text_of(ids) for ids in responses], [text_of(output.token_ids) for output in outputs])
    acceptance = None if drafter is None else acceptance_length(outputs, job.has_pages)
    return texts | {"acceptance_length": acceptance}


def summary_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    shown = {key: style for key, style in SHOWN.items() if rows[0][key] is not None}
    return [
        {"recipe": row["name"].replace("_", " ")}
        | {key: "" if row[key] is None else format(row[key], style) for key, style in shown.items()}
        for row in rows
    ]
