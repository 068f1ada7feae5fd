"""Qwen2.5-VL: Qwen2 with sectioned M-RoPE, behind a vision tower whose blocks mostly attend within windows."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from specdec.layers.rotary import MultimodalRotary
from specdec.targets.config import TargetConfig
from specdec.targets.families.qwen2 import Qwen2
from specdec.targets.qwen_vision import QwenImages, QwenTower

IMPLEMENTATION = "specdec_windows"
# Of transformers, which then moved both halves of the model.
BEFORE_4_52 = {r"^visual\.": "model.visual.", r"^model\.(?!language_model\.|visual\.)": "model.language_model."}
Runs = list[tuple[int, int]]  # how many windows follow each other, and the patches in each of them


class Qwen25VLText(Qwen2):
    def rotary(self, text: PreTrainedConfig, head_dim: int) -> MultimodalRotary:
        return MultimodalRotary(text, head_dim, default_sections=(16, 24, 24), interleaved=False)


class WindowedTower(QwenTower):
    """transformers attends to a page's hundreds of windows one by one. We do so in a batch for each size of window."""

    def build(self, config: TargetConfig) -> None:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        vision = deepcopy(config.source.vision_config)
        vision._attn_implementation = IMPLEMENTATION
        self.visual = Qwen2_5_VisionTransformerPretrainedModel(vision)
        for index, block in enumerate(self.visual.blocks):
            block.attn.is_windowed = index not in vision.fullatt_block_indexes

    def embed(self, image: Tensor) -> Tensor:
        config = self.visual.config
        side, patches = config.window_size // self.token_side, config.spatial_merge_size**2  # of a window; of a token
        row, column = np.indices(self.grid(image)).reshape(2, -1) // side
        window = row * (column.max() + 1) + column  # of each token
        sizes = np.bincount(window)  # those at the lower and the right edge may be cut short
        order = torch.from_numpy(np.lexsort((window, sizes[window])))
        runs = [(int(count), int(size) * patches) for size, count in zip(*np.unique(sizes, return_counts=True))]
        whole = torch.tensor([0, len(order) * patches])  # so that `attend` gets all windows in one call
        return self.read(image, window_index=order, cu_window_seqlens=whole, runs=runs).pooler_output


def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, *, scaling: float, runs: Runs, **_: Any) -> tuple[Tensor, None]:
    """[1, heads, N, D] each, to [1, N, heads, D]."""
    runs = runs if layer.is_windowed else [(1, q.shape[2])]
    lengths, attended = [windows * size for windows, size in runs], []
    for run, *parts in zip(runs, *(x[0].split(lengths, dim=1) for x in (q, k, v))):
        q, k, v = (part.unflatten(1, run).transpose(0, 1) for part in parts)  # [windows, heads, size, D]
        attended.append(F.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2).flatten(0, 1))
    return torch.cat(attended)[None], None


AttentionInterface.register(IMPLEMENTATION, attend)


class Qwen25VL(QwenImages):
    tower = WindowedTower
    renamed_modules = BEFORE_4_52
