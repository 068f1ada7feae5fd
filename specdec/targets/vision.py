"""What the families' vision towers share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from specdec.layers.fusion import load_weights
from specdec.ops.batch import Batch
from specdec.ops.table import Ops
from specdec.targets.config import TargetConfig
from specdec.targets.frontend import Frontend


class VisionTower(nn.Module, ABC):
    """Called with a list of requests' tiles, it gives each request a row for each image token, for `place`.

    On a GPU an image's rows must not depend on the other images, since exact decoding has the same tower.
    """

    def __init__(
        self, frontend: Frontend, tensors: dict[str, Tensor], ops: Ops, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        config, images = frontend.config, frontend.processor.image_processor
        config.family.prepare_transformers(device)
        with torch.device("meta"):
            self.build(config)
        self.to(dtype).to_empty(device=device).requires_grad_(False).eval()
        load_weights(dict(self.named_parameters()), config.shape, tensors, config.name)
        self.image_token_id: int = config.source.image_token_id
        self.scale = images.rescale_factor if images.do_rescale else 1.0
        mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0.0, 1.0)
        self.mean, self.std = (torch.tensor(values, device=device).view(-1, 1, 1) for values in (mean, std))

    @abstractmethod
    def build(self, config: TargetConfig) -> None:
        """Add the modules, under the names that the checkpoint has for them."""

    def place(self, rows: Tensor, places: Tensor, embeddings: Tensor, batch: Batch) -> None:
        """Puts all of a batch's rows [n, H] at `places` [n] among its embeddings [N, H]."""
        embeddings[places] = rows

    def normalize(self, tiles: Tensor) -> Tensor:
        """Tiles travel as bytes, a quarter of the size, and are scaled here as the processor would have."""
        return (tiles.float() * self.scale - self.mean) / self.std


class MRopeTower(VisionTower):
    """Of a target with M-RoPE, where an image's tokens have their row and column for positions."""

    token_side: int  # in pixels

    def grid(self, image: Tensor) -> tuple[int, int]:
        """Rows and columns of tokens."""
        return image.shape[1] // self.token_side, image.shape[2] // self.token_side

    def positions(self, prompt: list[int], images: Sequence[Tensor]) -> tuple[np.ndarray, int]:
        """The prompt's rotary positions [3, L] in time, height and width, and how far later tokens' lie from indices.

        An image's tokens share a time, and what follows them resumes at the largest position plus one.
        """
        positions, end, shift = np.tile(np.arange(len(prompt)), (3, 1)), 0, 0
        for rows, columns in map(self.grid, images):
            begin = prompt.index(self.image_token_id, end)
            end = begin + rows * columns
            positions[:, begin:end] = begin + shift + np.indices((1, rows, columns)).reshape(3, -1)
            shift += max(rows, columns) - rows * columns
            positions[:, end:] = np.arange(end, len(prompt)) + shift
        return positions, shift
