"""Ways to make another picture of a page. Each draws all that it needs from the generator that it is given."""

import io
from collections.abc import Callable
from functools import cache
from random import Random

import numpy as np
from PIL import Image, ImageFilter, ImageOps

SCAN_EDGES = (1300, 2048)  # the longest edge in pixels: A4 at about 110 to 175 dpi
MOST_SKEW = 1.5  # degrees
MOST_SHIFT = 0.015  # as a share of the page
COLOUR_SCANS, BILEVEL_SCANS = 0.25, 0.15  # their shares; the others are grey
BILEVEL_THRESHOLD = 0.78  # of the way from ink to paper. It is past the middle, or thin strokes would vanish.
NOISE_STARTS = 2**20
FLAT = 24  # a row or column whose grey levels differ by less is blank


def scan(page: Image.Image, random: Random) -> Image.Image:
    """Askew, blurred and noisy, on uneven paper, and then either thresholded or compressed as a JPEG."""
    draw = random.random()
    is_bilevel, mode = draw < BILEVEL_SCANS, "RGB" if draw > 1 - COLOUR_SCANS else "L"
    edge = SCAN_EDGES[1] if is_bilevel else round(random.uniform(*SCAN_EDGES))
    shift = random.uniform(-MOST_SHIFT, MOST_SHIFT), random.uniform(-MOST_SHIFT, MOST_SHIFT)
    # Most pages are grey, and one channel takes a third of the time.
    sheet = page.convert("RGB" if mode == "RGB" and _has_colour(page) else "L")
    sheet.thumbnail((edge, edge))
    sheet = sheet.rotate(
        random.uniform(-MOST_SKEW, MOST_SKEW),
        Image.Resampling.BILINEAR,
        translate=(round(shift[0] * sheet.width), round(shift[1] * sheet.height)),
        fillcolor="white",
    ).filter(ImageFilter.GaussianBlur(random.uniform(0.3, 0.8)))

    lightness = np.atleast_3d(np.asarray(sheet, dtype=np.float32)) / 255  # [H, W, channels]
    noise = _noise()[random.getrandbits(64) % NOISE_STARTS :][: sheet.height * sheet.width]
    lightness += noise.reshape(sheet.height, sheet.width, 1) * random.uniform(0.01, 0.04)
    if is_bilevel:
        return Image.fromarray(lightness[..., 0] > BILEVEL_THRESHOLD).convert("RGB")
    ink, paper = random.uniform(0, 50), random.uniform(220, 255)
    tint = 1 - random.uniform(0, 0.05) * np.arange(len(mode), dtype=np.float32)  # old paper lacks blue
    shade = np.linspace(random.uniform(0.88, 1), random.uniform(0.88, 1), sheet.width, dtype=np.float32)
    planes = np.broadcast_to(lightness, (sheet.height, sheet.width, len(mode))).transpose(2, 0, 1)
    levels = (ink + plane * ((paper - ink) * own * shade) for plane, own in zip(planes, tint, strict=True))
    scanned = Image.merge(mode, [Image.fromarray(plane.clip(0, 255).astype(np.uint8)) for plane in levels])
    scanned.save(file := io.BytesIO(), "JPEG", quality=round(random.uniform(35, 85)))
    return Image.open(file).convert("RGB")


def crop(page: Image.Image, random: Random) -> Image.Image:
    """A band of the page with narrower margins, cut between lines of text where there is a gap."""
    grey = np.asarray(page.convert("L"))
    inked_rows, inked_columns = np.ptp(grey, axis=1) >= FLAT, np.ptp(grey, axis=0) >= FLAT
    height = max(1, round(page.height * random.uniform(0.45, 0.85)))
    first, last = _extent(inked_rows)
    # A band lies within the text if that is taller, and otherwise holds all of it.
    top = min(max(0, round(random.uniform(first, last - height))), page.height - height)
    top, bottom = (_nearest_gap(inked_rows, row, reach=height // 8) for row in (top, top + height))
    left, right = _extent(inked_columns)
    left, right = round(left * random.uniform(0, 0.9)), right + round((page.width - right) * random.uniform(0.1, 1))
    above, below = (round(page.height * random.uniform(0, 0.05)) for _ in range(2))
    return ImageOps.expand(page.crop((left, top, right, bottom)), (0, above, 0, below), "white")


def scale(page: Image.Image, random: Random) -> Image.Image:
    """The page made smaller, by a little more in one direction, and put anywhere on a sheet of its size."""
    factor = random.uniform(0.7, 0.95)
    width, height = (max(1, round(edge * factor * random.uniform(0.95, 1.05))) for edge in page.size)
    corner = round(random.uniform(0, page.width - width)), round(random.uniform(0, page.height - height))
    sheet = Image.new("RGB", page.size, "white")
    sheet.paste(page.resize((width, height)), corner)
    return sheet


DISTORTIONS: dict[str, Callable[[Image.Image, Random], Image.Image]] = {"scan": scan, "crop": crop, "scale": scale}


@cache
def _noise() -> np.ndarray:
    """Each scan takes a stretch of it from a start of its own, since drawing it takes longer than using it."""
    return np.random.default_rng(0).standard_normal(NOISE_STARTS + SCAN_EDGES[1] ** 2, np.float32)


def _has_colour(page: Image.Image) -> bool:
    first, *others = (np.asarray(plane) for plane in page.split())
    return not all(np.array_equal(first, other) for other in others)


def _extent(inked: np.ndarray) -> tuple[int, int]:
    """From the first with ink to just past the last. On a blank page, all."""
    return int(inked.argmax()), len(inked) - int(inked[::-1].argmax())


def _nearest_gap(inked: np.ndarray, row: int, reach: int) -> int:
    """The middle of the nearest run of blank rows, as far as `reach` allows. Without one, `row`."""
    start = max(0, row - reach)
    blank = np.pad(~inked[start : row + reach], 1)
    middles = start + np.flatnonzero(np.diff(blank)).reshape(-1, 2).sum(1) // 2
    return int(middles[np.abs(middles - row).argmin()]) if len(middles) else row
