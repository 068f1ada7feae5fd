"""`specdec generate`: decode one prompt to the terminal, or a workload to files."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from time import perf_counter
from typing import Any

from specdec.data.samples import Sample, file_digest
from specdec.data.split import select_samples
from specdec.drafters.sources import new_drafter
from specdec.engine.engine import Engine
from specdec.errors import SpecdecError, require
from specdec.evaluation.evaluate import describe_output
from specdec.jobs.job import Job
from specdec.jobs.resuming import drafting_settings, names_fingerprint, output_settings
from specdec.jobs.settings import Settings
from specdec.progress import progress_bar
from specdec.sampling.params import SamplingParams
from specdec.storage.claim import claimed
from specdec.storage.files import replacing_file, write_text, writing
from specdec.storage.journal import Journal, whole_lines
from specdec.targets.frontend import EncodedPrompt

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
HEADER_WITHOUT_SETTINGS = b'{"format_version": 1}\n'  # as 0.1.0 wrote it


def main(settings: Settings) -> None:
    is_given = settings.prompt or settings.data.path or settings.data.name
    require(is_given, "There is nothing to decode: give prompt=<text> or data.path=<file>.")
    if settings.prompt is not None:
        job = Job(settings)
        print_response(job, generation_engine(job))
        return
    with claimed(settings.out, "generations.jsonl", "pages/"):
        job = Job(settings)
        kept = {sample.group for sample in select_samples(job.samples, (), settings.data.excluded_documents)}
        job.samples = [sample for sample in job.samples if sample.group in kept]
        generations = Generations(job)
        if generations.is_complete:
            log.info("%s is complete already, with these settings. overwrite=true decodes it again.", generations.path)
        else:
            generations.write(generation_engine(job))


def generation_engine(job: Job) -> Engine:
    drafter = new_drafter(job.settings.drafter, job.frontend)
    job.engine.check_drafter(drafter)
    sized = replace(job.engine, max_batch=min(job.engine.max_batch, len(job.samples)))
    if job.settings.hints and job.has_pages:
        sized = sized.taking_hints(job.frontend.config, drafter)
    return Engine(job.target(job.decoding_dtype), drafter, sized)


@dataclass
class Generation:
    """A row of generations.jsonl, with its sample's place in the data as `id`."""

    id: str
    name: str
    loop: bool
    text: str
    finish_reason: str
    token_ids: list[int]
    step_lengths: list[int]
    refused_ids: list[int | None]


def print_response(job: Job, engine: Engine) -> None:
    start = perf_counter()
    for _, output in engine.stream([job.samples[0].prompt()], job.params):
        print(output.new_text(), end="", flush=True)
    print()
    log_summary([describe_output("prompt", output, page=False)], len(output.token_ids), perf_counter() - start)


class Generations:
    """A line in generations.jsonl for each sample, in the data's order, and a text file for each page.

    Until the last is decoded, the lines gather in generations.jsonl.partial in the order that they finish.
    """

    def __init__(self, job: Job) -> None:
        """Refuses to replace what other settings left."""
        self.job, self.path, self.pages = job, job.out / "generations.jsonl", job.out / "pages"
        made_with, overwrite = output_settings(job, job.samples), job.settings.overwrite
        header = {"format_version": FORMAT_VERSION, "made_with": made_with} | names_fingerprint(job.samples)
        self.header = json.dumps(header | {"drafted_with": drafting_settings(job, job.settings.drafter.path)}) + "\n"
        self.is_complete = self.path.exists() and not overwrite
        if self.is_complete and next(whole_lines(self.path), None) != self.header.encode():
            raise SpecdecError(f"{self.path} exists: choose another out=, or overwrite=true.")
        unfinished = job.out / "generations.jsonl.partial"
        if unfinished.is_file() and next(whole_lines(unfinished), None) == HEADER_WITHOUT_SETTINGS:
            with writing(unfinished):
                kept = unfinished.rename(job.out / f"generations.{file_digest(unfinished)[:8]}.jsonl")
            log.warning("%s does not name its settings, so decoding starts anew. It is kept as %s.", unfinished, kept)
        self.journal = Journal(unfinished, Generation, made_with, overwrite)

    def write(self, engine: Engine) -> None:
        if self.journal:
            log.info("Going on after %d of %d prompts", len(self.journal), len(self.job.samples))
        for sample, row in self.finished():  # the documents may have been renamed since
            self.write_page(sample, row["text"])
        start = perf_counter()
        tokens = self.decode(engine)
        seconds = perf_counter() - start
        require(self.journal, "None of the prompts could be read: see the lines above.")
        self.remove_stale_pages()
        with (
            replacing_file(self.path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(self.header)
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for _, row in self.finished())
        log_summary((row for _, row in self.finished()), tokens, seconds)
        self.journal.remove()
        log.info("Wrote %s%s", self.path, f", and each page under {self.pages}" if self.job.has_pages else "")

    def decode(self, engine: Engine) -> int:
        """The samples that the journal lacks. Returns the number of new tokens."""
        job, taken, tokens = self.job, [], 0
        places = {id(sample): place for place, sample in enumerate(job.samples) if str(place) not in self.journal}

        def requests() -> Iterator[tuple[EncodedPrompt, SamplingParams]]:
            for sample, prompt in job.encode([job.samples[place] for place in places.values()], job.settings.hints):
                taken.append(places[id(sample)])
                yield prompt, job.params.for_request(taken[-1])  # by its place, which no interruption changes

        first, second = tee(requests())
        with progress_bar("Generating", len(job.samples), len(self.journal)) as advance:
            for index, output in engine.stream((prompt for prompt, _ in first), (own for _, own in second)):
                if output.finish_reason is not None:
                    sample = job.samples[taken[index]]
                    row = describe_output(sample.name, output, sample.is_page)
                    self.journal.append(Generation(str(taken[index]), **row))
                    self.write_page(sample, output.text)
                    tokens += len(output.token_ids)
                    advance("")
        return tokens

    def finished(self) -> Iterator[tuple[Sample, dict[str, Any]]]:
        """In the data's order, each with its row of generations.jsonl."""
        for place, sample in enumerate(self.job.samples):
            if (found := self.journal.get(str(place))) is not None:
                yield sample, {key: value for key, value in vars(found).items() if key != "id"} | {"name": sample.name}

    def page_path(self, sample: Sample) -> Path:
        return self.pages / str(sample.document) / f"{sample.page:04}.txt"

    def write_page(self, sample: Sample, text: str) -> None:
        if sample.is_page:
            path = self.page_path(sample)
            with writing(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text + "\n")

    def remove_stale_pages(self) -> None:
        """Those that an earlier, longer version of a document left."""
        written = {self.page_path(sample) for sample, _ in self.finished() if sample.is_page}
        for document in {path.parent for path in written}:
            for path in set(document.glob("[0-9][0-9][0-9][0-9].txt")) - written:
                with writing(path):
                    path.unlink()


def log_summary(rows: Iterable[dict[str, Any]], new_tokens: int, seconds: float) -> None:
    """The speed is that of this attempt's `new_tokens`, prefill included."""
    outputs = tokens = steps = verified = loops = cut = 0
    for row in rows:
        outputs += 1
        tokens += len(row["token_ids"])
        steps += len(row["step_lengths"])
        verified += sum(row["step_lengths"])
        loops += row["loop"]
        cut += row["finish_reason"] == "length" and not row["loop"]
    per_step, rate = verified / steps if steps else 1, new_tokens / seconds
    log.info("%d tokens, %.2f per step. Decoding took %.2f s, at %.1f tokens/s.", tokens, per_step, seconds, rate)
    if loops:
        log.warning("The target loops in %d of %d outputs.", loops, outputs)
    if cut:
        log.warning("%d of %d outputs were cut short: raise sampling.max_tokens for more.", cut, outputs)
