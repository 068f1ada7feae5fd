"""What a user chooses about a target."""

from dataclasses import dataclass

from specdec.errors import require
from specdec.keys import FreeText, PathText, defaults
from specdec.quant.layers import Execution

DEFAULTS = defaults("target/base")
PAGE_EDGES = range(16, 8193)  # a page stays within the pixels that an image may have


@dataclass
class TargetSettings:
    path: PathText
    dtype: str
    backend: str
    fuse_quantization: bool = DEFAULTS["fuse_quantization"]
    fp4_activations: bool | None = None
    generation_config: str = DEFAULTS["generation_config"]
    instruction: FreeText = DEFAULTS["instruction"]
    page_edge: int | None = None

    def __post_init__(self) -> None:
        require(
            self.page_edge is None or self.page_edge in PAGE_EDGES,
            f"target.page_edge is {self.page_edge}: give {PAGE_EDGES[0]} to {PAGE_EDGES[-1]} pixels, or null.",
        )

    def execution(self) -> Execution:
        return Execution(self.fuse_quantization, self.fp4_activations)
