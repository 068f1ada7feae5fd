"""The part of Qwen3.5's processor that handles still images. The whole of it needs torchvision, for videos."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from specdec.errors import SpecdecError, first_line, require
from specdec.targets.config import TargetConfig


class QwenProcessor:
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

    def lay_out_images(self, text: str, images: Sequence[Image]) -> tuple[str, list[Tensor]]:
        """The text with each image's marker expanded to its tokens, and each image as one uint8 tile [3, H, W]."""
        resized = [image.resize(self.size_of(image), self.image_processor.resample) for image in images]
        text, *rest = text.split(self.image_token)
        for image, after in zip(resized, rest, strict=True):
            text += self.image_token * (image.width * image.height // self.token_side**2) + after
        return text, [torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() for image in resized]

    def size_of(self, image: Image) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        areas = self.image_processor.size  # in pixels, whatever their names say
        try:
            height, width = smart_resize(*image.size[::-1], self.token_side, areas.shortest_edge, areas.longest_edge)
        except ValueError as error:
            raise SpecdecError(f"An image is too narrow for this target ({first_line(error)}): pad it.") from error
        return width, height
