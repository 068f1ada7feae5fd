from dataclasses import dataclass

from specdec.ops.delta import DeltaShape
from specdec.ops.routing import ExpertShape


@dataclass(frozen=True)
class LayerShape:
    """The sizes of a transformer layer, a target's or a drafter's."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    qk_norm: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    gated: bool = False  # each head's query is followed by a gate for its output
    delta: DeltaShape | None = None  # of a hybrid's Gated DeltaNet layers
    experts: ExpertShape | None = None  # of a mixture, which stands in for the MLP

    @property
    def qkv_sizes(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.heads * (1 + self.gated), self.kv_heads, self.kv_heads)]

    @property
    def in_proj_sizes(self) -> list[int]:
        """Of a Gated DeltaNet layer's qkv, z, b and a."""
        if (delta := self.delta) is None:
            return []
        return [delta.channels, delta.value_heads * delta.value_dim, delta.value_heads, delta.value_heads]

    @property
    def cached_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim
