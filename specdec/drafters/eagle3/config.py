"""An EAGLE-3 drafter's architecture."""

from dataclasses import dataclass
from typing import Any

from transformers import Qwen3Config

from specdec.drafters.checkpoint import MethodConfig
from specdec.drafters.layer_config import check_shape
from specdec.errors import require
from specdec.layers.rotary import Rotary
from specdec.layers.shape import LayerShape
from specdec.targets.config import TargetConfig

FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")


@dataclass(frozen=True)
class Eagle3Config:
    shape: LayerShape  # Qwen3's layer if it has `qk_norm`, and otherwise Llama's
    windows: tuple[int | None, ...]  # per layer
    vocab_size: int
    max_positions: int
    rope_parameters: dict[str, Any]
    block_size: int  # the anchor and the drafts; the weights suit any
    target_layer_ids: tuple[int, ...]  # from 0, whose outputs it reads
    target_hidden_size: int
    norm_before_fc: bool  # the features are normed as a whole
    fc_norm: bool  # or layer by layer
    norm_before_residual: bool  # the first layer's residual is the normed state
    norm_output: bool  # the next row's state is the normed output

    def __post_init__(self) -> None:
        require(self.block_size >= 2, f"The drafter's block_size is {self.block_size}: give 2 or more.")
        require(self.windows, "The drafter has no layers: give 1 or more.")
        check_shape(self.shape)
        require(not (self.norm_before_fc and self.fc_norm), "norm_before_fc and fc_norm exclude each other: unset one.")

    def rotary(self) -> Rotary:
        dim, rope = self.shape.head_dim, dict(self.rope_parameters)
        source = Qwen3Config(rope_parameters=rope, head_dim=dim, max_position_embeddings=self.max_positions)
        return Rotary(source, int(dim * rope.get("partial_rotary_factor", 1)))

    def check_fits(self, target: TargetConfig, name: object = "The drafter") -> None:
        needs = MethodConfig(self.block_size, self.target_layer_ids, self.target_hidden_size, self.vocab_size, None)
        needs.check_fits(target, name)


def usual_layers(depth: int) -> tuple[int, ...]:
    """The EAGLE authors' choice: what goes into layers 2, depth / 2 and depth - 3."""
    return 1, depth // 2 - 1, depth - 4
