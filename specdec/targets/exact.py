"""A target on the kernels whose order of summation is fixed, which targets can run on them, and at what cost."""

from copy import copy
from functools import cache
from typing import TypeVar

import torch
from torch import nn

from specdec.layers.attention import Attention
from specdec.layers.delta import GatedDeltaNet
from specdec.layers.linear import Linear
from specdec.layers.mixture import ExpertLinear, Experts, Mixture
from specdec.layers.mlp import MLP
from specdec.layers.norm import RMSNorm
from specdec.ops import nvrtc
from specdec.ops.card import card_of
from specdec.ops.table import Ops, exact_ops, load_ops
from specdec.quant.layers import JoinedLinear, QuantizedLinear, quantized_layers
from specdec.targets.decoder import Decoder, DecoderLayer
from specdec.targets.target import Target

Module = TypeVar("Module", bound=nn.Module)

# These sum only through the ops. Any other layer is refused until it is known to.
EXACT_LAYERS = {Attention, GatedDeltaNet, MLP, Mixture, Experts, RMSNorm}
EXACT_LAYERS |= {Linear, ExpertLinear, QuantizedLinear, JoinedLinear}
EXACT_LAYERS |= {nn.ModuleList, nn.Embedding, nn.Conv1d, nn.RMSNorm, nn.Linear}  # which only hold weights
CHEAP_HEAD_SIZE = 128
LEAST_CHEAP_HIDDEN = 4096  # in a narrower target, attention is more of a step


def why_inexact(decoder: Decoder) -> str | None:
    if decoder.config.why_generic:
        return f"{decoder.config.name} is a generic target, which runs on transformers' layers"
    for name, layer in decoder.named_modules():
        if not isinstance(layer, Decoder | DecoderLayer) and type(layer) not in EXACT_LAYERS:
            return f"{name} ({type(layer).__name__}) has no exact kernels"
    if decoder.ops.backend == "reference":
        return "the backend 'reference', which a CPU and float64 use, leaves the order of its sums to PyTorch"
    return None


def why_costly(target: Target) -> str | None:
    """None for the targets whose exact steps were measured to cost under 5%. What was not measured counts as costly."""
    config = target.config
    if config.is_hybrid or config.shape.experts:
        return "the target is a hybrid or a mixture"
    if target.dtype != torch.bfloat16 or quantized_layers(target.decoder):
        return "the target is not in BF16"
    if config.shape.hidden < LEAST_CHEAP_HIDDEN:
        return f"the target's hidden size is below {LEAST_CHEAP_HIDDEN}"
    if config.shape.head_dim != CHEAP_HEAD_SIZE or any(config.windows):
        return f"the target has sliding windows, or heads of another size than {CHEAP_HEAD_SIZE}"
    if not multiplies_in_cuda(target.decoder.ops, target.device):
        return "the products are not those of our CUDA kernel for Hopper"
    return None


def multiplies_in_cuda(ops: Ops, device: torch.device) -> bool:
    """Whether the products run on our kernel for Hopper, which the backends `auto` and `cuda` allow."""
    return ops.backend != "reference" and has_cuda_products(device) and ops.linear is load_ops("cuda").linear


@cache
def has_cuda_products(device: torch.device) -> bool:
    return nvrtc.why_unavailable(device) is None and card_of(device).is_hopper


def exact_target(target: Target) -> Target:
    """It shares the weights. The original stays as it is, for drafters and for other engines."""
    return Target(with_ops(target.decoder, exact_ops(target.decoder.ops)), target.frontend, target.vision)


def with_ops(module: Module, ops: Ops) -> Module:
    twin = copy(module)
    twin._modules = {name: with_ops(child, ops) for name, child in module._modules.items() if child is not None}
    if isinstance(twin, Linear):
        twin.multiply, twin.packed = ops.linear, None
    if hasattr(twin, "ops"):
        vars(twin)["ops"] = ops
    return twin
