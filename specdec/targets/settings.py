"""What a user chooses about a target."""

from dataclasses import dataclass

from specdec.keys import PathText, defaults
from specdec.quant.layers import Execution

DEFAULTS = defaults("target/base")


@dataclass
class TargetSettings:
    path: PathText
    dtype: str
    backend: str
    fuse_quantization: bool = DEFAULTS["fuse_quantization"]
    fp4_activations: bool | None = None
    generation_config: str = DEFAULTS["generation_config"]

    def execution(self) -> Execution:
        return Execution(self.fuse_quantization, self.fp4_activations)
