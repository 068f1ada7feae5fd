"""From a parser's DocTags to Docling's document, which docling-core builds."""

import re

from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument, GraphCell, TableCell, TextItem
from docling_core.types.doc.tokens import DocumentToken
from PIL import Image

from specdec.errors import SpecdecError, first_line
from specdec.parsing.views import WHOLE_PAGE, Region

GRID = 500  # DocTags give coordinates in this many parts of the page's width and height
SMALLEST_BOX = 2  # docling-core fails on a picture without an area
BOX = re.compile(r"<loc_(\d{1,9})>" * 4)
KNOWN_TAGS = frozenset(DocumentToken.get_special_tokens())
NUMBERED_TAG = re.compile(r"</?(loc|key|value|link|section_header_level)_\d+>|<_[^<>]+_>")
LESS_THAN = "\U0010fffd"  # a private character, which stands in for a < of the page's own


def is_doctags(text: str) -> bool:
    return text.lstrip().startswith("<doctag>") or BOX.search(text) is not None


def on_whole_page(text: str, region: Region) -> str:
    """What the parser wrote for a region, with the coordinates of the page."""
    if region == WHOLE_PAGE or not is_doctags(text):
        return text
    left, top, right, bottom = region
    axes = [(left, right - left), (top, bottom - top)] * 2

    def moved(box: re.Match[str]) -> str:
        return locations(*(round(GRID * start + int(at) * size) for at, (start, size) in zip(box.groups(), axes)))

    # A line beside a cut looks like a header or a footer, and Markdown leaves those out.
    for furniture, is_inside in (("page_header", top > 0.25), ("page_footer", bottom < 0.75)):
        if is_inside:
            text = re.sub(rf"<(/?){furniture}>", r"<\1text>", text)
    return BOX.sub(moved, text)


def read_doctags(text: str) -> DoclingDocument:
    """One page, which measures GRID by GRID."""
    # docling-core would take the <stdio.h> of a listing for a tag, and drop it.
    tags = re.sub(r"<(?:[^<>]*>)?", keeping_text, BOX.sub(with_area, closed(text)))
    # Without an image, it would not say where list items are.
    page = DocTagsDocument.from_doctags_and_image_pairs([tags], [Image.new("1", (GRID, GRID))])
    try:
        document = DoclingDocument.load_from_doctags(page)
    except (ValueError, LookupError) as error:
        raise SpecdecError(f"docling-core cannot read these DocTags ({first_line(error)}).") from error
    document.pages[1].image = None
    for picture in document.pictures:
        picture.image = None
    for piece in pieces_of(document):
        piece.text = piece.text.replace(LESS_THAN, "<")
        if not isinstance(piece, TableCell):
            piece.orig = piece.orig.replace(LESS_THAN, "<")
    return document


def plain_text(text: str) -> str:
    """All that a page's DocTags give to the document, headers and footers included. Other text is left as it is."""
    return "\n".join(piece.text for piece in pieces_of(read_doctags(text))) if is_doctags(text) else text


def pieces_of(document: DoclingDocument) -> list[TextItem | TableCell | GraphCell]:
    """Everything that has a text."""
    charts = [picture.meta.tabular_chart for picture in document.pictures if picture.meta]
    tables = [table.data for table in document.tables] + [chart.chart_data for chart in charts if chart]
    cells = [cell for table in tables for cell in table.table_cells]
    return [*document.texts, *cells, *(cell for item in document.key_value_items for cell in item.graph.cells)]


def closed(text: str) -> str:
    """With the end tags that a text which breaks off lacks. docling-core drops an open element's text."""
    text = re.sub(r"</?\w*$", "", text).removesuffix("<fcel>")  # half a tag, and a cell without its text
    opened = dict.fromkeys(reversed(re.findall(r"<(\w+)>(?=<loc_|<list_item>)", text)))
    return text + "".join(f"</{tag}>" for tag in opened if text.rfind(f"<{tag}>") > text.rfind(f"</{tag}>"))


def keeping_text(match: re.Match[str]) -> str:
    is_tag = match[0] in KNOWN_TAGS or NUMBERED_TAG.fullmatch(match[0])
    return match[0] if is_tag else LESS_THAN + match[0][1:]


def with_area(box: re.Match[str]) -> str:
    left, top, right, bottom = (min(int(at), GRID) for at in box.groups())
    return locations(left, top, max(right, left + SMALLEST_BOX), max(bottom, top + SMALLEST_BOX))


def locations(*coordinates: int) -> str:
    return "".join(f"<loc_{coordinate}>" for coordinate in coordinates)
