"""Qwen3.5: Gated DeltaNet layers with a gated attention layer after every few, behind a vision tower with M-RoPE."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig

from specdec.errors import SpecdecError, first_line, require
from specdec.hardware import upload
from specdec.layers.norm import RMSNorm
from specdec.layers.rotary import MultimodalRotary
from specdec.layers.shape import LayerShape
from specdec.ops.delta import MAX_WINDOW, DeltaShape
from specdec.ops.precision import widen
from specdec.targets.config import TargetConfig
from specdec.targets.decoder import Decoder
from specdec.targets.family import Family, ImageFamily
from specdec.targets.frontend import Frontend
from specdec.targets.vision import MRopeTower


class Qwen35Decoder(Decoder):
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """This family's norms multiply by 1 + w. We add the 1 here, in float32, since BF16 would round w away."""
        for name, weight in self.named_parameters():
            if name.endswith(("norm.weight", "A_log", "dt_bias")):
                weight.data = widen(weight.data)
        super().load(tensors)
        for module in self.modules():
            if isinstance(module, RMSNorm):
                module.weight.data += 1


class Qwen35Text(Family):
    decoder = Qwen35Decoder
    qk_norm = True
    max_window = MAX_WINDOW
    modeling = "transformers.models.qwen3_5.modeling_qwen3_5"

    def layer_shape(self, text: PreTrainedConfig) -> LayerShape:
        heads = text.linear_num_key_heads, text.linear_num_value_heads
        delta = DeltaShape(*heads, text.linear_key_head_dim, text.linear_value_head_dim, text.linear_conv_kernel_dim)
        return replace(super().layer_shape(text), gated=True, delta=delta)

    def rotary(self, text: PreTrainedConfig, head_dim: int) -> MultimodalRotary:
        return MultimodalRotary(text, head_dim)

    def why_generic(self, text: PreTrainedConfig) -> None:
        """On transformers' layers, a recurrent state could not be rolled back."""

    def prepare_transformers(self, device: torch.device) -> None:
        """transformers binds fla's GPU kernels if it can import them, and on a CPU they warn and then fail."""
        if device.type == "cpu" and "fla" not in sys.modules:
            sys.modules["fla"] = None  # type: ignore[assignment]
            try:
                import_module(self.modeling)
            finally:
                del sys.modules["fla"]


class QwenTower(MRopeTower):
    def __init__(
        self, frontend: Frontend, tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(frontend, tensors, device, dtype)
        self.token_side = frontend.processor.token_side
        # No checkpoint holds the frequencies, and they must stay float32.
        for name, module in list(self.visual.named_children()):
            if name.startswith("rotary"):  # its name differs between releases of transformers
                setattr(self.visual, name, type(module)(self.visual.config).to(device))
        self.visual.patch_embed = as_linear(self.visual.patch_embed.proj)

    def build(self, config: TargetConfig) -> None:
        self.visual = AutoModel.from_config(config.source.vision_config, attn_implementation="sdpa")

    def forward(self, tiles: list[list[Tensor]]) -> list[Tensor]:
        """Each request's uint8 images [3, H, W] to its image tokens' embeddings [tokens, hidden]."""
        return [torch.cat([self.embed(image) for image in images]) for images in tiles]

    def embed(self, image: Tensor) -> Tensor:
        config, device = self.visual.config, self.mean.device
        side, merge, (rows, columns) = config.patch_size, config.spatial_merge_size, self.grid(image)
        pixels = self.normalize(upload(image, device, torch.uint8))
        # The patches of one token lie together, and a still image fills every frame.
        patches = pixels.view(3, 1, rows, merge, side, columns, merge, side).permute(2, 5, 3, 6, 0, 1, 4, 7)
        patches = patches.expand(*[-1] * 5, config.temporal_patch_size, -1, -1).flatten(4).flatten(0, 3)
        grid = upload([(1, rows * merge, columns * merge)], device)
        bounds = torch.tensor([0, len(patches)])  # on the host, since every block reads them
        return self.visual(patches.to(self.visual.dtype), grid, cu_seqlens=bounds).pooler_output


def as_linear(convolution: nn.Conv3d) -> nn.Linear:
    """A convolution that sees one patch at a time is a matrix product, whose kernels are better tuned."""
    weight = convolution.weight.flatten(1)
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.load_state_dict({"weight": weight, "bias": convolution.bias}, assign=True)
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

    def size_of(self, image: Image) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        areas = self.image_processor.size  # in pixels, whatever their names say
        try:
            height, width = smart_resize(*image.size[::-1], self.token_side, areas.shortest_edge, areas.longest_edge)
        except ValueError as error:
            raise SpecdecError(f"An image is too narrow for this target ({first_line(error)}): pad it.") from error
        return width, height


class Qwen35(ImageFamily):
    tower = QwenTower
    page_tokens = 5120  # a page takes up to 4,096
    processor_is_optional = True  # every Qwen3.5 has a tower, even one that was tuned and saved for text
    loads_as_causal_lm = True

    def load_processor(self, config: TargetConfig, tokenizer: Any) -> QwenProcessor:
        return QwenProcessor(config, tokenizer)

    def lay_out_images(self, processor: QwenProcessor, text: str, images: Sequence[Image]) -> tuple[str, list[Tensor]]:
        """Each image is one tile [3, H, W]."""
        resized = [image.resize(processor.size_of(image), processor.image_processor.resample) for image in images]
        text, *rest = text.split(processor.image_token)
        for image, after in zip(resized, rest, strict=True):
            text += processor.image_token * (image.width * image.height // processor.token_side**2) + after
        return text, [torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() for image in resized]
