"""Linear layers whose weights stay in 8 or 4 bits: which can be such, and how a rounded weight becomes one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from specdec.errors import require
from specdec.layers.linear import Linear
from specdec.ops.card import card_of
from specdec.ops.formats import BLOCK, Activations, InputFormat, Quantized
from specdec.ops.routing import Routing
from specdec.ops.table import Ops

FORMATS = ("bf16", "fp8", "nvfp4")  # widest first; bf16 leaves a layer as it is, whatever its type
HEAD = "lm_head"
PROJECTIONS = ("qkv_proj", "o_proj", "in_proj", "out_proj", "gate_up_proj", "down_proj")


class QuantizedLinear(nn.Module):
    """The matrix is no buffer, so that casting the model leaves it alone."""

    is_one_matrix = True

    def __init__(
        self, matrix: Quantized, bias: Tensor | None, rounding: InputFormat | None, fused: bool, ops: Ops
    ) -> None:
        super().__init__()
        self.matrix, self.bias, self.rounding, self.fused, self.ops = matrix, bias, rounding, fused, ops
        self.out_features, self.in_features = matrix.shape

    @property
    def input_format(self) -> InputFormat | None:
        """What the op before this layer should write. Given a plain input, the layer rounds it in a pass of its own."""
        return self.rounding if self.fused else None

    @property
    def weight(self) -> Tensor:
        """An expanded copy, which decoding never makes."""
        return self.matrix.expand()

    def forward(
        self,
        x: Activations,
        routing: Routing | None = None,
        gated: bool = False,
        product: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """With a `routing`, it stands in for an `ExpertLinear`. A `product` is as in `Linear`."""
        if routing is not None:
            return self.ops.expert_linear(self.rounded(x), self.matrix, routing, gated)
        return (product or self.ops.quantized_linear)(self.rounded(x), self.matrix, self.bias)

    def channels_from(self, start: int, x: Activations) -> Tensor:
        bias = None if self.bias is None else self.bias[start:]
        return self.ops.quantized_linear(self.rounded(x), self.matrix[start:], bias)

    def rounded(self, x: Activations) -> Activations:
        return x if isinstance(x, Quantized) else self.ops.quantize(x, self.rounding)

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination |= {prefix + name: x for name, x in vars(self.matrix).items() if isinstance(x, Tensor)}


class JoinedLinear(nn.Module):
    """Projections that we would fuse, from a checkpoint that has them in different formats."""

    input_format = None
    is_one_matrix = False

    def __init__(self, parts: Sequence[QuantizedLinear | Tensor], bias: Tensor | None, ops: Ops) -> None:
        super().__init__()
        self.bias, self.ops = bias, ops
        self.plain = [part if isinstance(part, Tensor) else None for part in parts]  # None for each quantized one
        self.quantized = nn.ModuleList(part for part in parts if isinstance(part, QuantizedLinear))

    def forward(self, x: Tensor) -> Tensor:
        quantized = iter(self.quantized)
        parts = [next(quantized)(x) if weight is None else self.ops.linear(x, weight, None) for weight in self.plain]
        out = torch.cat(parts, dim=1)
        return out if self.bias is None else out + self.bias


@dataclass(frozen=True)
class RoundedLayer:
    """What a checkpoint holds of a layer."""

    matrix: Quantized
    inputs: InputFormat | None  # None if only the weight is quantized


@dataclass(frozen=True)
class Execution:
    fused: bool = True  # whether the op before a layer writes that layer's input format
    fp4_activations: bool | None = None  # for layers that have a scale for them; by default on Blackwell only

    def __post_init__(self) -> None:
        require(isinstance(self.fused, bool), f"fuse_quantization is {self.fused!r}: give true or false.")
        valid = isinstance(self.fp4_activations, bool | None)
        require(valid, f"fp4_activations is {self.fp4_activations!r}: give true, false or null.")

    def rounds_to_fp4(self, device: torch.device) -> bool:
        return card_of(device).has_fp4 if self.fp4_activations is None else self.fp4_activations

    def build(self, layer: RoundedLayer, bias: Tensor | None, ops: Ops) -> QuantizedLinear:
        device, inputs = layer.matrix.codes.device, layer.inputs
        check_device(device, ops)
        if layer.matrix.format == "nvfp4" and not self.rounds_to_fp4(device):
            inputs = None
        return QuantizedLinear(layer.matrix, bias, inputs, self.fused, ops)


def check_device(device: torch.device, ops: Ops) -> None:
    require(
        ops.backend == "reference" or card_of(device).has_fp8,
        "The quantized kernels need a GPU with FP8 (Ada, Hopper or later): use the original, or the backend reference.",
    )


def body_layers(model: nn.Module) -> dict[str, Linear]:
    """The plain projections of a target's or a drafter's layers, in the order that they run."""
    modules = model.named_modules()
    return {name: m for name, m in modules if isinstance(m, Linear) and name.rpartition(".")[2] in PROJECTIONS}


def quantized_layers(model: nn.Module) -> list[QuantizedLinear]:
    return [module for module in model.modules() if isinstance(module, QuantizedLinear)]


def stored_bytes(channels: int, depth: int, format: str) -> int:
    """Of a weight in memory, with all its scales."""
    values = channels * depth
    return 2 * values if format == "bf16" else 4 * channels + (values if format == "fp8" else values * 9 // BLOCK)


def describe(model: nn.Module) -> str | None:
    """Words such as `90 FP8 layers with FP8 activations`; None for a model with no quantized layer."""
    kinds = [(layer.matrix.format.upper(), layer.rounding is not None) for layer in quantized_layers(model)]
    words = [
        f"{kinds.count((name, rounds))} {name} layers" + (f" with {name} activations" if rounds else ", weights only")
        for name, rounds in sorted(set(kinds))
    ]
    return "; ".join(words) or None
