"""A compressed-tensors checkpoint: the original's files, with some of its weights replaced."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.layers.fusion import split_projections, without_decoder_prefix
from specdec.layers.shape import LayerShape
from specdec.ops.formats import Quantized
from specdec.quant.layers import HEAD, RoundedLayer
from specdec.quant.schemes import Scheme, compressed_tensors_config
from specdec.storage.files import read_json, write_json
from specdec.storage.tensors import write_tensors

# Loaders give the decoder different names. This fits them all, and neither a vision tower nor Qwen3.5's `mtp`.
DECODER = r"re:(.*\.)?(model|text_model|language_model)\."


def write_checkpoint(
    tensors: dict[str, Tensor], shape: LayerShape, layers: Mapping[str, RoundedLayer], folder: Path
) -> None:
    """`folder` holds the original's small files already. Those of `tensors` that are replaced are taken out of it."""
    config = read_json(folder / "config.json")
    in_layers = (key for key in tensors if without_decoder_prefix(key).startswith("layers."))
    prefix = next(in_layers, "").partition("layers.")[0]
    if HEAD in layers:  # the embeddings stay as they are, so the two can no longer be one tensor
        head = tensors.pop(f"{HEAD}.weight", None)
        if head is not None:
            tensors.setdefault(f"{prefix}embed_tokens.weight", head)
        for section in (config, config.get("text_config", config)):
            section["tie_word_embeddings"] = False

    targets: dict[Scheme, list[str]] = defaultdict(list)
    written: dict[str, Tensor] = {}
    for name, layer in layers.items():
        start, scheme = 0, Scheme(layer.matrix.format, activations=layer.inputs is not None)
        for key, rows in split_projections({f"{name}.weight": layer.matrix.row_scales}, shape).items():
            part = key.removesuffix(".weight")
            stored = part if name == HEAD else prefix + part
            tensors.pop(f"{stored}.weight", None)
            part_tensors = layer_tensors(RoundedLayer(layer.matrix[start : start + len(rows)], layer.inputs))
            written |= {f"{stored}.{field}": tensor.cpu().clone() for field, tensor in part_tensors.items()}
            targets[scheme].append(target_of(part))
            start += len(rows)

    plain = {key.removesuffix(".weight") for key, x in tensors.items() if key.endswith(".weight") and x.ndim == 2}
    ignored = sorted(plain | {HEAD} - layers.keys())
    distinct = {scheme: list(dict.fromkeys(patterns)) for scheme, patterns in targets.items()}
    write_tensors(folder / "model.safetensors", tensors | written)
    write_json(folder / "config.json", config | {"quantization_config": compressed_tensors_config(distinct, ignored)})


def target_of(layer: str) -> str:
    """One pattern serves all of a layer's experts: a loader tries each pattern on each of tens of thousands."""
    pattern = re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(layer))
    return rf"re:(.*\.)?{HEAD}$" if layer == HEAD else f"{DECODER}{pattern}$"


def layer_tensors(layer: RoundedLayer) -> dict[str, Tensor]:
    matrix = layer.matrix
    if matrix.block_scales is None:
        return {"weight": matrix.codes, "weight_scale": matrix.row_scales[:, None]}
    tensors = {"weight_packed": matrix.codes, "weight_scale": matrix.block_scales}
    tensors["weight_global_scale"] = matrix.row_scales[:1].reciprocal()
    if layer.inputs is not None and layer.inputs.scale is not None:
        tensors["input_global_scale"] = layer.inputs.scale.reciprocal()
    return tensors


def write_matrix(path: Path, matrix: Quantized) -> None:
    """One layer of an unfinished run, exactly as it is held in memory."""
    write_tensors(path, {name: x.cpu() for name, x in vars(matrix).items() if isinstance(x, Tensor)})


def read_matrix(path: Path, device: torch.device, dtype: torch.dtype) -> Quantized:
    try:
        tensors = load_file(path, str(device))
    except (OSError, SafetensorError):
        raise SpecdecError(f"{path} is damaged: delete it, and run the command again.") from None
    return Quantized(tensors["codes"], tensors["row_scales"], tensors.get("block_scales"), dtype)
