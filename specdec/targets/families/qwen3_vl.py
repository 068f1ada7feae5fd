"""Qwen3-VL: Qwen3 with interleaved M-RoPE, and DeepStack.

Under DeepStack the tower also hands out what a few of its inner blocks saw. The first of those levels is added to the
image tokens' states after the decoder's first layer, the second after its second, and so on.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from specdec.layers.attention import PagedAttention
from specdec.layers.rotary import MultimodalRotary
from specdec.ops.batch import Batch
from specdec.ops.table import Ops
from specdec.targets.config import TargetConfig
from specdec.targets.decoder import Decoder, DecoderLayer
from specdec.targets.families.qwen3 import Qwen3
from specdec.targets.qwen_vision import QwenImages, QwenTower


class DeepStackLayer(DecoderLayer):
    """Its level is part of its output, and so of a drafter's features, as in vLLM."""

    def __init__(self, config: TargetConfig, index: int, ops: Ops) -> None:
        super().__init__(config, index, ops)
        self.index = index

    def forward(self, x: Tensor, residual: Tensor | None, attend: PagedAttention) -> tuple[Tensor, Tensor]:
        x, residual = super().forward(x, residual, attend)
        if attend.batch.deepstack is not None:
            places, levels = attend.batch.deepstack
            if self.index < levels.shape[1]:
                x = x.index_add(0, places, levels[:, self.index])
        return x, residual


class DeepStackDecoder(Decoder):
    def __init__(self, config: TargetConfig, ops: Ops) -> None:
        super().__init__(config, ops)
        self.layers = nn.ModuleList(DeepStackLayer(config, index, ops) for index in range(config.layers))


class Qwen3VLText(Qwen3):
    decoder = DeepStackDecoder

    def rotary(self, text: PreTrainedConfig, head_dim: int) -> MultimodalRotary:
        return MultimodalRotary(text, head_dim, default_sections=(24, 20, 20), interleaved=True)


class DeepStackTower(QwenTower):
    def embed(self, image: Tensor) -> Tensor:
        """[tokens, 1 + levels, H]: each token's embedding, and then its DeepStack."""
        seen = self.read(image)
        return torch.stack([seen.pooler_output, *seen.deepstack_features], dim=1)

    def place(self, rows: Tensor, places: Tensor, embeddings: Tensor, batch: Batch) -> None:
        embeddings[places], batch.deepstack = rows[:, 0], (places, rows[:, 1:])


class Qwen3VL(QwenImages):
    tower = DeepStackTower
