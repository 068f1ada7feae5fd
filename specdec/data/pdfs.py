"""Counts and renders the pages of a PDF, as a viewer shows them, and reads their text layer."""

import atexit
import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pypdfium2 as pdfium
import pypdfium2.raw as raw
from PIL import Image

from specdec.errors import SpecdecError, first_line, require

LONGEST_EDGE = 2048  # what the Idefics3 processors scale a page to
# PDFium marks a hyphen that ends a line with U+FFFE. Parsers mostly write quotes and dashes in ASCII.
AS_PARSED = str.maketrans("\u201c\u201d\u2018\u2019\u2212\u2013\u2014", "\"\"''---", "\ufffe")

PAGES_PER_OPENING = 200  # an open document keeps all that it has parsed, its scans too

# PDFium is not thread-safe, and a worker must not be forked from the middle of a call.
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class OpenDocuments:
    """Finding a page in a newly opened document takes longer the more pages it has."""

    def __init__(self) -> None:
        self.documents: dict[object, pdfium.PdfDocument] = {}
        self.pages_read, self.process = 0, os.getpid()

    def get(self, path: Path) -> pdfium.PdfDocument:
        # A forked worker would share each file's position with its parent.
        if self.pages_read >= PAGES_PER_OPENING or self.process != os.getpid():
            self.close()
        self.pages_read += 1
        status = path.stat()
        if (key := (path, status.st_ino, status.st_size, status.st_mtime_ns)) not in self.documents:
            document = pdfium.PdfDocument(path)
            document.init_forms()
            self.documents[key] = document
        return self.documents[key]

    def close(self) -> None:
        while self.documents:
            self.documents.popitem()[1].close()
        self.pages_read, self.process = 0, os.getpid()


_open_documents = OpenDocuments()
atexit.register(_open_documents.close)  # or pypdfium2 would list them on stderr


def count_pages(path: Path) -> int:
    # Given the path of a PDF without pages, pypdfium2 would report the fault of whichever file failed last.
    with _reading(path), closing(pdfium.PdfDocument(raw.FPDF_LoadDocument(bytes(path), None) or path)) as document:
        require(len(document), f"{path} has no pages: replace it.")
        return len(document)


def render_page(path: Path, index: int, edge: int = LONGEST_EDGE) -> Image.Image:
    with _reading(path), closing((document := _open_documents.get(path))[index]) as page:
        width, height = _pixel_size(page.get_width(), page.get_height(), edge)
        with closing(pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx, rev_byteorder=True)) as bitmap:
            raw.FPDFBitmap_FillRect(bitmap, 0, 0, width, height, 0xFFFFFFFF)
            # Not page.render(), which takes one scale and rounds up, at times to 2,049.
            placement = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER)
            raw.FPDF_RenderPageBitmap(*placement)
            if document.formenv:
                raw.FPDF_FFLDraw(document.formenv, *placement)
            return Image.frombytes("RGB", (width, height), bitmap.buffer, "raw", "RGBX")


def page_size(path: Path, index: int) -> tuple[float, float]:
    with _reading(path), closing(_open_documents.get(path)[index]) as page:
        return page.get_size()


def page_lines(path: Path, index: int) -> str:
    """The text layer with its own line ends and characters, but for hyphens that split a word and control codes."""
    with _reading(path), closing(_open_documents.get(path)[index]) as page:
        return re.sub("[\0-\x08\x0b-\x1f\ufffe]", "", page.get_textpage().get_text_range())


def page_text(path: Path, index: int) -> str:
    """The text layer as running text, the way that a parser writes a paragraph. A scan has none."""
    with _reading(path), closing(_open_documents.get(path)[index]) as page:
        return " ".join(page.get_textpage().get_text_range().translate(AS_PARSED).split())


def _pixel_size(width: float, height: float, edge: int) -> tuple[int, int]:
    """The processor wants even edges, and would resample the whole page to get them."""
    if not (0 < width < math.inf and 0 < height < math.inf):
        raise SpecdecError(f"the page measures {width:g} x {height:g} points; check its CropBox and MediaBox.")
    short = max(2, 2 * round(edge / 2 * min(width, height) / max(width, height)))
    return (edge, short) if width >= height else (short, edge)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with _lock:
            yield
    except (pdfium.PdfiumError, OSError) as error:
        if getattr(error, "err_code", None) in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise SpecdecError(f"{path} is encrypted: save a copy without the password.") from None
        raise SpecdecError(f"{path} cannot be read as a PDF ({first_line(error).rstrip('.')}): replace it.") from None
