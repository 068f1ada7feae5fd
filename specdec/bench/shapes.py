"""Models with random weights, for benchmarks. A shape is a folder with a target's config.json and a drafter.json."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.config import DFLASH2_KEYS, DFlashConfig
from specdec.drafters.dflash.model import DFlashModel
from specdec.errors import require
from specdec.hardware import free_bytes
from specdec.layers.fusion import split_projections
from specdec.layers.linear import prepack
from specdec.ops.table import choose_ops
from specdec.storage.files import read_json
from specdec.targets.config import TargetConfig, read_target_config
from specdec.targets.frontend import Frontend
from specdec.targets.target import Target, empty_decoder

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("shipped")
LEAST_ROOM = 1.5  # times the weights, for their packed or rounded copies and the drafter


def shape_folder(shape: str) -> Path:
    shipped = {folder.name: folder for folder in SHIPPED.iterdir()}
    require(
        shape in shipped or Path(shape).is_dir(), f"There is no shape {shape}: use {', '.join(shipped)} or a folder."
    )
    return shipped.get(shape, Path(shape))


def random_target(shape: str, device: torch.device, dtype: torch.dtype, backend: str = "auto") -> Target:
    config = read_target_config(shape_folder(shape))
    if config.why_generic:
        log.warning("What is timed is a dense Llama with the sizes of %s, since %s", shape, config.why_generic)
    ops = choose_ops(backend, device, dtype)
    if device.type == "cuda":
        check_room(shape, empty_decoder(config, ops, torch.device("meta"), dtype), device)
    decoder = empty_decoder(config, ops, device, dtype)
    if config.tied_head:
        decoder.lm_head.weight = decoder.embed_tokens.weight
    if device.type == "cpu":  # whose memory is taken only when written, and whose lack kills the process without a word
        check_room(shape, decoder, device)
    decoder.load(split_projections(calmed(randomize(weights_of(decoder)), config), config.shape))
    # With one sign throughout, a tied head would find the last token's embedding in the state, and repeat it for ever.
    decoder.norm.weight.data *= 2 * torch.randint_like(decoder.norm.weight, 2) - 1
    prepack(decoder, decoder.ops)
    return Target(decoder, Frontend(config), None)


def check_room(shape: str, model: nn.Module, device: torch.device) -> None:
    room, other = (LEAST_ROOM, "a GPU") if device.type == "cpu" else (1, "a larger GPU")
    needed, free = room * sum(weight.nbytes for weight in model.parameters()), free_bytes(device)
    require(
        needed <= free,
        f"The shape {shape} needs about {needed / 2**30:.0f} GiB of memory, and {free / 2**30:.0f} are free: "
        f"use {other}, or give standard.shape= a smaller one.",
    )


def drafter_config(shape: str, kind: str = "dflash2") -> DFlashConfig:
    path = shape_folder(shape) / "drafter.json"
    config = DFlashConfig.from_json(read_json(path), path)
    require(config.is_dflash2 or kind == "dflash", f"{path} is no DFlash2: add {', '.join(DFLASH2_KEYS)}.")
    if kind == "dflash":
        return replace(config, conv_kernel_size=0, conv_group_size=0, selector_rank=0, selector_top_k=0)
    return config


def random_drafter(shape: str, kind: str, device: torch.device, dtype: torch.dtype) -> DFlashCheckpoint:
    config = drafter_config(shape, kind)
    with torch.device("meta"):
        model = DFlashModel(config)
    tensors = split_projections(randomize(weights_of(model.to(dtype).to_empty(device=device))), config.shape)
    return DFlashCheckpoint(config, {name: tensor.cpu() for name, tensor in tensors.items()})


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.data for name, weight in model.named_parameters()}


def randomize(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of a size that keeps activations near 1: a GPU runs faster on zeros, and on NaN."""
    for tensor in filter(torch.is_floating_point, tensors.values()):
        tensor.uniform_(0.5, 1) if tensor.ndim == 1 else tensor.normal_(0, tensor.shape[-1] ** -0.5)
    return tensors


def calmed(tensors: dict[str, Tensor], config: TargetConfig) -> dict[str, Tensor]:
    """All layers together add about as much as the embedding, and recurrent states last for tens of tokens.

    Deep random models are otherwise chaotic: rounding moves their logits as far as a fault would.
    """
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensor *= (2 * config.layers * config.shape.hidden) ** -0.5
        elif name.endswith("A_log"):
            tensor.uniform_(-6, -1)
    return tensors
