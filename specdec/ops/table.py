"""The one table of ops. Each has a PyTorch reference, which is also the CPU path, and a Triton kernel.

The backend `cuda` is Triton's table with CUDA kernels for the ops in `CUDA_FOLDERS`. The products' are for Hopper.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.ops import nvrtc
from specdec.ops.batch import Window
from specdec.ops.card import OLDEST, card_of
from specdec.ops.formats import Activations
from specdec.ops.routing import Routing
from specdec.ops.tree import Path, Tree

log = logging.getLogger(__name__)

MODULES = {"reference": "reference", "triton": "kernel", "cuda": "kernel"}
CUDA_FOLDERS = {  # whose cuda.py has the op
    "gated_linear": "linear",
    "linear": "linear",
    "quantized_linear": "linear",
    "replay_verify": "replay_verify",
    "vision_linear": "vision_linear",
}


@dataclass(frozen=True)
class Ops:
    backend: str
    accept: Callable[..., Tensor]
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    attention: Callable[..., Tensor]
    causal_conv: Callable[..., Tensor]
    compact_pages: Callable[..., None]
    compact_rings: Callable[..., None]
    cross_entropy: Callable[..., Tensor]
    cutoff: Callable[..., Tensor]
    delta_prefill: Callable[..., tuple[Tensor, Tensor]]
    expert_linear: Callable[..., Tensor]
    extend_beam: Callable[..., tuple[Tensor, Tensor]]
    gated_linear: Callable[..., Activations]
    gated_norm: Callable[..., Tensor]
    grow_tree: Callable[..., Tree]
    join_features: Callable[..., Tensor]
    kl: Callable[..., tuple[Tensor, Tensor]]
    layer_norm: Callable[..., Tensor]
    linear: Callable[..., Tensor]
    local_conv: Callable[..., Tensor]
    look_back: Callable[..., tuple[Tensor, Tensor]]
    lookup: Callable[..., tuple[Tensor, Tensor]]
    mix_experts: Callable[..., Tensor]
    pick: Callable[..., Tensor]
    prune_tree: Callable[..., Tree]
    quantize: Callable[..., Activations]
    quantized_linear: Callable[..., Tensor]
    recycle: Callable[..., tuple[Tensor, Tensor, Tensor]]
    replay_commit: Callable[..., None]
    replay_verify: Callable[..., Tensor]
    rope_write: Callable[..., Tensor]
    rotation: Callable[..., Tensor]
    route: Callable[..., Routing]
    selector_walk: Callable[..., tuple[Tensor, Tensor, Tensor]]
    silu_mul: Callable[..., Tensor]
    snapshot_verify: Callable[..., Tensor]
    top_k: Callable[..., tuple[Tensor, Tensor]]
    tree_path: Callable[..., Path]
    vision_attention: Callable[..., Tensor]
    vision_linear: Callable[..., Tensor]
    window: Callable[..., Window]


@cache
def load_ops(backend: str) -> Ops:
    names = [field.name for field in fields(Ops)[1:]]
    modules = [import_module(f"specdec.ops.{name}.{MODULES[backend]}") for name in names]
    ops = Ops(backend, *(getattr(module, name) for module, name in zip(modules, names, strict=True)))
    if backend != "cuda":
        return ops
    own = {name: getattr(import_module(f"specdec.ops.{folder}.cuda"), name) for name, folder in CUDA_FOLDERS.items()}
    return replace(ops, **own)


def exact_ops(ops: Ops) -> Ops:
    """A table of kernels in which no token's sums depend on the rest of its pass. Most ops are so already."""
    attention, scan = (import_module(f"specdec.ops.{name}.exact") for name in ("attention", "replay_verify"))
    return replace(
        ops,
        attention=attention.attention,
        # Its order follows the logits' type, which another request's penalty would otherwise widen.
        cutoff=lambda logits, *controls: ops.cutoff(logits.float(), *controls),
        gated_linear=partial(ops.gated_linear, exact=True),
        linear=partial(ops.linear, exact=True),
        quantized_linear=partial(ops.quantized_linear, exact=True),
        replay_verify=scan.replay_verify,
    )


def choose_ops(backend: str, device: torch.device, dtype: torch.dtype) -> Ops:
    """The table for `backend`.

    On a GPU, float64 aside, `auto` is Triton with the CUDA kernels wherever they serve. Elsewhere it is the references.
    """
    automatic = backend == "auto"
    if automatic:
        backend = "triton" if device.type == "cuda" and dtype != torch.float64 else "reference"
    if backend not in MODULES:
        raise SpecdecError(f"Unknown backend {backend!r}: use auto, reference, triton or cuda.")
    if backend == "cuda" and (reason := nvrtc.why_unavailable(device)):
        raise SpecdecError(f"The backend 'cuda' is not available, since {reason}: use 'auto'.")
    if backend != "reference":
        if find_spec("triton") is None:
            raise SpecdecError("Triton is not installed: pip install triton, or use the backend 'reference'.")
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise SpecdecError("The backend 'triton' needs a GPU: use 'reference' on this machine.")
        if (capability := card_of(device).capability) < OLDEST:
            raise SpecdecError(
                f"The kernels need a GPU of sm_{OLDEST} (Ampere) or later, and this one is sm_{capability}: "
                "use target.backend=reference, or device=cpu."
            )
        if dtype == torch.float64:
            raise SpecdecError(f"The backend {backend!r} has no float64: use float32, or the backend 'reference'.")
    log.info("Using %s ops on %s in %s", backend, device, str(dtype).removeprefix("torch."))
    if automatic and backend == "triton":
        verify = import_module("specdec.ops.replay_verify.cuda").replay_verify_or_triton
        return replace(load_ops("cuda"), backend=backend, replay_verify=verify)
    return load_ops(backend)
