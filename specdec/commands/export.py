"""`specdec export`: a drafter for another engine, measured as that engine will see it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from specdec.drafters.checkpoint import Checkpoint, drafter_folder, host_copies
from specdec.drafters.exportable import Exportable
from specdec.drafters.methods import METHODS, is_trainable
from specdec.drafters.speculators import is_speculators
from specdec.drafters.vocabulary import VOCABULARY_FILE
from specdec.errors import SpecdecError, require, require_choice
from specdec.evaluation.evaluate import evaluate
from specdec.evaluation.stored_mode import exact_as_begun
from specdec.evaluation.summary import require_lossless
from specdec.export.launch_lines import launch_lines
from specdec.export.model_card import model_card
from specdec.jobs.evaluation import trained_path, unseen_samples
from specdec.jobs.job import Job
from specdec.jobs.resuming import Provenance, evaluation_settings
from specdec.jobs.settings import Settings
from specdec.keys import defaults
from specdec.storage.claim import claimed
from specdec.storage.files import read_json, replacing_folder, write_json, write_text
from specdec.storage.journal import Stages
from specdec.targets.config import TargetConfig
from specdec.targets.frontend import Frontend

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FIGURES = ("acceptance_length", "acceptance_interval", "acceptance_by_position", "prompts", "loops", "identical")
UNFINISHED = "export.partial.jsonl"  # the finished passes of the measurement
WRITTEN = {"config.json", "model.safetensors", "README.md", "export.json", "training.json"}
DEFAULTS = defaults("export")["export"]


@dataclass
class ExportOptions:
    layout: str | None = None
    check: bool = DEFAULTS["check"]
    measure: bool = DEFAULTS["measure"]

    def __post_init__(self) -> None:
        if self.layout is not None:
            require_choice("export.layout", self.layout, ("dflash", "flat", "speculators"))


@dataclass
class ExportSettings(Settings):
    export: ExportOptions = field(default_factory=ExportOptions)


def main(settings: ExportSettings) -> None:
    kind, options = settings.drafter.kind, settings.export
    require(is_trainable(settings.drafter), f"drafter={kind} cannot be exported: give one of {', '.join(METHODS)}.")
    with nullcontext() if options.check else claimed(settings.out, "export/"):
        job = Job(settings)
        path = trained_path(job)
        checkpoint, source = job.read_drafter(path), drafter_folder(path)
        if checkpoint.method is not None or not isinstance(checkpoint, Exportable):
            raise SpecdecError(
                f"{checkpoint.name} has a model or a drafter of your own, which other engines do not have: "
                "serve it with specdec serve."
            )
        with torch.device("meta"):  # where nothing is copied
            model = checkpoint.own_model()
        checkpoint.fill(model)  # it refuses a tensor that is missing, surplus or of another shape
        if options.check:
            check(job, checkpoint, source)
        else:
            write(job, checkpoint, source, options.layout or checkpoint.layouts[0], measuring=options.measure)


def served_dtype(target: TargetConfig) -> torch.dtype:
    """The type that the target's config names. SGLang runs a drafter in the one that its own config names."""
    dtype: Any = target.source.dtype or target.source.get_text_config().dtype
    return dtype or torch.float32


def find_cautions(checkpoint: Exportable, layout: str, target: Frontend) -> Iterator[str]:
    if target.config.layers - 1 in checkpoint.config.target_layer_ids:
        yield (
            "It reads the target's last layer, after the final norm as transformers gives it. "
            "vLLM gives that layer before the norm, and SGLang 1.0.1 not at all."
        )
    yield from checkpoint.cautions(layout, target)


def check(job: Job, checkpoint: Exportable, source: Path) -> None:
    raw, target = read_json(source / "config.json"), job.frontend.config
    layout = "speculators" if is_speculators(raw) else checkpoint.layouts[0]
    faults = list(checkpoint.faults(source, target))
    dtype, wanted = raw.get("dtype") or raw.get("torch_dtype") or "float32", served_dtype(target)
    if layout != "speculators" and dtype != (name := str(wanted).removeprefix("torch.")):
        faults.append(f"Its dtype is {dtype} and the target's {name}, so SGLang runs the two in different types.")
    for finding in (*find_cautions(checkpoint, layout, job.frontend), *faults):
        log.warning("%s", finding)
    if checkpoint.vocabulary is not None and (source / VOCABULARY_FILE).exists():
        log.warning("It drafts from %d tokens, and other engines from all.", len(checkpoint.vocabulary))
    require(not faults, f"{source} has faults for other engines ({len(faults)}, above): specdec export mends them.")
    print(f"{source} fits {target.name}, and has none of the known faults.")


def write(job: Job, checkpoint: Exportable, source: Path, layout: str, *, measuring: bool) -> None:
    target, destination, drafts = job.frontend.config, job.out / "export" / layout, checkpoint.block_size - 1
    choices = " or ".join(checkpoint.layouts)
    require(layout in checkpoint.layouts, f"{checkpoint.name} has no layout {layout}: use export.layout={choices}.")
    check_replaceable(destination, overwrite=job.settings.overwrite)
    export = checkpoint.export(layout, target, lambda: job.target(job.decoding_dtype))
    if checkpoint.copies:  # they are left out, which is right only if they are the target's
        checkpoint.check_copies(job.target(job.decoding_dtype))
    cautions = list(find_cautions(checkpoint, layout, job.frontend))
    record = {"format_version": FORMAT_VERSION, "layout": layout, "target": target.name, "cautions": cautions}

    with replacing_folder(destination) as folder:
        checkpoint.write(folder, export.config, host_copies(export.tensors, served_dtype(target)))
        if provenance := Provenance.read(source):
            provenance.save(folder)
        written = checkpoint.read(folder)
        record["measured"] = measure(job, written, checkpoint, source, layout) if measuring else None
        write_json(folder / "export.json", record)
        write_text(folder / "README.md", model_card(export, drafts, target, record))

    (job.out / UNFINISHED).unlink(missing_ok=True)

    for caution in cautions:
        log.warning("%s", caution)
    name = str(Path(target.name).expanduser())  # a shell leaves a quoted ~ as it is
    notes, lines = launch_lines(export, drafts, target, name, str(destination.absolute()))
    print(f"Wrote {destination}.", *notes, sep="\n")
    if lines:
        print("To serve it (these lines were not run):", *lines, sep="\n")


def check_replaceable(folder: Path, overwrite: bool) -> None:
    if folder.exists():
        require(overwrite, f"{folder} exists: choose another out=, or overwrite=true.")
        others = sorted({entry.name for entry in folder.iterdir()} - WRITTEN) if folder.is_dir() else [folder.name]
        require(not others, f"{folder} holds {', '.join(others)}, which no export wrote: choose another out=.")


def measure(job: Job, exported: Checkpoint, original: Checkpoint, source: Path, layout: str) -> dict[str, Any]:
    encoded = list(job.encode(unseen_samples(job, source)))
    require(encoded, "None of the prompts to measure on could be read: see the lines above.")
    # Other engines verify the drafter's chain alone.
    engine = job.engine_for([sample for sample, _ in encoded])
    engine = replace(engine, draft="chain", tree_nodes=None, lookup=False, recycle=False)
    # With the engine's own batch size, the timed runs are those that acceptance needs anyway.
    batch = min(engine.max_batch, len(encoded))
    settings = replace(job.settings.evaluate, batch_sizes=[batch], timed_prompts=len(encoded), transformers=False)

    made_with = evaluation_settings(job, [sample for sample, _ in encoded], source) | {"layout": layout}
    stages = Stages(job.out / UNFINISHED, made_with, overwrite=True)

    def run(checkpoint: Checkpoint, head: str) -> dict[str, Any]:
        def recall(name: str, compute: Callable[[], Any]) -> Any:
            return stages.recall(f"{head} head, {name}", compute)

        target = job.target(job.decoding_dtype)
        own = exact_as_begun(engine, target, stages)
        result = evaluate(target, checkpoint.new_drafter, encoded, job.params, own, settings, recall)
        require_lossless(result)
        return result

    result, subset = run(exported, "full"), None
    head = "the full head" if exported.vocabulary is None else f"its {len(exported.vocabulary):,} tokens"
    print(f"Acceptance length with {head}: {result['acceptance_length']:.2f}")
    if original.vocabulary is not None and exported.vocabulary is None:
        subset = run(original, "own")["acceptance_length"]
        print(f"With its own {len(original.vocabulary):,} tokens: {subset:.2f}")
        if subset > result["acceptance_interval"][1]:
            log.warning("The full head costs acceptance: train on from this drafter, with the default settings.")
    return {key: result[key] for key in (*FIGURES, "device", "dtype")} | {
        "acceptance_length_with_draft_vocabulary": subset,
        "data": job.settings.data.name or "specdec's default prompts",
        "held_out": Provenance.read(source) is not None,
        "sampling": asdict(job.params),
    }
