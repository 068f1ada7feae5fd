"""What a checkpoint's config says of its quantization: compressed-tensors', NVIDIA ModelOpt's, and block-wise FP8."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line, require
from specdec.ops.formats import BLOCK, TILE
from specdec.storage.files import read_json

MODELOPT_FILE = "hf_quant_config.json"
ANY_LAYER = "Linear"
CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name
SUPPORTED = "use the original, Qwen's FP8, or compressed-tensors' or ModelOpt's FP8 (per channel or tensor) or NVFP4"


@dataclass(frozen=True)
class Scheme:
    format: str
    activations: bool
    static: bool = False  # whether the checkpoint has a scale for them
    tiled: bool = False  # whether FP8 weights have a scale for each square of 128 by 128


MODELOPT_SCHEMES = {
    "FP8": Scheme("fp8", activations=True, static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", activations=True),
    "NVFP4": Scheme("nvfp4", activations=True, static=True),
    "W4A16_NVFP4": Scheme("nvfp4", activations=False),
}


@dataclass(frozen=True)
class Schemes:
    targets: tuple[tuple[str, Scheme], ...]  # each a layer's name, re:<pattern>, or ANY_LAYER
    modelopt: bool = False
    frozen: bool = False  # whether a weight may be stored unrounded, beside the scales that round it
    cache: bool = False  # whether it has a scheme for keys and values, which we do not follow

    @cached_property
    def distinct(self) -> frozenset[Scheme]:
        return frozenset(scheme for _, scheme in self.targets)

    def of(self, layer: str, format: str) -> Scheme | None:
        """For a layer whose tensors are in `format`."""
        # Targets name modules, which a checkpoint may store under other names. A format's only scheme needs no match.
        if len(only := [scheme for scheme in self.distinct if scheme.format == format]) == 1:
            return only[0]
        fitting = [(target, scheme) for target, scheme in self.targets if scheme.format == format]
        named = [s for t, s in fitting if t == layer or (t.startswith("re:") and re.match(t[3:], layer))]
        return next(iter(named + [s for t, s in fitting if t == ANY_LAYER]), None)


def read_schemes(folder: Path, config: Mapping[str, Any], name: object) -> Schemes | None:
    """None for a checkpoint that is not quantized. `config` is the content of its config.json."""
    try:
        if (folder / MODELOPT_FILE).exists():
            return read_modelopt(read_json(folder / MODELOPT_FILE)["quantization"], name)
        sections = config, config.get("text_config") or {}
        stored = next((section[key] for key in CONFIG_KEYS for section in sections if section.get(key)), None)
        if not stored:
            return None
        method = stored.get("quant_method")
        if method == "modelopt":
            return read_modelopt(stored, name)
        if method == "fp8":
            return read_blockwise(stored, name)
        require(method == "compressed-tensors", f"{name} is quantized with {method}: {SUPPORTED}.")
        return read_compressed_tensors(stored, name)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise SpecdecError(f"{name} has a damaged quantization config ({first_line(error)}): restore it.") from error


def read_blockwise(config: Mapping[str, Any], name: object) -> Schemes:
    """transformers' fine-grained FP8, in which Qwen publishes. A key that is left out has transformers' default."""
    usual = {"weight_block_size": [TILE, TILE], "activation_scheme": "dynamic", "fmt": "e4m3"}
    for key, value in usual.items():
        require(config.get(key, value) == value, f"{name} is in FP8 with the {key} {config.get(key)}: {SUPPORTED}.")
    return Schemes(((ANY_LAYER, Scheme("fp8", activations=True, tiled=True)),))


def read_modelopt(config: Mapping[str, Any], name: object) -> Schemes:
    layers = config["quantized_layers"] if config["quant_algo"] == "MIXED_PRECISION" else {ANY_LAYER: config}
    for layer in layers.values():
        known = layer["quant_algo"] in MODELOPT_SCHEMES and layer.get("group_size") in (None, BLOCK)
        require(known, f"{name} is quantized as {layer['quant_algo']}: {SUPPORTED}.")
    targets = tuple((target, MODELOPT_SCHEMES[layer["quant_algo"]]) for target, layer in layers.items())
    return Schemes(
        targets, modelopt=True, cache=bool(config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme"))
    )


def read_compressed_tensors(config: Mapping[str, Any], name: object) -> Schemes | None:
    require(not config.get("transform_config"), f"{name} is quantized with a transform_config: {SUPPORTED}.")
    layout = (config.get("sparsity_config") or {}).get("format", "dense")  # dense stores its zeros like any weight
    require(layout == "dense", f"{name} has a sparsity_config of the format {layout}: save it dense.")
    groups, status = config.get("config_groups") or {}, config.get("quantization_status", "compressed")
    finished = status in ("compressed", "frozen") or not groups
    require(finished, f"{name} has the quantization_status {status!r}: calibrate it, and save it compressed.")
    targets = []
    for group in groups.values():
        weights, inputs = group["weights"], group.get("input_activations")
        format = format_of(weights, ("channel", "tensor"), name)
        same = not inputs or format_of(inputs, ("token", "tensor"), name) == format
        require(same and not group.get("output_activations"), f"{name} rounds activations otherwise: {SUPPORTED}.")
        static = bool(inputs) and (format == "nvfp4" or not inputs.get("dynamic"))
        for target in group["targets"]:
            if target.startswith("re:"):
                re.compile(target[3:])
            targets.append((target, Scheme(format, activations=bool(inputs), static=static)))
    cache = bool(config.get("kv_cache_scheme"))
    return Schemes(tuple(targets), frozen=status == "frozen", cache=cache) if targets or cache else None


def format_of(arguments: Mapping[str, Any], fp8_strategies: tuple[str, ...], name: object) -> str:
    kind, bits, strategy = arguments["type"], arguments["num_bits"], arguments.get("strategy") or "tensor"
    fp8 = bits == 8 and strategy in fp8_strategies
    nvfp4 = bits == 4 and strategy == "tensor_group" and arguments["group_size"] == BLOCK
    supported = kind == "float" and arguments.get("symmetric", True) and (fp8 or nvfp4)
    require(supported, f"{name} is quantized to {kind}{bits} by {strategy}: {SUPPORTED}.")
    return "fp8" if fp8 else "nvfp4"


def compressed_tensors_config(targets: Mapping[Scheme, list[str]], ignored: list[str]) -> dict[str, Any]:
    groups = {f"group_{index}": group_config(*group) for index, group in enumerate(targets.items())}
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignored,
        "kv_cache_scheme": None,
    }


def group_config(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    fp8 = scheme.format == "fp8"
    blocks = {"num_bits": 4, "strategy": "tensor_group", "group_size": BLOCK, "scale_dtype": "torch.float8_e4m3fn"}
    weights = {"type": "float", "symmetric": True, "dynamic": False}
    weights |= {"num_bits": 8, "strategy": "channel"} if fp8 else blocks
    inputs = weights | ({"strategy": "token", "dynamic": True} if fp8 else {"dynamic": "local"})
    return {
        "format": "float-quantized" if fp8 else "nvfp4-pack-quantized",
        "targets": targets,
        "weights": weights,
        "input_activations": inputs if scheme.activations else None,
    }
