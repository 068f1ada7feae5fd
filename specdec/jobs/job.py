"""What the stages of a command share. All that can be checked without the weights is checked on creation."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from specdec.data.bad_rows import BadRows, with_responses
from specdec.data.encoding import encode_samples
from specdec.data.lengths import PromptLengths
from specdec.data.loops import TOKEN_CAP
from specdec.data.mix import mixed
from specdec.data.pdfs import LONGEST_EDGE
from specdec.data.samples import Sample, TextSample, extras_of
from specdec.data.split import balanced, of_documents, split_samples
from specdec.data.variants import simulated_scan
from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.methods import read_checkpoint
from specdec.engine.settings import EngineSettings
from specdec.errors import require
from specdec.hardware import choose_device, choose_dtype
from specdec.jobs.self_prompts import SelfPrompts
from specdec.jobs.settings import Settings
from specdec.jobs.sources import read_source, sources_of, weights_of, with_own_keys
from specdec.sampling.params import SamplingParams
from specdec.targets.config import read_target_config
from specdec.targets.frontend import EncodedPrompt, Frontend
from specdec.targets.target import Target, load_target

# max_tokens for text, where none is given. A CPU could not answer hundreds of prompts at length in minutes.
TEXT_TOKENS = {"cpu": 80, "cuda": 256}
ONE_PROMPT_TOKENS = 512
MOST_WORKERS = 14
MOST_TEXT_WORKERS = 2
TEXTS_PER_WORKER = 4000  # fewer are encoded sooner than a worker starts


class Job:
    def __init__(self, settings: Settings, frontend: Frontend | None = None) -> None:
        self.settings, self.out = settings, Path(settings.out)
        self.device = choose_device(settings.device)
        self.decoding_dtype = choose_dtype(settings.target.dtype, self.device)
        self.training_dtype = choose_dtype(settings.train.dtype, self.device)
        self.frontend = frontend or Frontend(
            read_target_config(settings.target.path), settings.target.generation_config
        )
        self.loaded: Target | None = None
        self.sources, self.weights = sources_of(settings.data), weights_of(settings.data)
        bad_rows = BadRows(settings.data.skip_bad_rows)
        given = self.read_sources(bad_rows)
        self.has_pages = any(sample.is_page for samples in given.values() for sample in samples)
        require(not (self.has_pages and settings.data.mix), "data.mix takes no pages: put documents in one folder.")
        self.check_page_keys()
        self.params = self.sampling_params()
        self.check_target()
        config, engine = self.frontend.config, settings.engine
        self.context_limit = engine.context_limit(config) if engine.max_len else config.max_positions
        self.lengths = PromptLengths(self.frontend, self.context_limit)
        if settings.prompt is not None:
            self.lengths.measure(given[""][0])
        if not self.has_pages:
            given = {name: self.lengths.fitting(samples, bad_rows) for name, samples in given.items()}
        bad_rows.report(sum(map(len, given.values())))
        self.given, self.self_prompts = given, None
        if len(given) < len(self.sources):
            self.self_prompts = SelfPrompts(settings, self.frontend, self.context_limit, self.device.type)

    def read_sources(self, bad_rows: BadRows) -> dict[str, list[Sample]]:
        """All but the one that the target writes."""
        prompt, data, edge = self.settings.prompt, self.settings.data, self.settings.target.page_edge
        if prompt is None:
            samples = {}
            for name in (name for name, source in self.sources.items() if not source.self_made):
                with with_own_keys(name):
                    samples[name] = read_source(self.sources[name], self.frontend, bad_rows, edge)
            return samples
        require(data.path is None, "Give prompt= or data.path=, not both. Pages take theirs from data.instruction=.")
        require(not (data.self_made or data.mix), "Give prompt= without data=self or data.mix.")
        extras = extras_of([], data.chat_template_kwargs)
        return {"": [TextSample.from_prompt([{"role": "user", "content": prompt}], "prompt", extras)]}

    @cached_property
    def by_source(self) -> dict[str, list[Sample]]:
        """Its first use may have the target write prompts, so a command makes its checks before that."""
        return {name: self.given[name] if name in self.given else self.self_made(name) for name in self.sources}

    @cached_property
    def samples(self) -> list[Sample]:
        return [sample for samples in self.by_source.values() for sample in samples]

    def self_made(self, name: str) -> list[Sample]:
        assert self.self_prompts is not None
        self.write_prompts(self.self_prompts)
        source = replace(self.sources[name], path=str(self.self_prompts.path))
        bad_rows = BadRows(source.skip_bad_rows)
        samples = read_source(source, self.frontend, bad_rows)[: self.self_prompts.count]
        samples = self.lengths.fitting(samples, bad_rows)
        bad_rows.report(len(samples))
        return samples

    def write_prompts(self, prompts: SelfPrompts) -> None:
        prompts.complete(lambda: self.target(self.decoding_dtype))

    def sampling_params(self) -> SamplingParams:
        """Every field is given, so that the engine fills in none."""
        ours: dict[str, Any] = asdict(SamplingParams()) | {"max_tokens": self.max_tokens(), "stop": []}
        given = {name: value for name, value in vars(self.settings.sampling).items() if value is not None}
        return SamplingParams(**ours | dict(self.frontend.generation.defaults) | given)

    def max_tokens(self) -> int:
        if self.has_pages:
            return TOKEN_CAP
        return TEXT_TOKENS[self.device.type] if self.settings.prompt is None else ONE_PROMPT_TOKENS

    def check_page_keys(self) -> None:
        given = {"data.variants": self.settings.data.variants}
        given["evaluate.simulated_scans"] = self.settings.evaluate.simulated_scans
        for key, value in given.items():
            require(
                self.has_pages or not value, f"{key} is for PDFs and images, and the data has only prompts: unset it."
            )

    def check_target(self) -> None:
        config, engine = self.frontend.config, self.settings.engine
        require(config.reads_images or not self.has_pages, config.no_images)
        stops = self.params.stop_token_ids or ()
        require(
            max(stops, default=0) < config.vocab_size, f"sampling.stop_token_ids must be below {config.vocab_size}."
        )
        require(self.device.type == "cuda" or not engine.graphs, "engine.graphs=true needs a GPU: set it to null.")

    def engine_for(self, samples: Sequence[Sample]) -> EngineSettings:
        """Unless it is given, max_len is just what these need, since the cache reserves it for every slot."""
        engine = self.settings.engine
        if engine.max_len:
            return engine
        longest = self.page_tokens if self.has_pages else self.lengths.longest(samples)
        return replace(engine, max_len=min(self.context_limit, longest + self.params.max_tokens))

    @property
    def page_tokens(self) -> int:
        """Room for a page's prompt. Those are not encoded ahead, so their length is not known."""
        family = self.frontend.config.image_family
        assert family is not None
        return family.page_tokens(self.frontend.processor, self.settings.target.page_edge or LONGEST_EDGE)

    @cached_property
    def engine(self) -> EngineSettings:
        """For a stage that decodes every sample."""
        return self.engine_for(self.samples)

    @cached_property
    def split(self) -> tuple[list[Sample], list[Sample]]:
        """The samples to train on, and those held out."""
        data = self.settings.data
        training, held = split_samples(self.samples, data.held_out, data.held_out_documents, data.excluded_documents)
        training = of_documents(training, data.train_documents)
        if data.skip_bad_rows and self.settings.train.responses == "given":
            training = with_responses(training)
        self.offered = len(training)  # before data.max_train and a mix's weights leave some out
        if not data.mix:
            return balanced(training)[: data.max_train], held
        return mixed(balanced(training), self.by_source, self.weights, data.max_train), held

    def to_evaluate(self, unseen: Sequence[Sample]) -> list[Sample]:
        """Scans are made of the pages once those are chosen, so that they are the same pages as without."""
        chosen = list(unseen[: self.settings.evaluate.prompts])
        return [simulated_scan(page) for page in chosen] if self.settings.evaluate.simulated_scans else chosen

    def encode(self, samples: Sequence[Sample], hints: bool = False) -> Iterator[tuple[Sample, EncodedPrompt]]:
        on_gpu, workers = self.device.type == "cuda", self.workers_for(samples)
        reads_images = self.frontend.config.reads_images
        max_len = self.engine.context_limit(self.frontend.config) if self.has_pages else self.context_limit
        pin, skip = on_gpu and reads_images and workers > 0, self.has_pages or self.settings.data.skip_bad_rows
        return encode_samples(samples, self.frontend, max_len, workers, pin=pin, hints=hints, skip=skip)

    def workers_for(self, samples: Sequence[Sample]) -> int:
        if self.settings.data.workers is not None:
            return self.settings.data.workers
        if self.device.type != "cuda":  # they would only take cores from the model
            return 0
        reads_images = self.frontend.config.reads_images
        most = MOST_WORKERS if reads_images else min(MOST_TEXT_WORKERS, len(samples) // TEXTS_PER_WORKER)
        return max(0, min(most, len(os.sched_getaffinity(0)) - 2))

    def target(self, dtype: torch.dtype) -> Target:
        if self.loaded is None or self.loaded.dtype != dtype:
            self.loaded = None  # freed before the next is read
            own = self.settings.target
            self.loaded = load_target(self.frontend, self.device, dtype, own.backend, own.execution())
        return self.loaded

    def read_drafter(self, path: str | Path) -> Checkpoint:
        return read_checkpoint(path, self.frontend.config, self.settings.drafter)
