"""Variants of pages: more to train on from the same documents, and scans to evaluate on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from PIL.Image import Image

from specdec.data.distortions import DISTORTIONS
from specdec.data.documents import PageSample
from specdec.data.samples import Sample, digest

# Stored responses are found by a variant's id. Raise this when a distortion changes, and they are made again.
VERSION = 2
EVALUATED_COPY = 0  # training counts its copies from 1


@dataclass(frozen=True, kw_only=True)
class PageVariant(PageSample):
    """It keeps its page's group, and so its side of the held-out split. It is drawn when its image is wanted."""

    kind: str
    copy: int

    def image(self) -> Image:
        # Not by the id, so that every instruction gets the same picture.
        return DISTORTIONS[self.kind](super().image(), Random(digest([self.group, self.page, self.copy])))

    def hint(self) -> str:
        """A picture has no text layer."""
        return ""


def variant_of(page: Sample, kind: str, copy: int) -> PageVariant:
    assert isinstance(page, PageSample)
    name = page.name if copy == EVALUATED_COPY else f"{page.name} ({kind} {copy})"
    variant = PageVariant(**vars(page), kind=kind, copy=copy)
    return replace(variant, id=digest([page.id, kind, copy, VERSION]), name=name)


def simulated_scan(page: Sample) -> PageVariant:
    return variant_of(page, "scan", EVALUATED_COPY)


def training_variants(pages: Sequence[Sample], per_page: float, kinds: Sequence[str]) -> list[Sample]:
    """A first copy of each page in order, then a second, and so on. A page's copies take the kinds in turn."""
    variants: list[Sample] = []
    for number in range(round(per_page * len(pages))):
        page, copy = pages[number % len(pages)], 1 + number // len(pages)
        variants.append(variant_of(page, kinds[(int(page.id, 16) + copy) % len(kinds)], copy))
    return variants


def spread_among(pages: Sequence[Sample], variants: Sequence[Sample]) -> list[Sample]:
    """Both in their order. A variant takes a worker longer than a page, so a run of them would keep the GPU waiting."""
    placed = [(number / len(kind), sample) for kind in (pages, variants) for number, sample in enumerate(kind, 1)]
    return [sample for _, sample in sorted(placed, key=lambda pair: pair[0])]
