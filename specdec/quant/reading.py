"""From a checkpoint's codes and scales to layers. No scale may be missing, surplus or unusable."""

import logging
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor, nn

from specdec.errors import SpecdecError, require
from specdec.layers.fusion import split_projections
from specdec.layers.linear import Linear
from specdec.layers.shape import LayerShape
from specdec.ops.formats import BLOCK, FP8, TILE, InputFormat, Quantized, round_fp8
from specdec.ops.table import Ops
from specdec.quant.layers import Execution, JoinedLinear, RoundedLayer
from specdec.quant.schemes import Schemes

log = logging.getLogger(__name__)


@dataclass
class Reader:
    tensors: dict[str, Tensor]  # under the decoder's names; what is read is taken out
    schemes: Schemes
    prefix: str  # of the layers' names in the checkpoint
    source: str
    device: torch.device
    dtype: torch.dtype

    def install(self, model: nn.Module, shape: LayerShape, ops: Ops, execution: Execution) -> None:
        """Replace the layers that are stored quantized. Their biases remain to be loaded, with all else."""
        cache_scales = [key for key in self.tensors if key.endswith((".k_scale", ".v_scale"))]
        if cache_scales or self.schemes.cache:
            log.info("%s has a scheme for an 8-bit cache, which is not used: engine.cache_format decides", self.source)
            for key in cache_scales:
                del self.tensors[key]
        for key in [key for key in self.tensors if key.endswith("_zero_point")]:
            require(
                not self.tensors.pop(key).float().any(),
                f"{self.source} has a {key} that is not 0: quantize it symmetrically.",
            )
        if any(scheme.format == "fp8" and scheme.static for _, scheme in self.schemes.targets):
            log.info(
                "%s has fixed scales for FP8 activations, which are not used: each token gets its own", self.source
            )
        for name, layer in list(model.named_modules()):
            if not isinstance(layer, Linear):
                continue
            views = split_projections({f"{name}.weight": layer.weight}, shape)
            sizes = {key.removesuffix(".weight"): view.shape for key, view in views.items()}
            if not any(map(self.format_of, sizes)):
                continue
            parts = [self.read(part, *size) for part, size in sizes.items()]
            runs = [fuse(list(run)) for _, run in groupby(parts, kind_of)]
            if len(runs) == 1 and isinstance(runs[0], RoundedLayer):
                model.set_submodule(name, execution.build(runs[0], layer.bias, ops))
            else:
                mixed = f"{self.source} has {name} in several formats: quantize a layer's experts alike."
                require(layer.is_whole_product, mixed)
                built = [run if isinstance(run, Tensor) else execution.build(run, bias=None, ops=ops) for run in runs]
                model.set_submodule(name, JoinedLinear(built, layer.bias, ops))

    def format_of(self, layer: str) -> str | None:
        weight = self.tensors.get(f"{layer}.weight_packed", self.tensors.get(f"{layer}.weight"))
        if self.schemes.frozen and f"{layer}.weight_scale" in self.tensors:
            return "nvfp4" if f"{layer}.weight_global_scale" in self.tensors else "fp8"
        return None if weight is None else {FP8: "fp8", torch.uint8: "nvfp4"}.get(weight.dtype)

    def read(self, layer: str, channels: int, depth: int) -> RoundedLayer | Tensor:
        if (format := self.format_of(layer)) is None:
            return self.take(f"{layer}.weight", (channels, depth)).to(self.dtype)
        scheme = self.schemes.of(self.prefix + layer if layer.startswith("layers.") else layer, format)
        if scheme is None:
            raise SpecdecError(f"{self.source} has {layer} in {format}, which its config.json must describe.")
        if scheme.tiled:
            return RoundedLayer(self.read_tiled(layer, channels, depth), InputFormat())
        if format == "fp8":
            codes = self.take(f"{layer}.weight", (channels, depth))
            scales = self.scale(f"{layer}.weight_scale", (channels, 1), (channels,), (1,), ()).float()
            if codes.dtype != FP8:  # frozen and not yet rounded; a row of zeros has the scale 0
                codes = round_fp8((codes / scales.view(-1, 1).to(codes.dtype)).nan_to_num())
            if scheme.static:
                self.scale(f"{layer}.input_scale", (1,), ())
            matrix = Quantized(codes, scales.flatten().expand(channels), None, self.dtype)
            return RoundedLayer(matrix, InputFormat() if scheme.activations else None)

        packed = "weight" if self.schemes.modelopt else "weight_packed"
        stored = f"{layer}.{packed}" in self.tensors
        require(stored, f"{self.source} has {layer} in NVFP4, but not packed: save it compressed.")
        codes = self.take(f"{layer}.{packed}", (channels, depth // 2))
        blocks = self.scale(f"{layer}.weight_scale", (channels, depth // BLOCK))
        require(blocks.dtype == FP8, f"{self.source} has {layer}.weight_scale in {blocks.dtype}: NVFP4 needs e4m3.")
        scale = self.global_scale(layer, "weight_global_scale", "weight_scale_2")
        inputs = InputFormat(self.global_scale(layer, "input_global_scale", "input_scale")) if scheme.static else None
        return RoundedLayer(Quantized(codes, scale.expand(channels), blocks, self.dtype), inputs)

    def read_tiled(self, layer: str, channels: int, depth: int) -> Quantized:
        """In spite of its name, `weight_scale_inv` is what the codes are multiplied by."""
        codes, key = self.take(f"{layer}.weight", (channels, depth)), f"{layer}.weight_scale_inv"
        tiles = self.scale(key, (-(-channels // TILE), -(-depth // TILE)))
        require(tiles.is_floating_point(), f"{self.source} has {key} in {tiles.dtype}: save its scales as floats.")
        by_row = tiles.float().repeat_interleave(TILE, dim=0)[:channels]
        return Quantized(codes, by_row.new_ones(channels), None, self.dtype, by_row)

    def global_scale(self, layer: str, divisor: str, modelopt_factor: str) -> Tensor:
        key = f"{layer}.{modelopt_factor if self.schemes.modelopt else divisor}"
        stored = self.scale(key, (1,), ()).float().view(1)
        require(stored > 0, f"{self.source} has a {key} of 0: quantize the model again.")
        return stored if self.schemes.modelopt else stored.reciprocal()

    def scale(self, key: str, *shapes: tuple[int, ...]) -> Tensor:
        scale = self.take(key, *shapes)
        valid = (scale.float().isfinite() & (scale.float() >= 0)).all()
        require(valid, f"{self.source} has a {key} that is negative or not finite: quantize the model again.")
        return scale

    def take(self, key: str, *shapes: tuple[int, ...]) -> Tensor:
        require(
            key in self.tensors, f"{self.source} lacks {key}, which its quantization needs: restore the checkpoint."
        )
        tensor = self.tensors.pop(key)
        require(
            tensor.shape in shapes,
            f"{self.source} has {key} of shape {list(tensor.shape)}, but its config.json means {list(shapes[0])}: "
            "use the config that was saved with these weights.",
        )
        return tensor.to(self.device)


def kind_of(part: RoundedLayer | Tensor) -> tuple[str, bool] | None:
    return None if isinstance(part, Tensor) else (part.matrix.format, part.inputs is None)


def fuse(parts: list) -> RoundedLayer | Tensor:
    """Parts of one kind. Each keeps its weight scales; of unequal input scales, the largest clips nothing."""
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    first, inputs = parts[0].matrix, parts[0].inputs
    fields = [name for name, value in vars(first).items() if isinstance(value, Tensor)]
    joined = {name: torch.cat([getattr(part.matrix, name) for part in parts]) for name in fields}
    if inputs is not None and inputs.scale is not None:
        inputs = InputFormat(torch.stack([part.inputs.scale for part in parts]).amax(0))
    return RoundedLayer(replace(first, **joined), inputs)
