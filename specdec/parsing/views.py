"""Other ways to show a page to a parser that has failed on it, and how much is printed on it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

INK = 200  # darker than this is print
MARGIN = 0.02  # of the longest edge, left around the print
SMALLER = 0.75  # a Letter page then has about the 144 dpi at which Docling renders it
# An edge is a pixel that differs from the one to its left. At 2,048 pixels, a letter of 10 points has about 100.
FEWEST_EDGES_PER_CHARACTER = 10
MOST_EDGES_PER_CHARACTER = 400  # as in a title
NEARLY_BLANK_EDGES = 4000

Box = tuple[int, int, int, int]  # left, top, right and bottom, in pixels
Region = tuple[float, float, float, float]  # the same, as shares of the page's width and height
WHOLE_PAGE: Region = (0, 0, 1, 1)


@dataclass
class View:
    image: Image.Image
    region: Region = WHOLE_PAGE


def rescaled(page: Image.Image) -> list[View]:
    return [View(ImageOps.scale(page, SMALLER, Image.Resampling.LANCZOS))]


def cropped(page: Image.Image) -> list[View]:
    return [enlarged(page, printed_box(ink_of(page)))]


def halved(page: Image.Image) -> list[View]:
    """The top and the bottom, cut in the widest gap between lines near the middle."""
    ink = ink_of(page)
    left, top, right, bottom = printed_box(ink)
    third = (bottom - top) // 3
    rows = ink[top + third : bottom - third].sum(axis=1)
    gaps = re.finditer(b"\1+", (rows == rows.min()).tobytes())
    cut = top + third + sum(max(gaps, key=lambda gap: len(gap[0])).span()) // 2
    return [enlarged(page, (left, start, right, end)) for start, end in ((top, cut), (cut, bottom)) if start < end]


RETRIES: dict[str, Callable[[Image.Image], list[View]]] = {"rescaled": rescaled, "cropped": cropped, "halved": halved}


def count_edges(page: Image.Image) -> int:
    return int(np.count_nonzero(np.diff(np.asarray(page.convert("L")))))


def room_if_nearly_blank(edges: int) -> int | None:
    """The most characters that its print could be."""
    return edges // FEWEST_EDGES_PER_CHARACTER if edges < NEARLY_BLANK_EDGES else None


def is_all_the_print(text: str, edges: int) -> bool:
    """A header and a footer on an empty page are, and a stamp on a scan is not."""
    return 0 < edges <= MOST_EDGES_PER_CHARACTER * len("".join(text.split()))


def ink_of(page: Image.Image) -> np.ndarray:
    """bool [height, width]"""
    return np.asarray(page.convert("L")) < INK


def printed_box(ink: np.ndarray) -> Box:
    height, width = ink.shape
    left, top, right, bottom = Image.fromarray(ink).getbbox() or (0, 0, width, height)
    margin = round(MARGIN * max(width, height))
    return max(0, left - margin), max(0, top - margin), min(width, right + margin), min(height, bottom + margin)


def enlarged(page: Image.Image, box: Box) -> View:
    """Never beyond the page's own size, so that it takes about as many tokens at most."""
    left, top, right, bottom = box
    region = left / page.width, top / page.height, right / page.width, bottom / page.height
    return View(ImageOps.contain(page.crop(box), page.size, Image.Resampling.LANCZOS), region)
