import numpy as np
import pytest
from PIL import Image, ImageDraw

from specdec.parsing.doctags import on_whole_page
from specdec.parsing.views import RETRIES


def test_a_page_is_cropped_to_its_print_and_cut_between_lines():
    page = Image.new("RGB", (800, 1000), "white")
    for top in [*range(100, 420, 20), *range(460, 900, 20)]:
        ImageDraw.Draw(page).rectangle((100, top, 699, top + 9), "black")
    [whole], [upper, lower] = RETRIES["cropped"](page), RETRIES["halved"](page)
    assert whole.region == (0.1, 0.08, 0.9, 0.91) and whole.image.size == (771, 1000)
    assert (upper.region, lower.region) == ((0.1, 0.08, 0.9, 0.435), (0.1, 0.435, 0.9, 0.91))
    assert np.asarray(upper.image)[-5:].min() == np.asarray(lower.image)[:5].min() == 255


@pytest.mark.parametrize("size", [(1, 1), (2, 2000), (2000, 1), (50, 70)])
@pytest.mark.parametrize("colour", ["white", "black"])
def test_any_page_has_every_view(size, colour):
    for retry in RETRIES.values():
        views = retry(Image.new("RGB", size, colour))
        assert (views[0].region[:2], views[-1].region[2:]) == ((0, 0), (1, 1))
        assert all(0 < view.image.width <= size[0] and 0 < view.image.height <= size[1] for view in views)


def test_a_region_gets_the_pages_coordinates_and_keeps_the_line_beside_its_cut():
    box, moved = "<loc_0><loc_100><loc_500><loc_250>", "<loc_50><loc_300><loc_450><loc_375>"
    text = f"<page_header>{box}a</page_header><page_footer>{box}7</page_footer>"
    assert on_whole_page(text, (0.1, 0.5, 0.9, 1)) == f"<text>{moved}a</text><page_footer>{moved}7</page_footer>"
