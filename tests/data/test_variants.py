import pickle
from collections import Counter
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageDraw
from tiny_vision import write_pdf
from torch.utils.data import DataLoader

from specdec.data.distortions import DISTORTIONS, crop, scale, scan
from specdec.data.reading import read_samples
from specdec.data.variants import PageVariant, simulated_scan, spread_among, training_variants

KINDS = list(DISTORTIONS)
LINE = (120, 8)  # the width and height of a bar that stands for a line of text


def lined_page(lines=14):
    page = Image.new("RGB", (200, 300), "white")
    for top in range(20, 20 + 18 * lines, 18):
        ImageDraw.Draw(page).rectangle((40, top, 39 + LINE[0], top + LINE[1] - 1), "black")
    return page


def ink(image):
    return np.asarray(image.convert("L")) < 128


def count_lines(image):
    return int((np.diff(ink(image)[:, image.width // 2].astype(int), prepend=0) == 1).sum())


@pytest.mark.parametrize("seed", range(25))
def test_a_page_keeps_its_lines_whole(seed):
    page = lined_page()
    scanned, cropped, scaled = (distort(page, Random(seed)) for distort in (scan, crop, scale))
    assert page == lined_page() and page not in (scanned, cropped, scaled)
    assert scanned.size == scaled.size == page.size and count_lines(scanned) == count_lines(scaled) == 14
    assert 0.4 < ink(scaled).sum() / ink(page).sum() < 1.1
    assert cropped.width < page.width and 6 <= count_lines(cropped) <= 14
    assert ink(cropped).sum() == count_lines(cropped) * LINE[0] * LINE[1]
    assert count_lines(crop(lined_page(2), Random(seed))) == 2


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (2500, 2), (30, 30)])
def test_any_picture_can_be_varied(size):
    for page in (Image.new("RGB", size, "white"), Image.effect_noise(size, 80).convert("RGB")):
        for varied in (distort(page, Random(seed)) for distort in DISTORTIONS.values() for seed in range(8)):
            assert varied.mode == "RGB" and min(varied.size) >= 1


def test_a_colour_scan_keeps_the_pages_colours():
    page = lined_page()
    ImageDraw.Draw(page).rectangle((0, 0, 199, 100), "red")
    red, green, _ = scan(page, Random(2)).getpixel((100, 50))
    assert red > green + 100


def test_variants_are_stable_and_stay_with_their_document(tmp_path):
    write_pdf(tmp_path / "a.pdf", [f"page {n}" for n in range(20)])
    pages = read_samples(tmp_path)
    variants = training_variants(pages, 3, KINDS)
    assert len({sample.id for sample in [*pages, *variants, *map(simulated_scan, pages)]}) == 100
    assert set(Counter((variant.page, variant.kind) for variant in variants).values()) == {1}
    assert {variant.group for variant in variants} == {pages[0].group}
    assert pages[0].hint() and not variants[0].hint()
    assert training_variants(pages, 0.25, KINDS) == variants[:5] and not training_variants(pages, 0, KINDS)
    assert set(training_variants(pages[:9:-1], 1, KINDS)) == set(variants[10:20])
    assert pickle.loads(pickle.dumps(variants[0])) == variants[0]
    (tmp_path / "a.pdf").rename(tmp_path / "b.pdf")
    assert [v.id for v in training_variants(read_samples(tmp_path), 3, KINDS)] == [v.id for v in variants]


def test_workers_draw_the_same_pictures(tmp_path):
    lined_page().save(tmp_path / "a.png")
    variants = training_variants(read_samples(tmp_path), 6, KINDS)
    images = [variant.image() for variant in variants]
    assert len({image.tobytes() for image in images}) == 6
    options = {"collate_fn": PageVariant.image, "multiprocessing_context": "fork", "timeout": 60}
    drawn = DataLoader(variants, None, num_workers=2, **options)
    assert [image.tobytes() for image in drawn] == [image.tobytes() for image in images]


def test_variants_are_spread_evenly_among_the_pages():
    assert "".join(spread_among("abcdef", "XY")) == "abcXdefY"
    assert "".join(spread_among("ab", "WXYZ")) == "WaXYbZ"
    assert "".join(spread_among("abc", "")) == "abc"
