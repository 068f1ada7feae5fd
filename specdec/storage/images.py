"""Opens an image from wherever a prompt keeps it, and gives it in RGB as a viewer shows it."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from specdec.errors import SpecdecError, first_line, require

MAX_PIXELS = 80_000_000  # A3 at 600 dpi has 70 million
MAX_EDGE = 65_535  # JPEG's own limit. Scaling takes time and memory for each row and column, however thin the image.
MAX_ASPECT = 2_048  # beyond it, the short edge would be scaled to less than a pixel
# Not all of Pillow's formats: it would hand PostScript to Ghostscript, whatever the file's name.
SUFFIXES = {
    "PNG": (".png",),
    "JPEG": (".jpg", ".jpeg", ".jfif"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "JPEG2000": (".jp2",),
    "PPM": (".pbm", ".pgm", ".ppm", ".pnm"),
}
IMAGE_SUFFIXES = tuple(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)


def open_image(source: object, frame: int = 0) -> Image.Image:
    """`source` is a PIL image, a file's bytes, a data URL or a local path. Nothing is ever fetched."""
    if isinstance(source, Image.Image):
        with _reading("The image"):
            return _as_shown(source, "The image")
    content = locate_image(source)
    name = str(content) if isinstance(content, Path) else "The image"
    with _reading(name), _open(content) as image:
        image.seek(frame)
        shown = _as_shown(image, name)
        return shown.copy() if shown is image else shown


def count_pixels(content: bytes) -> int:
    """From the header alone."""
    with _reading("The image"), _open(content) as image:
        _check_size(image, "The image")
        return image.width * image.height


def page_frames(path: Path) -> list[int]:
    """The frames that are pages, from the headers alone. Those of an animation, and a TIFF's previews, are not."""
    with _reading(str(path)), _open(path) as image:
        frames = []
        for frame in range(getattr(image, "n_frames", 1) if image.format == "TIFF" else 1):
            image.seek(frame)
            _check_size(image, str(path))
            if not getattr(image, "tag_v2", {}).get(Tag.NewSubfileType, 0) & 1:
                frames.append(frame)
        return frames or [0]


def locate_image(source: object, folder: Path = Path()) -> Path | bytes:
    """The image's bytes, or the file that has them. A relative path starts at `folder`."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | Path) or not source:
        raise SpecdecError(f"An image is given as {source!r:.40}: give a path, a data URL, bytes or a PIL image.")
    text = str(source)
    if text[:5].lower() == "data:":
        try:
            return base64.b64decode("".join(unquote(text.partition(";base64,")[2]).split()) + "==")
        except ValueError:
            raise SpecdecError("An image's data URL is damaged: write it as data:image/png;base64,...") from None
    if text.lower().startswith("file:///"):
        text = unquote(text[len("file://") :])
    require(not re.match(r"\w+://", text), f"{text!r:.200} is a URL, which is never fetched: give a file or data URL.")
    try:
        path = folder / Path(text).expanduser()
        if path.is_file():
            return path
    except (OSError, RuntimeError):  # a name that is too long, or an unknown ~user
        pass
    raise SpecdecError(f"There is no image file {str(folder / text)!r:.200}: check the path.")


def _open(content: Path | bytes) -> Image.Image:
    return Image.open(content if isinstance(content, Path) else io.BytesIO(content), formats=list(SUFFIXES))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):  # our limit is lower
            yield
    except SpecdecError:
        raise
    except Image.DecompressionBombError:
        raise SpecdecError(f"{name} is over the limit of {MAX_PIXELS:,} pixels: scale it down.") from None
    except UnidentifiedImageError:
        raise SpecdecError(f"{name} is damaged or of an unknown format: save it as PNG, JPEG or TIFF.") from None
    except Exception as error:  # Pillow's decoders share no base class
        raise SpecdecError(f"{name} cannot be read ({first_line(error)}): save it again.") from error


def _check_size(image: Image.Image, name: str) -> None:
    width, height = image.size
    require(width and height, f"{name} is empty: give at least one pixel.")
    if width * height > MAX_PIXELS:
        raise SpecdecError(f"{name} is {width} x {height}, over the limit of {MAX_PIXELS:,} pixels: scale it down.")
    if max(width, height) > MAX_EDGE:
        raise SpecdecError(f"{name} is {width} x {height}, over the limit of {MAX_EDGE:,} pixels an edge: cut it up.")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise SpecdecError(f"{name} is {width} x {height}, narrower than the limit of 1 to {MAX_ASPECT:,}: pad it.")


def _as_shown(image: Image.Image, name: str) -> Image.Image:
    _check_size(image, name)
    image.load()
    if image.getexif().get(Tag.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bit(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        white = 2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    else:  # 32-bit samples do not state their range
        white = next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
    grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if tags.get(Tag.PhotometricInterpretation) == 0:  # zero is white
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
