"""Idefics3 and SmolVLM: the vision tower, transformers' processor, and a faster way to the processor's tiles."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModel

from specdec.hardware import upload
from specdec.ops.table import Ops
from specdec.targets.config import TargetConfig
from specdec.targets.family import ImageFamily
from specdec.targets.frontend import Frontend, stored_channels
from specdec.targets.siglip import Siglip
from specdec.targets.tile_graphs import TileGraphs
from specdec.targets.vision import VisionTower

# Tiles per pass: enough to fill a GPU, and on a CPU few enough to stay near its cache.
TILES_AT_ONCE = {"cuda": 33, "cpu": 2}
Size = tuple[int, int]  # width, height


class Idefics3Tower(VisionTower):
    white_tile: Tensor | None = None  # its embeddings, from the first time that one came

    def __init__(
        self, frontend: Frontend, tensors: dict[str, Tensor], ops: Ops, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(frontend, tensors, ops, device, dtype)
        side = frontend.processor.image_processor.max_image_size["longest_edge"]
        self.encoder = Siglip(self.vision_model, side, ops)
        self.gain, self.shift = self.scale / self.std, -self.mean / self.std  # `normalize` in one operation
        self.graphs = None
        if device.type == "cuda" and ops.backend != "reference":
            self.graphs = TileGraphs(TILES_AT_ONCE["cuda"], side, device)

    def build(self, config: TargetConfig) -> None:
        whole = AutoModel.from_config(config.source, attn_implementation="sdpa")  # the config's may not be installed
        self.vision_model, self.connector = whole.vision_model, whole.connector

    def forward(self, tiles: list[Tensor]) -> list[Tensor]:
        """Each request's uint8 tiles [n, 3, S, S] to its image tokens' embeddings [n * tokens per tile, H]."""
        stored = [stored_channels(part) for part in tiles]
        uploaded = (upload(part, self.mean.device, torch.uint8) for part in stored)
        on_device = [tile for part in uploaded for tile in part.expand(-1, 3, -1, -1).contiguous()]
        white = [_is_white(tile) for part in stored for tile in part.numpy()]  # as most pages have in their margins
        embeddings = self.read([tile for tile, is_white in zip(on_device, white) if not is_white])
        for at in np.flatnonzero(white).tolist():
            if self.white_tile is None:
                (self.white_tile,) = self.read([on_device[at]])
            embeddings.insert(at, self.white_tile)
        bounds = accumulate(map(len, tiles), initial=0)
        return [torch.cat(embeddings[start:end]) for start, end in pairwise(bounds)]

    def read(self, tiles: list[Tensor]) -> list[Tensor]:
        """Tiles [3, S, S] on the device to their embeddings [tokens per tile, H]."""
        size = TILES_AT_ONCE[self.mean.device.type]
        embeddings: list[Tensor] = []
        for first in range(0, len(tiles), size):
            part = tiles[first : first + size]
            embeddings += (self.graphs(self.embed, part) if self.graphs else self.embed(torch.stack(part))).unbind()
        return embeddings

    def embed(self, tiles: Tensor) -> Tensor:
        """uint8 [n, 3, S, S] to [n, tokens per tile, H]. On the kernels, no tile's result depends on the others."""
        weight, size = self.connector.modality_projection.proj.weight, self.encoder.patch_size
        pixels = tiles.unfold(2, size, size).unfold(3, size, size).movedim(1, 3)  # [n, rows, columns, 3, size, size]
        patches = torch.addcmul(self.shift, pixels, self.gain, out=weight.new_empty(pixels.shape))
        hidden = self.encoder(patches.flatten(3).flatten(1, 2))
        # The pixel shuffle: a token is a square of patches, side by side.
        across = pixels.shape[1] // self.connector.scale_factor
        tokens = hidden.view(len(tiles), across, self.connector.scale_factor, across, -1).transpose(2, 3)
        embeddings = self.encoder.ops.vision_linear(tokens.reshape(-1, weight.shape[1]), weight, None)
        return embeddings.unflatten(0, (len(tiles), -1))


class Idefics3(ImageFamily):
    tower = Idefics3Tower

    def load_processor(self, config: TargetConfig, tokenizer: Any) -> Any:
        """The Idefics3 processor, which also lays out SmolVLM's still images, with Pillow's resampling.

        It is put together here because AutoProcessor asks for torchvision, which the Pillow classes do not use, and
        so that a page gives the same tiles on every machine.
        """
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
        from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

        stored, _ = Idefics3Processor.get_processor_dict(config.processor_folder)
        options = {key: stored[key] for key in ("image_seq_len", "chat_template") if stored.get(key)}
        images = Idefics3ImageProcessorPil.from_pretrained(config.processor_folder)
        return Idefics3Processor(images, tokenizer, **({"chat_template": tokenizer.chat_template} | options))

    def lay_out_images(self, processor: Any, text: str, images: Sequence[Image.Image]) -> tuple[str, Tensor]:
        """Text and tiles [n, 3, S, S] equal the processor's, which spends its time converting arrays and images."""
        tiles, rows, columns = zip(*(_cut(image, processor.image_processor) for image in images))
        grids = {"rows": [rows], "cols": [columns]}
        first, *rest = text.split(processor.image_token)
        text = first + "".join(processor.replace_image_token(grids, index) + part for index, part in enumerate(rest))
        return text, tiles[0] if len(tiles) == 1 else torch.cat(tiles)

    def page_tokens(self, processor: Any, edge: int) -> int:
        return 2048  # the processor scales every page to one size, which takes about 1,150


def _is_white(tile: np.ndarray) -> bool:
    """A few of its rows are enough to rule most tiles out."""
    return bool(tile[0, ::8].min() == 255 and tile.min() == 255)


def _cut(image: Image.Image, options: Any) -> tuple[Tensor, int, int]:
    """An RGB image's tiles, row by row and then an overview of it all, and the numbers of rows and columns."""
    side = options.max_image_size["longest_edge"]
    if options.do_resize and (size := _scaled_size(image, options.size)) != image.size:
        image = image.resize(size, options.resample)
    rows, columns = _grid(image, side) if options.do_image_splitting else (1, 1)
    planes = _resize(_to_planes(image), (columns * side, rows * side), options.resample)
    if rows == columns == 1:
        rows = columns = 0

    tiles = np.empty((rows * columns + 1, len(planes), side, side), np.uint8)
    if rows:
        grid = tiles[:-1].reshape(rows, columns, -1, side, side)
        grid[:] = planes.reshape(-1, rows, side, columns, side).transpose(1, 3, 0, 2, 4)
    tiles[-1] = _resize(planes, (side, side), options.resample)
    return torch.from_numpy(tiles).expand(-1, 3, -1, -1), rows, columns


def _scaled_size(image: Image.Image, size: Any) -> Size:
    from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

    if not size.longest_edge:
        return size.width, size.height
    height, width = get_resize_output_image_size(np.empty((0, image.height, image.width)), size.longest_edge)
    return width, height


def _grid(image: Image.Image, side: int) -> tuple[int, int]:
    """Rows and columns, rounded in the processor's order of operations."""
    aspect = image.width / image.height
    long = math.ceil(max(image.size) / side)
    if aspect >= 1:
        return math.ceil(int(long * side / aspect) / side) or 1, long
    return long, math.ceil(int(long * side * aspect) / side) or 1


def _to_planes(image: Image.Image) -> np.ndarray:
    """An RGB image as uint8 [3, H, W], or as [1, H, W] if it is grey."""
    red, green, blue = (image.tobytes("raw", channel) for channel in "RGB")
    planes = red if red == green == blue else b"".join([red, green, blue])
    return np.frombuffer(planes, np.uint8).reshape(-1, image.height, image.width)


def _resize(planes: np.ndarray, size: Size, resample: int) -> np.ndarray:
    """Pillow's, byte for byte, without the work that it would spend on a page's blank and colourless rows."""
    _, height, width = planes.shape
    if width != size[0] and (height == size[1] or _scales_width_first((width, height), size, resample)):
        planes = _resize_rows(planes, size[0], resample)
    if planes.shape[1:] == size[::-1]:
        return planes
    return np.stack([_resize_plane(plane, size, resample) for plane in planes])


def _resize_rows(planes: np.ndarray, width: int, resample: int) -> np.ndarray:
    """Rows are resampled apart, so a flat one stays flat, and one that repeats the first channel's still does."""
    flat = planes.min(2) == planes.max(2)
    repeated = np.zeros_like(flat)
    repeated[1:] = (planes[1:] == planes[0]).all(2)
    resized = np.empty((*flat.shape, width), np.uint8)
    resized[flat] = planes[..., :1][flat]
    if (rest := ~flat & ~repeated).any():
        resized[rest] = _resize_plane(planes[rest], (width, int(rest.sum())), resample)
    channels, rows = np.nonzero(repeated & ~flat)
    resized[channels, rows] = resized[0, rows]
    return resized


@lru_cache
def _scales_width_first(old: Size, new: Size, resample: int) -> bool:
    """Pillow rounds between its two passes, and their order depends on the sizes and on its version."""
    noise = np.random.default_rng(0).integers(0, 256, old[::-1], np.uint8)
    in_turn = _resize_plane(_resize_plane(noise, (new[0], old[1]), resample), new, resample)
    return np.array_equal(in_turn, _resize_plane(noise, new, resample))


def _resize_plane(plane: np.ndarray, size: Size, resample: int) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).resize(size, resample))
