"""`specdec export`: a drafter for another engine, measured as that engine will see it."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.launch_lines import launch_lines
from specdec.drafters.dflash.model_card import model_card
from specdec.drafters.dflash.portability import check_tensors, find_cautions, find_faults, portable, served_dtype
from specdec.drafters.dflash.speculators import check_expressible, is_speculators, to_speculators_json
from specdec.drafters.folders import drafter_folder
from specdec.drafters.methods import is_trainable
from specdec.errors import require, require_choice
from specdec.evaluation.evaluate import evaluate
from specdec.evaluation.summary import require_lossless
from specdec.jobs.drafters import DrafterSource
from specdec.jobs.evaluation import trained_path, unseen_samples
from specdec.jobs.job import Job
from specdec.jobs.provenance import Provenance
from specdec.jobs.resuming import evaluation_settings
from specdec.jobs.settings import Settings
from specdec.keys import defaults
from specdec.storage.claim import claimed
from specdec.storage.files import read_json, replacing_folder, write_json, write_text
from specdec.storage.journal import Stages

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FIGURES = ("acceptance_length", "acceptance_interval", "acceptance_by_position", "prompts", "loops", "identical")
UNFINISHED = "export.partial.jsonl"  # the finished passes of the measurement
WRITTEN = {"config.json", "model.safetensors", "README.md", "export.json", "training.json"}
DEFAULTS = defaults("export")["export"]


@dataclass
class ExportOptions:
    layout: str = DEFAULTS["layout"]
    check: bool = DEFAULTS["check"]
    measure: bool = DEFAULTS["measure"]

    def __post_init__(self) -> None:
        require_choice("export.layout", self.layout, ("dflash", "speculators"))


@dataclass
class ExportSettings(Settings):
    export: ExportOptions = field(default_factory=ExportOptions)


def main(settings: ExportSettings) -> None:
    require(
        is_trainable(settings.drafter), f"drafter={settings.drafter.kind} cannot be exported: give a DFlash drafter."
    )
    with nullcontext() if settings.export.check else claimed(settings.out, "export/"):
        job = Job(settings)
        path = trained_path(job)
        checkpoint, source = job.read_drafter(path), drafter_folder(path)
        assert isinstance(checkpoint, DFlashCheckpoint)
        check_tensors(checkpoint)
        if settings.export.check:
            check(job, checkpoint, source)
        else:
            write(job, checkpoint, source, settings.export)


def check(job: Job, checkpoint: DFlashCheckpoint, source: Path) -> None:
    layout = "speculators" if is_speculators(read_json(source / "config.json")) else "dflash"
    faults = list(find_faults(source, checkpoint, served_dtype(job.frontend.config)))
    for finding in (*find_cautions(checkpoint, job.frontend, layout), *faults):
        log.warning("%s", finding)
    if checkpoint.vocabulary is not None and layout == "dflash":
        log.warning("It drafts from %d tokens, and other engines from all.", len(checkpoint.vocabulary))
    require(not faults, f"{source} has faults for other engines ({len(faults)}, above): specdec export mends them.")
    print(f"{source} fits {job.frontend.config.name}, and has none of the known faults.")


def write(job: Job, checkpoint: DFlashCheckpoint, source: Path, options: ExportOptions) -> None:
    target, destination = job.frontend.config, job.out / "export" / options.layout
    check_replaceable(destination, job.settings.overwrite)
    exported = portable(checkpoint, target.layers, served_dtype(target))
    if options.layout == "speculators":
        check_expressible(exported.config, checkpoint.name)
    if checkpoint.copies:  # they are left out, which is right only if they are the target's
        checkpoint.check_copies(job.target(job.decoding_dtype))
    cautions = find_cautions(checkpoint, job.frontend, options.layout)
    record = {"format_version": FORMAT_VERSION, "layout": options.layout, "target": target.name, "cautions": cautions}

    with replacing_folder(destination) as folder:
        exported.save(folder)
        if options.layout == "speculators":
            dtype = read_json(folder / "config.json")["dtype"]
            write_json(folder / "config.json", to_speculators_json(exported.config, target) | {"dtype": dtype})
        if provenance := Provenance.read(source):
            provenance.save(folder)
        written = DFlashCheckpoint.read(folder)
        record["measured"] = measure(job, written, checkpoint, source, options.layout) if options.measure else None
        write_json(folder / "export.json", record)
        write_text(folder / "README.md", model_card(exported.config, target, record))

    (job.out / UNFINISHED).unlink(missing_ok=True)

    for caution in cautions:
        log.warning("%s", caution)
    name = str(Path(target.name).expanduser())  # a shell leaves a quoted ~ as it is
    notes, lines = launch_lines(exported.config, target, options.layout, name, str(destination.absolute()))
    print(f"Wrote {destination}.", *notes, sep="\n")
    if lines:
        print("To serve it (these lines were not run):", *lines, sep="\n")


def check_replaceable(folder: Path, overwrite: bool) -> None:
    if folder.exists():
        require(overwrite, f"{folder} exists: choose another out=, or overwrite=true.")
        others = sorted({entry.name for entry in folder.iterdir()} - WRITTEN) if folder.is_dir() else [folder.name]
        require(not others, f"{folder} holds {', '.join(others)}, which no export wrote: choose another out=.")


def measure(
    job: Job, exported: DFlashCheckpoint, original: DFlashCheckpoint, source: Path, layout: str
) -> dict[str, Any]:
    encoded = list(job.encode(unseen_samples(job, source)))
    require(encoded, "None of the prompts to measure on could be read: see the lines above.")
    # With the engine's own batch size, the timed runs are those that acceptance needs anyway.
    engine = job.engine_for([sample for sample, _ in encoded])
    batch = min(engine.max_batch, len(encoded))
    settings = replace(job.settings.evaluate, batch_sizes=[batch], timed_prompts=len(encoded), transformers=False)

    made_with = evaluation_settings(job, encoded, source) | {"layout": layout}
    stages = Stages(job.out / UNFINISHED, made_with, overwrite=True)

    def run(checkpoint: DFlashCheckpoint, head: str) -> dict[str, Any]:
        def recall(name: str, compute: Callable[[], Any]) -> Any:
            return stages.recall(f"{head} head, {name}", compute)

        target, drafter = job.target(job.decoding_dtype), DrafterSource.of(checkpoint)
        result = evaluate(target, drafter.new, encoded, job.params, engine, settings, recall)
        require_lossless(result)
        return result

    result, subset = run(exported, "full"), None
    print(f"Acceptance length with the full head: {result['acceptance_length']:.2f}")
    if original.vocabulary is not None:
        subset = run(original, "own")["acceptance_length"]
        print(f"With its own {len(original.vocabulary):,} tokens: {subset:.2f}")
        if subset > result["acceptance_interval"][1]:
            log.warning("The full head costs acceptance: train on from this drafter, with the default settings.")
    data = job.settings.data.path
    return {key: result[key] for key in (*FIGURES, "device", "dtype")} | {
        "acceptance_length_with_draft_vocabulary": subset,
        "data": Path(data).name if data else "specdec's default prompts",
        "held_out": Provenance.read(source) is not None,
        "sampling": asdict(job.params),
    }
