"""Every kind of draft against the automatic choice, with a real target, drafter and prompts."""

import gc
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from math import ceil, inf
from time import perf_counter
from typing import Any

import torch

from specdec.bench.shapes import randomize
from specdec.data.reading import DEFAULT_PROMPTS, read_samples
from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.methods import read_checkpoint
from specdec.engine.automatic import MOST_TREE_TOKENS
from specdec.engine.output import Output
from specdec.engine.seams import OpenEngine
from specdec.engine.settings import EngineSettings
from specdec.errors import require, require_positive
from specdec.evaluation.transcripts import remembering_images
from specdec.keys import PathText
from specdec.sampling.params import SamplingParams
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend
from specdec.targets.target import load_target

LEAST_FULL = 0.75  # the clock stops when fewer than this share of the batch's requests are left
AUTOMATIC = ("auto", "auto, random weights")


@dataclass
class DraftsSettings:
    target: PathText
    drafter: PathText | None
    data: PathText | None
    prompts: int
    batch_sizes: list[int]
    tree_sizes: list[int]
    steps: int
    max_tokens: int
    temperature: float
    full_head: bool

    def __post_init__(self) -> None:
        require_positive("drafts", self, "prompts", "steps")
        require(self.max_tokens > 1, "drafts.max_tokens must be 2 or more, since the first token is not timed.")
        require(min(self.batch_sizes, default=0) > 0, "drafts.batch_sizes must list sizes of 1 or more.")
        SamplingParams(temperature=self.temperature)
        for nodes in self.tree_sizes:
            EngineSettings(draft="tree", tree_nodes=nodes)


@dataclass
class Tally:
    rounds: int = 0
    steps: int = 0
    seconds: float = 0.0
    outputs: list[Output] = field(default_factory=list)

    def row(self) -> dict[str, Any]:
        tokens = sum(sum(output.step_lengths) for output in self.outputs)
        drafts = Counter(drafts for output in self.outputs for drafts in output.step_drafts)
        usual, times = drafts.most_common(1)[0]
        return {
            "tokens_per_second": tokens / self.seconds,
            "acceptance": tokens / drafts.total(),
            "steps": self.steps,
            "usual_drafts": f"{usual} ({times / drafts.total():.0%})",
        }


class Workload:
    def __init__(self, settings: DraftsSettings, device: torch.device) -> None:
        require(settings.drafter, "The suite drafts needs a trained drafter: set drafts.drafter and drafts.target.")
        frontend = Frontend(read_target_config(settings.target))
        checkpoint = read_checkpoint(str(settings.drafter), frontend.config)
        samples = read_samples(settings.data or DEFAULT_PROMPTS)
        spread = samples[:: max(1, len(samples) // settings.prompts)][: settings.prompts]
        self.settings, self.prompts = settings, [frontend.encode(sample.prompt()) for sample in spread]
        self.target = load_target(frontend, device)
        self.trained = checkpoint.with_full_head() if settings.full_head else checkpoint
        copies = {name: tensor.clone() for name, tensor in self.trained.tensors.items()}
        self.useless = replace(self.trained, tensors=randomize(copies))
        largest = EngineSettings(draft="auto").tree_sizes(frontend.config)[-1:]
        self.tree_sizes = [nodes for nodes in settings.tree_sizes if nodes <= max(largest, default=0)]

    def compare(self, batch: int) -> list[dict[str, Any]]:
        """Whatever drafts with the trained weights decodes the same responses as the chain."""
        auto: dict[str, Any] = {"draft": "auto", "tree_nodes": max(self.tree_sizes, default=None)}
        steps = self.settings.steps
        tallies = {"plain": self.time(batch, None, steps=steps), "chain": self.time(batch, self.trained)}
        rounds = tallies["chain"].rounds
        for nodes in self.tree_sizes:
            if batch * nodes <= 2 * MOST_TREE_TOKENS:
                tallies[f"tree {nodes}"] = self.time(batch, self.trained, rounds, draft="tree", tree_nodes=nodes)
        tallies[AUTOMATIC[0]] = self.time(batch, self.trained, rounds, **auto)
        tallies[AUTOMATIC[1]] = self.time(batch, self.useless, steps=steps, **auto)

        rows = {name: tally.row() for name, tally in tallies.items()}
        best = max(row["tokens_per_second"] for name, row in rows.items() if name not in AUTOMATIC)
        for row in rows.values():
            row["over_plain"] = row["tokens_per_second"] / rows["plain"]["tokens_per_second"]
            row["of_best"] = row["tokens_per_second"] / best
        return [{"batch": batch, "draft": name, **row} for name, row in rows.items()]

    def time(
        self, batch: int, checkpoint: Checkpoint | None, rounds: int = 0, steps: float = inf, **drafts: Any
    ) -> Tally:
        """A new engine, for `rounds` batches or until it has taken the settings' steps, and for `steps` at most."""
        gc.collect()  # the last engine's cache
        settings, fewest, tally = self.settings, ceil(LEAST_FULL * batch), Tally()
        max_len = max(len(prompt.token_ids) for prompt in self.prompts) + settings.max_tokens
        drafter = None if checkpoint is None else checkpoint.new_drafter()
        # A batch may hold a prompt several times, and would read shared pages faster than real requests do.
        # Left unset, `exact` could give chains other kernels than trees.
        sized = EngineSettings(batch, max_len, prefix_cache=False, exact=False, **drafts)
        engine = OpenEngine(self.target, drafter, sized)
        engine.warm_up_from(fewest)
        params = SamplingParams(settings.max_tokens, settings.temperature, seed=0)
        requests = enumerate(cycle(self.prompts))
        while tally.rounds < rounds if rounds else tally.steps < settings.steps:
            outputs = [engine.add(prompt, params.for_request(number)) for number, prompt in islice(requests, batch)]
            engine.prefill(outputs)
            running, began = sum(output.finish_reason is None for output in outputs), perf_counter()
            require(running >= fewest, "Too many responses end with their first token: use other prompts.")
            while running >= fewest and tally.steps < steps:
                running -= sum(output.finish_reason is not None for output in engine.step())
                tally.steps += 1
            tally.seconds += perf_counter() - began
            tally.rounds, tally.outputs = tally.rounds + 1, tally.outputs + outputs
            for output in outputs:
                engine.abort(output)
        return tally


def compare_drafts(settings: DraftsSettings, device: torch.device) -> list[dict[str, Any]]:
    workload = Workload(settings, device)
    with remembering_images(workload.target):  # every engine reads the same pages, and the tower is not what is timed
        return [row for batch in settings.batch_sizes for row in workload.compare(batch)]
