"""`specdec parse`: PDFs and images to one Markdown or JSON file each."""

import logging
from collections import Counter, defaultdict
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from specdec.commands.generate import generation_engine
from specdec.data.bad_rows import BadRows
from specdec.data.documents import PageSample, read_documents
from specdec.data.samples import Sample, extras_of
from specdec.data.split import select_samples
from specdec.errors import SpecdecError, require, require_choice
from specdec.jobs.job import Job
from specdec.jobs.resuming import output_settings
from specdec.jobs.settings import Settings
from specdec.keys import PathText, defaults
from specdec.parsing.documents import Document, find_files, page_ranges, read_each
from specdec.parsing.folder import PAGES_FILE, Folder
from specdec.parsing.formats import FORMATS
from specdec.parsing.parser import Parser
from specdec.parsing.views import RETRIES
from specdec.parsing.workers import page_workers
from specdec.progress import progress_bar
from specdec.storage.claim import claimed

log = logging.getLogger(__name__)

PARSE = defaults("parse")
MOST_TEXTS_AHEAD = 16  # a whole folder would otherwise wait in memory, when only the format changes


@dataclass
class ParseSettings(Settings):
    documents: list[PathText] | None = None
    pages: str | None = None
    format: str = PARSE["format"]
    retries: list[str] = field(default_factory=PARSE["retries"].copy)
    min_f1: float = PARSE["min_f1"]

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.documents or self.data.path, "There is nothing to parse: name a PDF, an image or a folder.")
        require(not (self.documents and self.data.path), "Name the documents as words or as data.path=, not both.")
        require(not (self.data.mix or self.data.self_made), "parse reads documents: unset data=self and data.mix.")
        require_choice("format", self.format, tuple(FORMATS))
        for retry in self.retries:
            require_choice("An item of retries", retry, tuple(RETRIES))
        require(0 <= self.min_f1 <= 1, f"min_f1 is {self.min_f1}: give a number from 0 to 1.")


def main(settings: ParseSettings) -> None:
    ranges, files = page_ranges(settings.pages), find_files(settings.documents or [str(settings.data.path)])
    with claimed(settings.out, PAGES_FILE):
        job = ParseJob(settings, files, ranges)
        folder = Folder(job.out, job.made_with(), settings.format, settings.overwrite)
        unwritten = [document for document in job.documents if folder.needs_writing(document)]
        with page_workers(job.workers_for(job.samples)) as workers:
            writer = Writer(folder, unwritten, workers)
            writer.write_texts(wait=True)
            pages_a_second = parse_pages(job, writer, workers) if writer.missing else None
        log_summary(job, writer, pages_a_second)
        unseen = [
            f"No page of {document.pages[0].path} could be given to the parser: see the lines above."
            for document in writer.documents
            if not any(folder.is_parsed(page.id) for page in document.pages)
        ]
        if faults := job.faults + unseen + writer.faults:
            raise SpecdecError(f"{len(faults)} of {len(files)} documents failed. The first: {faults[0]}")


class ParseJob(Job):
    settings: ParseSettings

    def __init__(self, settings: ParseSettings, files: dict[str, Path], ranges: list[range]) -> None:
        data, (suffix, _) = settings.data, FORMATS[settings.format]
        extras, edge = extras_of([], data.chat_template_kwargs), settings.target.page_edge
        read = partial(read_documents, instruction=data.instruction, extras_json=extras, edge=edge)
        readable, self.faults = read_each(files, read, ranges, suffix)
        first_pages = [document.pages[0] for document in readable]
        kept = {page.group for page in select_samples(first_pages, (), data.excluded_documents)}
        self.documents = [document for document in readable if document.pages[0].group in kept]
        self.skipped = len(files) - len(readable)
        super().__init__(settings)

    def read_sources(self, bad_rows: BadRows) -> dict[str, list[Sample]]:
        return {"": [page for document in self.documents for page in document.pages]}

    def made_with(self) -> dict[str, Any]:
        """Not the documents, so that a folder may grow: a page is known by its file's content."""
        own, of_outputs = self.settings, output_settings(self, [])
        del of_outputs["data_fingerprint"]
        of_outputs["target"]["page_edge"] = own.target.page_edge
        prompt = {"instruction": own.data.instruction, "chat_template_kwargs": own.data.chat_template_kwargs}
        return of_outputs | {"data": prompt, "retries": own.retries, "min_f1": own.min_f1}


class Writer:
    """Has each document joined once the folder has its last page. A worker's text is written when a page next ends."""

    def __init__(self, folder: Folder, documents: list[Document], workers: Executor) -> None:
        self.folder, self.documents, self.workers = folder, documents, workers
        self.texts: dict[Future[str], Document] = {}  # those that the workers have been asked for
        self.faults: list[str] = []
        self.missing: dict[str, PageSample] = {}  # by id, so that the pages of a copy are parsed once
        self.waiting: dict[str, list[Document]] = defaultdict(list)  # by the id of a page that they lack
        self.pages_left: Counter[str] = Counter()
        for document in documents:
            for page in document.pages:
                if not folder.is_parsed(page.id):
                    self.missing.setdefault(page.id, page)
                    self.waiting[page.id].append(document)
                    self.pages_left[document.file] += 1
            self.write_if_whole(document)

    def page_ended(self, page_id: str) -> None:
        for document in self.waiting.pop(page_id):
            self.pages_left[document.file] -= 1
            self.write_if_whole(document)

    def write_if_whole(self, document: Document) -> None:
        if not self.pages_left[document.file]:
            self.texts[self.workers.submit(self.folder.as_text, self.folder.pages_of(document))] = document
        self.write_texts(wait=len(self.texts) > MOST_TEXTS_AHEAD)

    def write_texts(self, wait: bool) -> None:
        for text in [text for text in self.texts if wait or text.done()]:
            try:
                self.folder.write(self.texts.pop(text), text.result())
            except SpecdecError as error:  # such as a name that is too long, which must not hold up other documents
                log.warning("%s", error)
                self.faults.append(str(error))


def parse_pages(job: ParseJob, writer: Writer, workers: Executor) -> float:
    """Returns the pages a second, with rendering, retries and writing, but without loading the target."""
    samples, total, own = list(writer.missing.values()), len({page.id for page in job.samples}), job.settings
    if len(samples) < total:
        log.info("Going on after %d of %d pages", total - len(samples), total)
    parser = Parser(generation_engine(job), job.params, own.retries, own.min_f1, workers)
    start = perf_counter()
    with progress_bar("Parsing", total, total - len(samples)) as advance:
        for page in parser.parse(samples, job.encode(samples, own.hints)):
            writer.folder.pages.append(page)
            writer.page_ended(page.id)
            advance("")
    writer.write_texts(wait=True)
    return len(samples) / (perf_counter() - start)


def log_summary(job: ParseJob, writer: Writer, pages_a_second: float | None) -> None:
    """It counts the pages of earlier runs too, since they are in the documents."""
    parsed, documents = writer.folder.pages, job.documents
    sources = Counter(parsed[page.id].source for page in job.samples if page.id in parsed)
    where = f"{len(documents) - len(writer.faults)} documents are in {job.out}"
    if len(documents) == 1 and not writer.faults:
        where = f"The document is in {job.out / documents[0].file}"
    line = (
        f"{where}. Pages: {sources.total()}, of which {sources['retried']} parsed on a retry, "
        f"{sources['text_layer']} from the text layer, {sources['doubtful']} doubtful and "
        f"{sources['incomplete']} incomplete."
    )
    line += f" Blank: {sources['blank']}." if sources["blank"] else ""
    line += f" Documents skipped: {job.skipped}." if job.skipped else ""
    line += f" {pages_a_second:.3g} pages a second." if pages_a_second else " No page had to be parsed anew."
    log.log(logging.WARNING if job.skipped or sources["parsed"] < sources.total() else logging.INFO, "%s", line)
