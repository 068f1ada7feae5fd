"""Small pictures of the pages that were parsed, rendered again from their documents."""

import base64
import io
from collections.abc import Sequence
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path

from PIL import Image

from specdec.data.documents import DOCUMENT_SUFFIXES, PageSample, read_documents
from specdec.data.variants import simulated_scan
from specdec.errors import SpecdecError, require
from specdec.report.formats import Response

LONGEST_EDGE = 1024
QUALITY = 45


def is_page(response: Response) -> bool:
    document, _, number = response.name.rpartition(":")
    return document.lower().endswith(DOCUMENT_SUFFIXES) and number.isdecimal()


def most_wanted(runs: Sequence[Sequence[Response]]) -> list[Response]:
    """The pages, taken in turn from each run's first outputs and its worst, with loops last."""
    queues = []
    for responses in runs:
        pages = [response for response in responses if is_page(response)]
        queues.append(sorted(pages, key=lambda page: page.loop))
        queues.append(sorted(pages, key=lambda page: (page.loop, page.acceptance_length or float("inf"))))
    return [response for response in chain.from_iterable(zip_longest(*queues)) if response is not None]


class PageImages:
    """At most `limit` data URLs, each held once however many runs parsed that page."""

    def __init__(self, limit: int, data_path: str | None) -> None:
        self.limit, self.data_path = limit, None if data_path is None else Path(data_path).expanduser()
        self.urls: dict[str, str] = {}
        self.faults: list[str] = []
        self.pages_of = cache(lambda path: read_documents({path.name: path}, ""))

    def add(self, response: Response) -> dict[str, str]:
        """The key of its image, or why it has none."""
        try:
            page = self.find(response)
            if page.id not in self.urls and len(self.urls) < self.limit:
                self.urls[page.id] = data_url(page.image())
        except SpecdecError as error:
            self.faults.append(str(error))
            return {"no_image": str(error)}
        if page.id in self.urls:
            return {"image": page.id}
        return {"no_image": f"This report holds {self.limit} page images: write it with a larger max_pages= for more."}

    def find(self, response: Response) -> PageSample:
        document, _, number = response.name.rpartition(":")
        places = [Path(response.page.file)] if response.page else []
        if self.data_path is not None:
            places.insert(0, self.data_path / document if self.data_path.is_dir() else self.data_path)
        fix = "give the documents' folder as data.path=."
        named = [path for path in places if path.name == Path(document).name and path.is_file()]
        require(named, f"{document} was not found: {fix}")
        pages = self.pages_of(named[0])
        same = 0 < int(number) <= len(pages) and (response.page is None or response.page.digest == pages[0].group)
        require(same, f"{named[0]} has changed since it was parsed: {fix}")
        page = pages[int(number) - 1]
        assert isinstance(page, PageSample)
        return simulated_scan(page) if response.page and response.page.simulated_scan else page


def data_url(image: Image.Image) -> str:
    image.thumbnail((LONGEST_EDGE, LONGEST_EDGE), Image.Resampling.LANCZOS, reducing_gap=1)
    image.save(encoded := io.BytesIO(), "WEBP", quality=QUALITY, method=2)
    return "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()
