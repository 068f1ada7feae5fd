"""A document's parsed pages as one Markdown text, or as Docling's JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from docling_core.types.doc.base import BoundingBox, Size
from docling_core.types.doc.document import BaseMeta, DoclingDocument, PageItem, ProvenanceItem
from docling_core.types.doc.labels import DocItemLabel

from specdec.data.documents import PageSample
from specdec.errors import SpecdecError
from specdec.parsing.doctags import GRID, is_doctags, read_doctags
from specdec.parsing.documents import size_of
from specdec.parsing.pages import ParsedPage
from specdec.parsing.words import UNSPACED

FULL_LINE = 0.8  # of a long line's length; a shorter one ends its paragraph
LIST_ITEM = re.compile(r"\d{1,2}[.)] |[\u2022\u25e6\u25cf]")
UNSPACED_BREAK = re.compile(r"(?<=[{0}])\n(?=[{0}])".format(UNSPACED + "\u3001-\u301f\uff01-\uff1f"))  # or its marks
MARKDOWN_SYNTAX = re.compile(r"[\\`*_<\[$]|^[#>~]|&(?=#?\w+;)")

Pages = Sequence[tuple[PageSample, ParsedPage]]


def as_markdown(pages: Pages) -> str:
    blocks = []
    for sample, page in pages:
        if note := page.note():
            blocks.append(f"<!-- specdec: page {sample.page} {note} -->")
        if page.is_text_layer:
            blocks += [MARKDOWN_SYNTAX.sub(r"\\\g<0>", paragraph) for paragraph in paragraphs(page.text)]
        elif is_doctags(page.text):
            blocks.append(read_doctags(page.text).export_to_markdown(include_picture_classification=False))
        else:  # a code block that breaks off would take in the pages after it
            is_open = page.source == "incomplete" and page.text.count("```") % 2
            blocks.append(page.text.strip() + ("\n```" if is_open else ""))
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_json(pages: Pages) -> str:
    document = DoclingDocument.concatenate([page_document(page) for _, page in pages])
    document.name = PurePosixPath(str(pages[0][0].document)).stem
    # The pages are numbered from 1 so far, and square.
    real = [PageItem(page_no=sample.page or 1, size=real_size(sample)) for sample, _ in pages]
    document.pages = {page.page_no: page for page in real}
    for place in places(document):
        page = real[place.page_no - 1]
        place.page_no = page.page_no
        place.bbox = place.bbox.resize_by_scale(page.size.width / GRID, page.size.height / GRID)
    if notes := {str(sample.page): f"page {sample.page} {page.note()}" for sample, page in pages if page.note()}:
        document.body.meta = BaseMeta()
        document.body.meta.set_custom_field("specdec", "pages", notes)
    return json.dumps(document.export_to_dict(coord_precision=2), indent=2, ensure_ascii=False) + "\n"


FORMATS = {"markdown": (".md", as_markdown), "json": (".json", as_json)}


def paragraphs(text_layer: str) -> Iterator[str]:
    lines = [line.strip() for line in text_layer.splitlines() if line.strip()]
    lengths, start = sorted(map(len, lines)), 0
    for end, line in enumerate(lines, 1):
        if end == len(lines) or len(line) < FULL_LINE * lengths[len(lines) * 3 // 4] or LIST_ITEM.match(lines[end]):
            yield UNSPACED_BREAK.sub("", "\n".join(lines[start:end])).replace("\n", " ")
            start = end


def page_document(page: ParsedPage) -> DoclingDocument:
    """Text that has no coordinates gets those of the whole page."""
    if not page.is_text_layer and is_doctags(page.text):
        return read_doctags(page.text)
    document = DoclingDocument(name=page.name)
    document.add_page(1, Size(width=GRID, height=GRID))
    for text in filter(None, paragraphs(page.text) if page.is_text_layer else [page.text.strip()]):
        place = ProvenanceItem(page_no=1, bbox=BoundingBox(l=0, t=0, r=GRID, b=GRID), charspan=(0, len(text)))
        document.add_text(DocItemLabel.TEXT, text, prov=place)
    return document


def places(document: DoclingDocument) -> Iterator[ProvenanceItem]:
    for item in (*document.texts, *document.tables, *document.pictures, *document.key_value_items):
        yield from item.prov
    yield from (cell.prov for item in document.key_value_items for cell in item.graph.cells if cell.prov)


def real_size(sample: PageSample) -> Size:
    width = height = float(GRID)
    with suppress(SpecdecError):  # such a page is marked already
        width, height = size_of(sample)
    return Size(width=width, height=height)
