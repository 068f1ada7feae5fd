"""What a user chooses about a drafter. The defaults are in the configs."""

from dataclasses import dataclass, field
from typing import Any

from specdec.errors import require, require_positive
from specdec.keys import PathText
from specdec.layers.shape import LayerShape


@dataclass
class DrafterSettings:
    kind: str
    path: PathText | None
    full_head: bool
    block_size: int | None  # None keeps that of the drafter at `path`
    layers: int
    sliding_layers: int
    sliding_window: int
    intermediate_size: int | None
    heads: int | None
    kv_heads: int | None
    head_dim: int | None
    rope_theta: float | None
    feature_layers: int
    target_layer_ids: list[int] | None
    mask_token_id: int | None
    convolution: bool
    conv_kernel_size: int
    conv_group_size: int
    selector: bool
    selector_rank: int
    selector_top_k: int
    code: PathText | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive("drafter", self, "layers", "sliding_window", "intermediate_size", "heads", "kv_heads")
        require_positive("drafter", self, "head_dim", "rope_theta", "feature_layers")
        require(0 <= self.sliding_layers <= self.layers, f"drafter.sliding_layers must be from 0 to {self.layers}.")

    def layer_shape(self, targets: LayerShape) -> LayerShape:
        """Of a drafter's layer: the target's, but for what is set."""
        return LayerShape(
            hidden=targets.hidden,
            intermediate=self.intermediate_size or targets.intermediate,
            heads=self.heads or targets.heads,
            kv_heads=self.kv_heads or targets.kv_heads,
            head_dim=self.head_dim or targets.head_dim,
            eps=targets.eps,
        )
