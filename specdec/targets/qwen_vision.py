"""What Qwen's image families share: each image is read whole, at a size of its own, and its tokens have M-RoPE."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel

from specdec.errors import SpecdecError, first_line, require
from specdec.hardware import upload
from specdec.ops.table import Ops
from specdec.targets.config import TargetConfig
from specdec.targets.family import ImageFamily
from specdec.targets.frontend import Frontend
from specdec.targets.vision import MRopeTower

TEXT_TOKENS = 1024  # room beside a page, for the chat template and the instruction


class QwenTower(MRopeTower):
    visual: Any

    def __init__(
        self, frontend: Frontend, tensors: dict[str, Tensor], ops: Ops, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(frontend, tensors, ops, device, dtype)
        self.token_side = frontend.processor.token_side
        # No checkpoint holds the frequencies, and they must stay float32.
        for name, module in list(self.visual.named_children()):
            if name.startswith("rotary"):  # its name differs between releases of transformers
                setattr(self.visual, name, type(module)(self.visual.config).to(device))
        self.visual.patch_embed = as_linear(self.visual.patch_embed.proj)

    def build(self, config: TargetConfig) -> None:
        self.visual = AutoModel.from_config(config.source.vision_config, attn_implementation="sdpa")

    def forward(self, tiles: list[list[Tensor]]) -> list[Tensor]:
        """Each request's uint8 images [3, H, W] to a row for each of its image tokens."""
        return [torch.cat([self.embed(image) for image in images]) for images in tiles]

    def embed(self, image: Tensor) -> Tensor:
        return self.read(image).pooler_output

    def read(self, image: Tensor, **options: Any) -> Any:
        """The output of transformers' tower, which is given `options` too."""
        config, device = self.visual.config, self.mean.device
        side, merge, (rows, columns) = config.patch_size, config.spatial_merge_size, self.grid(image)
        pixels = self.normalize(upload(image, device, torch.uint8))
        # The patches of one token lie together, and a still image fills every frame.
        patches = pixels.view(3, 1, rows, merge, side, columns, merge, side).permute(2, 5, 3, 6, 0, 1, 4, 7)
        patches = patches.expand(*[-1] * 5, config.temporal_patch_size, -1, -1).flatten(4).flatten(0, 3)
        grid = upload([(1, rows * merge, columns * merge)], device)
        bounds = torch.tensor([0, len(patches)])  # on the host, since every block reads them
        return self.visual(patches.to(self.visual.dtype), grid, cu_seqlens=bounds, **options)


def as_linear(convolution: nn.Conv3d) -> nn.Linear:
    """A convolution that sees one patch at a time is a matrix product, whose kernels are better tuned."""
    weight = convolution.weight.flatten(1)
    linear = nn.Linear(weight.shape[1], len(weight), bias=convolution.bias is not None, device="meta")
    linear.load_state_dict(convolution.state_dict() | {"weight": weight}, assign=True)
    return linear.requires_grad_(False)


class QwenProcessor:
    """The part of transformers' processor that handles still images. The whole of it needs torchvision, for videos."""

    def __init__(self, config: TargetConfig, tokenizer: Any) -> None:
        from transformers import ProcessorMixin
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        stored, _ = ProcessorMixin.get_processor_dict(config.processor_folder)
        self.chat_template = stored.get("chat_template") or tokenizer.chat_template
        self.image_processor: Any = Qwen2VLImageProcessorPil.from_pretrained(config.processor_folder)
        self.image_token: str = tokenizer.convert_ids_to_tokens(config.source.image_token_id)
        require(self.image_token, f"{config.name} has an image_token_id that its tokenizer lacks: use its own files.")
        vision, options = config.source.vision_config, self.image_processor
        require(
            (options.patch_size, options.merge_size) == (vision.patch_size, vision.spatial_merge_size),
            f"{config.name} has a processor that cuts other patches than its vision tower reads: use its own files.",
        )
        self.token_side: int = options.patch_size * options.merge_size  # in pixels

    def resized(self, width: int, height: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        areas = self.image_processor.size  # in pixels, whatever their names say
        try:
            height, width = smart_resize(height, width, self.token_side, areas.shortest_edge, areas.longest_edge)
        except ValueError as error:
            raise SpecdecError(f"An image is too narrow for this target ({first_line(error)}): pad it.") from error
        return width, height

    def tokens_of(self, width: int, height: int) -> int:
        """Of a resized image."""
        return width * height // self.token_side**2


class QwenImages(ImageFamily):
    tower = QwenTower
    processor_is_optional = True  # these are chat models too, and one that was tuned for text may be saved without

    def load_processor(self, config: TargetConfig, tokenizer: Any) -> QwenProcessor:
        return QwenProcessor(config, tokenizer)

    def lay_out_images(self, processor: QwenProcessor, text: str, images: Sequence[Image]) -> tuple[str, list[Tensor]]:
        """Each image is one tile [3, H, W]."""
        resample = processor.image_processor.resample
        resized = [image.resize(processor.resized(*image.size), resample) for image in images]
        text, *rest = text.split(processor.image_token)
        for image, after in zip(resized, rest, strict=True):
            text += processor.image_token * processor.tokens_of(*image.size) + after
        return text, [torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() for image in resized]

    def page_tokens(self, processor: QwenProcessor, edge: int) -> int:
        return processor.tokens_of(*processor.resized(edge, edge)) + TEXT_TOKENS
