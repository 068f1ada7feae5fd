"""Turns PDFs and image files into one sample for each page."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from PIL.Image import Image, Resampling

from specdec.data.pdfs import LONGEST_EDGE, count_pages, page_text, render_page
from specdec.data.samples import NO_EXTRAS, Prompt, Sample, file_digest, id_of, with_extras
from specdec.errors import SpecdecError
from specdec.storage.images import IMAGE_SUFFIXES, open_image, page_frames

DOCUMENT_SUFFIXES = (".pdf", *IMAGE_SUFFIXES)
IMAGE_MARK = "{image}"  # where in an instruction the page stands; without it, the page comes first

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PageSample(Sample):
    path: Path
    index: int  # of the PDF's page or the image's frame
    instruction: str
    extras_json: str = NO_EXTRAS
    edge: int | None = None  # the longest, in pixels, which a PDF's page is given and an image is kept within

    def image(self) -> Image:
        try:
            if _is_pdf(self.path):
                return render_page(self.path, self.index, self.edge or LONGEST_EDGE)
            image = open_image(self.path, self.index)
        except SpecdecError as error:
            raise SpecdecError(f"{self.name} cannot be rendered: {error}") from None
        if self.edge is not None:
            image.thumbnail((self.edge, self.edge), Resampling.LANCZOS, reducing_gap=None)
        return image

    def prompt(self) -> Prompt:
        before, _, after = self.instruction.rpartition(IMAGE_MARK)
        content: list[dict[str, object]] = [{"type": "text", "text": before}] if before else []
        content.append({"type": "image", "image": self.image()})
        content += [{"type": "text", "text": after}] if after or not before else []
        return with_extras([{"role": "user", "content": content}], self.extras_json)

    def hint(self) -> str:
        try:
            return page_text(self.path, self.index) if _is_pdf(self.path) else ""
        except SpecdecError as error:
            log.warning("%s gets no hint: %s", self.name, error)
            return ""


def read_documents(
    files: Mapping[str, Path], instruction: str, extras_json: str = NO_EXTRAS, edge: int | None = None
) -> list[Sample]:
    """The pages of `files`, which are keyed by name. A file that cannot be read is skipped, unless all are such."""
    samples: list[Sample] = []
    faults: list[str] = []
    originals: dict[str, str] = {}
    for document, path in files.items():
        try:
            content = file_digest(path)
            indices = range(count_pages(path)) if _is_pdf(path) else page_frames(path)
        except SpecdecError as error:
            faults.append(str(error))
            continue
        if originals.setdefault(content, document) != document:
            log.info("%s is a copy of %s, and is read once", document, originals[content])
            continue
        absolute = path.absolute()
        for page, index in enumerate(indices, 1):
            identity = id_of([content, page, instruction, *([edge] if edge else [])], extras_json)
            name, source = f"{document}:{page}", (absolute, index, instruction, extras_json, edge)
            samples.append(PageSample(identity, name, content, *source, document=document, page=page))
    if len(files) == len(faults) == 1:
        raise SpecdecError(faults[0])
    for fault in faults:
        log.warning("Skipped: %s", fault)
    if faults and not samples:
        raise SpecdecError(f"None of the {len(files)} documents can be read. The first: {faults[0]}")
    if faults:
        log.warning("Skipped %d of %d documents, which cannot be read", len(faults), len(files))
    return samples


def _is_pdf(path: Path) -> bool:
    return path.suffix.lower() == ".pdf"
