"""Between checkpoints, which keep each projection apart, and our modules, which fuse them."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from specdec.errors import SpecdecError
from specdec.layers.shape import LayerShape


def without_decoder_prefix(key: str) -> str:
    """A target's tensor under our decoder's name for it. AutoModel saves without `model.`."""
    return re.sub(r"^(model\.)?(text_model\.|language_model\.)?", "", key)


def split_projections(state: Mapping[str, Tensor], shape: LayerShape) -> dict[str, Tensor]:
    """A module's tensors under their checkpoint names. The parts are views of the fused tensors."""
    parts = {
        "qkv_proj": (["q_proj", "k_proj", "v_proj"], shape.qkv_sizes),
        "gate_up_proj": (["gate_proj", "up_proj"], [shape.intermediate] * 2),
        "in_proj": (["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"], shape.in_proj_sizes),
    }
    split: dict[str, Tensor] = {}
    for name, tensor in state.items():
        if fused := next((fused for fused in parts if f".{fused}." in name), None):
            names, sizes = parts[fused]
            split |= {name.replace(fused, part): view for part, view in zip(names, tensor.split(sizes), strict=True)}
        else:
            split[name] = tensor
    return split


@torch.no_grad()
def load_weights(model: nn.Module, shape: LayerShape, tensors: Mapping[str, Tensor], source: object) -> None:
    """Fill `model` from a checkpoint's tensors, none of which may be missing, surplus or of another shape."""
    wanted = split_projections(dict(model.named_parameters()), shape)
    for fault, names in (("lacks", wanted.keys() - tensors.keys()), ("has surplus", tensors.keys() - wanted.keys())):
        if names:
            raise SpecdecError(
                f"{source} {fault} tensors ({len(names)}, such as {min(names)}): its config.json must describe them."
            )
    for name, destination in wanted.items():
        if tensors[name].shape != destination.shape:
            raise SpecdecError(
                f"{source} has {name} of shape {list(tensors[name].shape)}, but its config.json means "
                f"{list(destination.shape)}: use the config that was saved with these weights."
            )
        if tensors[name].dtype.itemsize == 1:
            raise SpecdecError(
                f"{source} has {name} in {tensors[name].dtype}: its config.json must say how to scale it."
            )
        destination.copy_(tensors[name])
