"""`specdec bench`. A suite is a function from the settings to rows, which are printed and saved under its name."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from specdec.bench.check import check_decoding
from specdec.bench.decoding import StandardSettings, time_decoding, time_ladder
from specdec.bench.drafts import DraftsSettings, compare_drafts
from specdec.bench.exact import time_exactness
from specdec.bench.profile import profile_steps
from specdec.bench.quantized import QuantizedSettings, time_fusions, time_gemms
from specdec.bench.recurrent import RecurrentSettings, measure_memory, time_kernels
from specdec.bench.server import ServerBenchSettings, compare_with_engine
from specdec.bench.serving import ServingSettings, time_first_tokens, time_serving
from specdec.bench.training import TrainingBenchSettings, time_training
from specdec.data.samples import file_digest
from specdec.errors import require, require_choice
from specdec.hardware import choose_device, describe_device
from specdec.keys import PathText, defaults
from specdec.report.terminal import print_rows
from specdec.storage.claim import claimed
from specdec.storage.files import write_json
from specdec.storage.journal import Stages, compute_anew

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass
class BenchSettings:
    out: PathText
    seed: int
    device: str
    suites: list[str]
    standard: StandardSettings
    recurrent: RecurrentSettings
    training: TrainingBenchSettings
    server: ServerBenchSettings
    quantized: QuantizedSettings
    drafts: DraftsSettings
    serving: ServingSettings = field(default_factory=lambda: ServingSettings(**defaults("bench")["serving"]))

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**31, f"seed is {self.seed}: give an integer from 0 to {2**31 - 1}.")
        require(self.suites, f"suites is empty: list some of {', '.join(SUITES)}.")
        for name in self.suites:
            require_choice("A suite", name, tuple(SUITES))


@dataclass
class Suite:
    title: str
    groups: str  # of the keys that `run` gets before the device, with spaces between
    run: Callable[..., list[dict[str, Any]]]
    needs_gpu: bool = False
    reads_models: bool = False  # then it is never recalled, since their weights and data may have changed


FORCED = "with random weights and forced acceptance"
SUITES = {
    "decode": Suite(f"Per user, {FORCED}", "standard", time_decoding),
    "ladder": Suite(f"The ladder, {FORCED}", "standard", time_ladder, needs_gpu=True),
    "profile": Suite(f"A step, {FORCED}", "standard", profile_steps, needs_gpu=True),
    "check": Suite("Unforced, with random weights", "standard", check_decoding),
    "serving": Suite(f"Random arrivals, {FORCED}", "standard serving", time_serving),
    "first_token": Suite("One request's first token, with random weights", "standard serving", time_first_tokens),
    "exact": Suite("Usual and exact kernels, with random weights", "standard", time_exactness, needs_gpu=True),
    "kernels": Suite("Recurrent kernels, per layer", "recurrent", time_kernels, needs_gpu=True),
    "memory": Suite("Recurrent memory, per request", "recurrent", lambda settings, _: measure_memory(settings)),
    "training": Suite("A training step", "training", time_training),
    "server": Suite("Streaming clients", "server", compare_with_engine, reads_models=True),
    "drafts": Suite("Each draft, and the automatic choice", "drafts", compare_drafts, reads_models=True),
    "gemms": Suite("The 4B body's GEMMs, microseconds", "quantized", time_gemms, needs_gpu=True),
    "fusions": Suite("Fused rounding, microseconds", "quantized", time_fusions, needs_gpu=True),
}


def main(settings: BenchSettings) -> None:
    device, path = choose_device(settings.device), Path(settings.out) / "bench.json"
    on_gpu = device.type == "cuda"
    if skipped := [name for name in settings.suites if SUITES[name].needs_gpu and not on_gpu]:
        notice = f"There is no GPU in use, so these suites cannot run: {', '.join(skipped)}."
        require(skipped != settings.suites, f"{notice} Use a machine that has one.")
        log.warning(notice)
    results = {}
    about = {"device": describe_device(device), "torch": torch.__version__, "settings": asdict(settings)}
    folders = (Path(settings.standard.shape), Path(settings.training.shape))
    shapes = [file_digest(file) for folder in folders for file in sorted(folder.glob("*.json"))]
    with claimed(settings.out, path.name), torch.no_grad(), torch.cuda.device(device if on_gpu else -1):
        stages = Stages(path.with_name("bench.partial.jsonl"), about | {"shapes": shapes}, overwrite=True)
        for name in settings.suites:
            if name not in skipped:
                torch.manual_seed(settings.seed)
                suite = SUITES[name]
                recall = compute_anew if suite.reads_models else stages.recall
                groups = [getattr(settings, group) for group in suite.groups.split()]
                results[name] = recall(name, partial(suite.run, *groups, device))
                print_rows(suite.title, results[name])
                # After each suite, so that one that fails loses none of the others.
                write_json(path, {"format_version": FORMAT_VERSION, **about, "skipped": skipped, "suites": results})
        stages.remove()
    log.info("Measured on %s. Details: %s", about["device"], path)
