"""Between checkpoints, which keep each projection apart, and our modules, which fuse them."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.layers.shape import LayerShape


def without_decoder_prefix(key: str) -> str:
    """A target's tensor under our decoder's name for it.

    AutoModel saves without `model.`, and some releases of transformers saved Qwen3.5 with `language_model.` thrice.
    """
    return re.sub(r"^(model\.)?(text_model\.|language_model\.)*", "", key)


def split_projections(state: Mapping[str, Tensor], shape: LayerShape) -> dict[str, Tensor]:
    """A module's tensors under their checkpoint names. The parts are views of the fused tensors."""
    experts = [f"experts.{expert}" for expert in range(shape.experts.count if shape.experts else 0)]
    parts: dict[str, tuple[list[str], list[int] | None]] = {  # without sizes, the parts are equal
        "experts.gate_up_proj": ([f"{expert}.{part}" for expert in experts for part in ("gate_proj", "up_proj")], None),
        "experts.down_proj": ([f"{expert}.down_proj" for expert in experts], None),
        "qkv_proj": (["q_proj", "k_proj", "v_proj"], shape.qkv_sizes),
        "gate_up_proj": (["gate_proj", "up_proj"], None),
        "in_proj": (["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"], shape.in_proj_sizes),
    }
    split: dict[str, Tensor] = {}
    for name, tensor in state.items():
        fused = next((fused for fused in parts if f".{fused}." in name), "")
        names, sizes = parts.get(fused, ([], None))
        if names and (sizes is None or sum(sizes) == len(tensor)):  # a user's own part may have such a name too
            views = tensor.split(sizes or len(tensor) // len(names))
            split |= {name.replace(fused, part): view for part, view in zip(names, views, strict=True)}
        else:
            split[name] = tensor
    return split


def unstack_experts(stored: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Some checkpoints hold a layer's experts in tensors of [E, outputs, inputs]. Each then gets views of its own."""
    tensors = {}
    for key, tensor in stored:
        if not (stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv)?", key)) or tensor.ndim != 3:
            tensors[key] = tensor
            continue
        layer, projections, scales = stacked.groups("")
        parts = projections.split("_")
        for expert, matrix in enumerate(tensor):
            views = zip(parts, matrix.chunk(len(parts)))
            tensors |= {f"{layer}.{expert}.{part}_proj.weight{scales}": view for part, view in views}
    return tensors


@torch.no_grad()
def load_weights(own: Mapping[str, Tensor], shape: LayerShape, tensors: Mapping[str, Tensor], source: object) -> None:
    """Fill a model's `own` tensors from a checkpoint's, none of which may be missing, surplus or of another shape."""
    wanted = split_projections(own, shape)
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
        if tensors[name].dtype.itemsize == 1 and destination.is_floating_point():
            raise SpecdecError(
                f"{source} has {name} in {tensors[name].dtype}: its config.json must say how to scale it."
            )
        destination.copy_(tensors[name])
