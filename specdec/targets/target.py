"""A target with its weights loaded."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from specdec.hardware import choose_device, choose_dtype
from specdec.layers.fusion import without_decoder_prefix
from specdec.layers.linear import Linear, prepack
from specdec.ops.table import Ops, choose_ops
from specdec.quant.layers import Execution, describe
from specdec.quant.reading import Reader
from specdec.targets.config import TargetConfig, read_target_config
from specdec.targets.decoder import Decoder
from specdec.targets.fit import require_room
from specdec.targets.frontend import Frontend
from specdec.targets.generic_loading import load_generic
from specdec.targets.vision import VisionTower
from specdec.targets.weights import read_weights

log = logging.getLogger(__name__)

DECODER_PARTS = ("embed_tokens.", "layers.", "norm.", "lm_head.")
VISION_PREFIXES = ("vision_model.", "connector.", "visual.")


@dataclass
class Target:
    decoder: Decoder
    frontend: Frontend
    vision: VisionTower | None

    @property
    def config(self) -> TargetConfig:
        return self.decoder.config

    @property
    def device(self) -> torch.device:
        return self.decoder.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.embed_tokens.weight.dtype


def load_target(
    name: str | Path | Frontend,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    execution: Execution | None = None,
) -> Target:
    """`name` is a hub id, a folder, or the frontend that was already read from one."""
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    ops = choose_ops(backend, device, dtype)
    frontend = name if isinstance(name, Frontend) else Frontend(read_target_config(name))
    config = frontend.config
    require_room(config, device, dtype)
    if config.why_generic:
        generic = load_generic(config, ops, device, dtype)
        generic.execution = execution or Execution()
        return Target(generic, frontend, None)

    tensors, vision_tensors, layers_prefix = partition_tensors(read_weights(config, dtype), config.name)
    schemes = config.quantization
    reader = None if schemes is None else Reader(tensors, schemes, layers_prefix, config.name, device, dtype)
    decoder = empty_decoder(config, ops, device, dtype, execution, reader)
    if config.tied_head and "embed_tokens.weight" not in tensors and "lm_head.weight" in tensors:
        tensors["embed_tokens.weight"] = tensors.pop("lm_head.weight")  # either name may be the one that was saved
    if config.tied_head and "lm_head.weight" not in tensors and isinstance(decoder.lm_head, Linear):
        decoder.lm_head.weight = decoder.embed_tokens.weight
    decoder.load(tensors)
    prepack(decoder, ops)
    if config.image_family and config.reads_images:
        return Target(decoder, frontend, config.image_family.tower(frontend, vision_tensors, ops, device, dtype))
    return Target(decoder, frontend, None)


def empty_decoder(
    config: TargetConfig,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    execution: Execution | None = None,
    reader: Reader | None = None,
) -> Decoder:
    with torch.device("meta"):
        decoder = config.family.decoder(config, ops)
    decoder.execution = execution or Execution()
    if reader is not None:  # before any memory is taken for the plain weights of these layers
        reader.install(decoder, config.shape, ops, decoder.execution)
        log.info("%s runs with %s", config.name, describe(decoder) or "no quantized layer")
    return decoder.to(dtype).to_empty(device=device).requires_grad_(False)


def partition_tensors(stored: dict[str, Tensor], name: str) -> tuple[dict[str, Tensor], dict[str, Tensor], str]:
    """The decoder's and the vision tower's under our names, and what came before `layers` in the stored ones."""
    tensors, vision_tensors, layers_prefix, unused = {}, {}, "", []
    for key, tensor in stored.items():
        unprefixed = without_decoder_prefix(key)
        if unprefixed.startswith(VISION_PREFIXES):
            vision_tensors[unprefixed] = tensor
        elif key.startswith("mtp.") or "rotary_emb." in key:
            continue  # Qwen3.5's own drafting head, and the angles of older checkpoints, which follow from the config
        elif unprefixed.startswith(DECODER_PARTS):
            tensors[unprefixed], layers_prefix = tensor, key.removesuffix(unprefixed) or layers_prefix
        else:
            unused.append(key)
    if unused:  # a value head, say, which transformers leaves out too
        log.warning(
            "%s has tensors outside the language model, which are not used (%d, such as %s)",
            name,
            len(unused),
            min(unused),
        )
    return tensors, vision_tensors, layers_prefix
