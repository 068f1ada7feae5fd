"""The stage that gets responses and their features."""

import logging
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from specdec.data.samples import Sample, file_digest
from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.methods import read_checkpoint
from specdec.engine.bulk import LARGE_BATCH, BulkSettings
from specdec.engine.settings import EngineSettings
from specdec.errors import require
from specdec.hardware import release_memory
from specdec.jobs.early_drafter import layers_to_record, train_early_drafter
from specdec.jobs.resuming import rounded_cache
from specdec.jobs.training_job import TrainingJob
from specdec.progress import progress_bar
from specdec.storage.journal import Journal
from specdec.training.checkpoints import Checkpoints
from specdec.training.examples import Example, Examples, HeldExamples
from specdec.training.given import GivenResponses
from specdec.training.online import FeatureReader, OnlineExamples
from specdec.training.regenerate import Response, is_trainable, regenerate
from specdec.training.shards import CachedExamples

log = logging.getLogger(__name__)

ResponseFile = Journal[Response]
Responses = ResponseFile | GivenResponses


def open_responses(job: TrainingJob) -> Responses:
    return given_responses(job) if job.settings.train.responses == "given" else response_file(job)


def response_file(job: TrainingJob) -> ResponseFile:
    """With all that the ranks have written, in this attempt or an earlier one."""
    with job.ranks.main_first():
        file = Journal(job.out / "responses.jsonl", Response, job.response_settings, job.settings.overwrite)
        for path in sorted(job.out.glob("responses.rank*.jsonl")) if job.ranks.is_main else ():
            part = Journal(path, Response, job.response_settings, job.settings.overwrite)
            for response in part.values():
                if response.id not in file:
                    file.append(response)
            part.remove()
    return file


def given_responses(job: TrainingJob) -> GivenResponses:
    return GivenResponses(job.parts[0], job.frontend, job.settings.engine.max_len or job.frontend.config.max_positions)


def answer_prompts(
    job: TrainingJob, file: ResponseFile, layers: Sequence[int] = (), replayed: Container[str] = ()
) -> tuple[ResponseFile, dict[str, Example]]:
    """The file with every rank's responses, and with `layers` this rank's examples."""
    known, ranks, train = file, job.ranks, job.settings.train
    part = job.out / f"responses.rank{ranks.index}.jsonl"
    written = file if ranks.count == 1 else Journal(part, Response, file.made_with)
    tallies: dict[str, tuple[int, bool]] = {}  # which spare reading the new responses back

    def keep(response: Response) -> None:
        written.append(response)
        tallies[response.id] = tally(response)

    def is_decoded(sample: Sample) -> bool:
        return sample.id not in known or sample.id in replayed

    def is_wanted(sample: Sample) -> bool:
        return is_trainable(known[sample.id], train.keep_loops)

    def run(
        samples: list[Sample], layers: Sequence[int], replayed: Container[str], drafter: Checkpoint | None = None
    ) -> dict[str, Example]:
        """Stored responses are read again only for their features."""
        samples = [s for s in samples if s.id not in known or (layers and (s.id in replayed or is_wanted(s)))]
        if not samples:
            return {}
        engine = regeneration_engine(job, min(job.settings.regenerate.max_batch, len(samples)))
        made = regenerate(
            job.target(job.training_dtype),
            engine,
            job.encode(samples),
            len(samples),
            job.params,
            known,
            keep,
            layers,
            train.fp8_features,
            replayed,
            drafter=drafter.new_drafter() if drafter else None,
            keep_loops=train.keep_loops,
        )
        if job.device.type == "cuda":  # one small tensor left in the cache's block would keep all of it from a graph
            release_memory(job.device)
        return made

    own = [sample for sample in job.own_samples.values() if sample.id not in job.served]
    count, path = job.settings.regenerate.draft_after, job.settings.regenerate.drafter
    if count and any(map(is_decoded, own[count:])):
        recorded = layers_to_record(job, layers)
        first = run(own[:count], recorded, replayed)
        drafter = train_early_drafter(job, [first[s.id] for s in own[:count] if s.id in first], recorded)
        release_memory(job.device)
        examples = (first if layers else {}) | run(own[count:], layers, replayed, drafter)
    else:
        given = read_checkpoint(path, job.frontend.config) if path and any(map(is_decoded, own)) else None
        examples = run(own, layers, replayed, given)
    if strayed := [s for s in own if s.id in replayed and s.id not in examples and is_wanted(s)]:
        log.warning("%d responses decoded differently this time: their features will round differently.", len(strayed))
        examples |= run(strayed, layers, ())

    file = response_file(job) if ranks.count > 1 else file
    found = [tallies.get(sample.id) or tally(file[sample.id]) for sample in job.parts[0] if sample.id in file]
    served = [tally(job.served[sample.id]) for sample in job.parts[0] if sample.id in job.served]
    fate = "kept" if train.keep_loops else "left out"
    for source, counts in ((file.path, found), ("As served", served)):
        if counts:
            tokens, loops = map(sum, zip(*counts))
            log.info("%s: %d responses, %d tokens, %d loops %s", source, len(counts), tokens, loops, fate)
    return file, examples


def regeneration_engine(job: TrainingJob, batch: int) -> EngineSettings:
    samples, max_tokens = job.parts[0], job.params.max_tokens
    if batch <= LARGE_BATCH or job.has_pages:
        return replace(job.engine_for(samples), max_batch=batch)
    # max_len does not size this cache, so a bound will do, and that takes no tokenizing.
    bound = min(job.context_limit, max(job.lengths.at_most[sample.id] for sample in samples) + max_tokens)
    mean = fmean(job.lengths.longest([sample]) for sample in samples[:: len(samples) // LARGE_BATCH])
    engine = replace(job.settings.engine, max_batch=batch, max_len=bound)
    return BulkSettings(**asdict(engine), mean_len=round(mean) + max_tokens)


def tally(response: Response) -> tuple[int, bool]:
    return len(response.token_ids), response.finish_reason == "loop"


def gather_examples(
    job: TrainingJob, source: Responses, layers: Sequence[int], checkpoints: Checkpoints | None
) -> Examples:
    """Without `checkpoints`, no stored response is decoded again."""
    if isinstance(source, GivenResponses):
        examples = prefilled_examples(job, source, layers, replace(job.settings.engine, max_len=source.longest))
    elif job.settings.train.features == "memory":
        examples = recorded_examples(job, source, layers, checkpoints)
    else:
        stores: list[Any] = [job.served, answer_prompts(job, source)[0]]  # ChainMap's types ask for writable ones
        examples = prefilled_examples(job, ChainMap(*stores), layers, reading_engine(job))
    found = job.ranks.sum(torch.tensor(len(examples.sizes)))
    require(found, "No response has two tokens and no loop: check the prompts and sampling.max_tokens.")
    return examples


def recorded_examples(
    job: TrainingJob, file: ResponseFile, layers: Sequence[int], checkpoints: Checkpoints | None
) -> HeldExamples:
    """The features that decoding leaves. A resumed run decodes what its first attempt did, to get the same bits."""
    first = checkpoints.run["first_decoded"] if checkpoints else None
    first = len(file) if first is None else first
    # On a GPU the early drafter comes out differently each time, so most responses would stray and be read anyway.
    can_repeat = job.device.type != "cuda" or not job.settings.regenerate.draft_after
    if replayed := set(list(file)[first:] if can_repeat else ()):
        log.info("Decoding %d responses again, for the very features that training began with", len(replayed))
    by_id = answer_prompts(job, file, layers, replayed)[1]
    if checkpoints and job.ranks.is_main:
        checkpoints.note(first_decoded=first)
    numbered = ((number, by_id[sample.id]) for number, sample in job.own_samples.items() if sample.id in by_id)
    read = all_examples(online_examples(job, job.served, layers, reading_engine(job))) if job.served else ()
    return HeldExamples(chain(numbered, read), job.frontend.config.vocab_size, job.device)


def reading_engine(job: TrainingJob) -> EngineSettings:
    """With room for the responses that were served, which sampling.max_tokens does not bound."""
    engine = job.engine_for(job.parts[0])
    return replace(engine, max_len=max(engine.max_len or 0, job.served.longest))


def online_examples(
    job: TrainingJob, responses: Mapping[str, Response], layers: Sequence[int], engine: EngineSettings
) -> OnlineExamples:
    train = job.settings.train
    answered = {n: s for n, s in job.own_samples.items() if s.id in responses}
    samples = {n: s for n, s in answered.items() if is_trainable(responses[s.id], train.keep_loops)}
    tokens = train.tokens if train.features == "online" else engine.prefill_tokens
    reader = FeatureReader(job.target(job.training_dtype), engine, layers, tokens, train.fp8_features)
    return OnlineExamples(reader, samples, responses, job.encode)


def prefilled_examples(
    job: TrainingJob, responses: Mapping[str, Response], layers: Sequence[int], engine: EngineSettings
) -> Examples:
    train, online = job.settings.train, online_examples(job, responses, layers, engine)
    if train.features == "disk":
        root = Path(train.features_dir).expanduser() if train.features_dir else job.out / "features"
        return CachedExamples(online, root, target_identity(job), job.ranks)
    if train.features == "memory":
        return HeldExamples(all_examples(online), job.frontend.config.vocab_size, job.device)
    return online


def all_examples(online: OnlineExamples) -> Iterator[tuple[int, Example]]:
    with progress_bar("Reading responses", len(online.sizes)) as advance:
        for pair in zip(online.sizes, online.load(list(online.sizes)), strict=True):
            yield pair
            advance("")


def target_identity(job: TrainingJob) -> object:
    """Its weights, how they are run, and its configs, which also say how images are prepared."""
    folders = filter(None, (job.frontend.config.folder, job.frontend.config.adapter))
    configs = [file_digest(path) for folder in folders for path in sorted(folder.glob("*config.json"))]
    settings = {key: getattr(job.settings.target, key) for key in ("backend", "fuse_quantization", "fp4_activations")}
    return [job.response_settings["target_fingerprint"], settings | rounded_cache(job.settings.engine), configs]
