"""`specdec quantize`: calibrate on the target's responses, choose each layer's format, and measure the result."""

import json
import logging
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from specdec.data.samples import digest
from specdec.errors import require
from specdec.evaluation.transcripts import remembering_images
from specdec.jobs.job import Job
from specdec.jobs.quantization_study import QuantSettings, Study
from specdec.jobs.resuming import drafting_settings, execution_settings, output_settings
from specdec.jobs.settings import Settings
from specdec.quant.writing import write_checkpoint
from specdec.report.terminal import print_rows
from specdec.storage.claim import claimed
from specdec.storage.files import read_json, remove, replacing_folder, write_json, writing
from specdec.storage.journal import Stage, Stages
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
    drafting = drafting_settings(job, job.settings.drafter.path) if quant.decode else {}
    return json.loads(json.dumps([own | output_settings(job, job.samples), drafting | execution_settings(job)]))


def write_quantized(job: Job, quant: QuantSettings, stages: Stages, compared_with: str) -> dict[str, Any]:
    """Returns what was measured, which takes longer than the checkpoint and so comes after it."""
    config, study = job.frontend.config, Study(job, quant, stages)
    with (
        torch.inference_mode(),
        torch.cuda.device(job.device if job.device.type == "cuda" else -1),
        remembering_images(study.target),
    ):
        study.calibrate()
        formats = stages.recall("formats", study.choose)
        layers = study.calibration.layers(formats | study.head)
        require(layers, "Every layer would stay as it is: choose a narrower format, or a tighter budget.")
        with replacing_folder(job.out / "target") as partial:
            tensors = read_weights(config)
            with writing(job.out / "target"):
                copy_small_files(config, partial, tied_head="lm_head.weight" not in tensors)
            write_checkpoint(tensors, config.shape, layers, partial)
            del tensors
            stages.append(Stage("checkpoint", None))  # from here on, target/ is this run's to replace
            with writing(stale := job.out / "quantization.json"):
                stale.unlink(missing_ok=True)
        return study.describe(formats, compared_with)


def summary_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    shown = {key: style for key, style in SHOWN.items() if rows[0][key] is not None}
    return [
        {"recipe": row["name"].replace("_", " ")}
        | {key: "" if row[key] is None else format(row[key], style) for key, style in shown.items()}
        for row in rows
    ]
