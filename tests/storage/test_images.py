import base64
import io

import numpy as np
import pytest
from PIL import Image
from serving import png_header

from specdec.errors import SpecdecError
from specdec.storage.images import count_pixels, open_image, page_frames

WHITE, RED = (255, 255, 255), (255, 0, 0)
PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 14


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_every_kind_of_source(tmp_path):
    image, path = Image.fromarray(PIXELS), tmp_path / "a b.png"
    path.write_bytes(content := saved(image))
    url = "data:image/png;base64," + base64.encodebytes(content).decode()
    for source in (image, content, bytearray(content), path, str(path), path.as_uri(), url, url.rstrip("=\n")):
        assert np.array_equal(open_image(source), PIXELS)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "shown"),
    [(1, PIXELS), (2, PIXELS[:, ::-1]), (3, PIXELS[::-1, ::-1]), (6, np.rot90(PIXELS, -1)), (8, np.rot90(PIXELS))],
)
def test_exif_orientation_is_applied_once(tmp_path, kind, orientation, shown):
    exif, path = Image.Exif(), tmp_path / "image"
    exif[0x0112] = orientation
    path.write_bytes(content := saved(Image.fromarray(PIXELS), kind, exif=exif, lossless=True))
    for source in (path, content, Image.open(io.BytesIO(content)), open_image(content)):
        assert np.array_equal(open_image(source), shown)


def palette():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, *RED])
    return image


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("1", (2, 2), 1), "TIFF", {"compression": "group4"}, WHITE),
        (Image.new("L", (2, 2), 90), "PNG", {}, (90,) * 3),
        (Image.new("I;16", (2, 2), 90 * 257), "PNG", {}, (90,) * 3),
        (Image.new("I;16", (2, 2), 200), "PNG", {}, (1,) * 3),
        (Image.new("I;16", (2, 2), 7), "PNG", {"transparency": 7}, WHITE),
        (Image.new("I;16B", (2, 2), 90 * 257), "TIFF", {}, (90,) * 3),
        (Image.new("I;16", (2, 2), 90 * 257), "TIFF", {"tiffinfo": {262: 0}}, (165,) * 3),
        (Image.new("I;16", (2, 2), 90 * 257), "PPM", {}, (90,) * 3),
        (Image.new("F", (2, 2), 0.2), "TIFF", {}, (51,) * 3),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF", {}, RED),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "JPEG", {}, RED),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG", {}, WHITE),
        (Image.new("LA", (2, 2), (0, 51)), "PNG", {}, (204,) * 3),
        (Image.new("RGB", (2, 2), RED), "PNG", {"transparency": RED}, WHITE),
        (palette(), "PNG", {}, RED),
        (palette(), "GIF", {"transparency": 1}, WHITE),
    ],
)
def test_colours_are_those_a_viewer_shows(image, kind, options, colour):
    shown = open_image(saved(image, kind, **options))
    assert shown.getcolors() == open_image(shown).getcolors() == [(4, colour)]


def test_only_a_tiff_has_several_pages(tmp_path):
    first, *rest = (Image.new("L", (4, 4), grey) for grey in (0, 100, 200))
    rest[0].encoderinfo = {"tiffinfo": {254: 1}}  # a preview
    for name in ("a.tif", "a.gif"):
        first.save(tmp_path / name, save_all=True, append_images=rest)
    assert (page_frames(tmp_path / "a.tif"), page_frames(tmp_path / "a.gif")) == ([0, 2], [0])


@pytest.mark.parametrize(
    ("size", "limit"),
    [
        *(((side, side), "80,000,000 pixels") for side in (9_000, 10_000, 60_000)),
        *((size, "65,535 pixels an edge") for size in ((1, 39_000_000), (39_000_000, 1), (1_000, 65_536))),
        *((size, "1 to 2,048") for size in ((1, 2_049), (65_535, 31))),
    ],
)
def test_an_oversized_image_is_refused_by_its_header(tmp_path, size, limit):
    (path := tmp_path / "a.png").write_bytes(content := png_header(*size))
    for read, source in ((open_image, content), (count_pixels, content), (page_frames, path)):
        with pytest.raises(SpecdecError, match=f"limit of {limit}"):
            read(source)


def test_the_limits_are_the_same_for_an_image_in_memory():
    for size in ((1, 2_048), (65_535, 32)):
        assert open_image(Image.new("1", size)).size == size
    with pytest.raises(SpecdecError, match="is 1 x 70000, over the limit"):
        open_image(Image.new("1", (1, 70_000)))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("https://images.invalid/a.png", "never fetched"),
        ("absent.png", "no image file"),
        ("x" * 5000, "no image file"),
        ("a\nb\0", "no image file"),
        (".", "no image file"),
        (None, "give a path"),
        ("data:image/png;base64,A", "data URL is damaged"),
        ("data:text/plain,hello", "unknown format"),
        (saved(Image.new("L", (2, 2)), "EPS"), "unknown format"),
        (saved(Image.effect_noise((64, 64), 50))[:500], "truncated"),
        (Image.new("RGB", (0, 3)), "empty"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and value.isprintable() else type(value).__name__,
)
def test_a_bad_image_gets_one_line(source, expected):
    with pytest.raises(SpecdecError, match=expected) as caught:
        open_image(source)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 300
