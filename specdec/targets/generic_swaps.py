"""Our ops in place of transformers' products, norms and rotations, which would launch some fifty kernels a layer.

A swap gives one module another `forward`. Its class and its weights stay, so other models of the family are untouched.
None refers to its module strongly, so that dropping a target frees its memory at once.
"""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType

import torch
from torch import Tensor, nn

from specdec.ops.precision import widen
from specdec.ops.table import Ops, load_ops

ROTATION = "apply_rotary_pos_emb"  # what every family calls its function
PROBE_SIZES = (1e-4, 1.0, 1e4)  # small enough to show an epsilon, and large enough to show a clamp
PROBE_TOLERANCE = 1e-4


def swap_in(model: nn.Module, ops: Ops) -> None:
    swap_out(model)
    for module in model.modules():
        for stand_in in (product_for, norm_for, attention_for, angles_for):
            if forward := stand_in(module, ops):
                module.forward = forward


def swap_out(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("forward", None)


def product_for(module: nn.Module, ops: Ops) -> Callable | None:
    return partial(multiply, ops, module.weight, module.bias) if type(module) is nn.Linear else None


def multiply(ops: Ops, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return ops.linear(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))


def norm_for(module: nn.Module, ops: Ops) -> Callable | None:
    """For a module that proves to be an RMS norm, whether it stores its gain or, as in Gemma, 1 less."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if "RMSNorm" not in type(module).__name__ or weight is None or weight.ndim != 1 or eps is None:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    x = probe(len(weight), device=weight.device)
    if module(x.to(weight.dtype)).dtype != weight.dtype:
        return None
    for gain in (weight, 1 + widen(weight)):
        if same(normalize(load_ops("reference"), gain, eps, x), module(x)):
            return partial(normalize, ops, gain, eps)
    return None


def normalize(ops: Ops, gain: Tensor, eps: float, x: Tensor) -> Tensor:
    return ops.add_norm(x.reshape(-1, x.shape[-1]), None, gain, eps)[0].view(x.shape)


def attention_for(module: nn.Module, ops: Ops) -> Callable | None:
    """The module's own code, in which the name of its family's rotation means ours, if the two prove to agree."""
    code = inspect.unwrap(type(module).forward)  # later releases wrap it, to take an argument by its old name too
    if ROTATION not in code.__code__.co_names or not turns_halves(theirs := code.__globals__[ROTATION]):
        return None
    names = code.__globals__ | {ROTATION: partial(rotate, ops, theirs)}
    forward = FunctionType(code.__code__, names, code.__name__, code.__defaults__, code.__closure__)
    forward.__kwdefaults__ = code.__kwdefaults__
    return partial(forward, weakref.proxy(module))


def turns_halves(theirs: Callable) -> bool:
    """Some families pair neighbouring channels, and some take other arguments."""
    q, k, angles = probe(4, 8).transpose(1, 2), probe(2, 8).transpose(1, 2), probe(4).repeat(1, 1, 2)
    arguments = q, k, angles.cos(), angles.sin()
    try:
        expected = theirs(*arguments)
    except (TypeError, RuntimeError, IndexError, ValueError, AttributeError):
        return False
    return all(map(same, rotate(load_ops("reference"), theirs, *arguments), expected))


def rotate(
    ops: Ops, theirs: Callable, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: object, **named: object
) -> tuple[Tensor, Tensor]:
    """q, k: [1, heads, N, D]; cos, sin: [1, N, turned channels], with each angle in both halves."""
    if more or named:  # which the probe has not tried
        return theirs(q, k, cos, sin, *more, **named)
    q, k, half = q[0].transpose(0, 1), k[0].transpose(0, 1), cos.shape[-1] // 2
    rotation = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
    # The op writes to a cache. The family may yet change the keys, so they go to one that holds only these.
    keys, unused = k.new_empty(2, *k.shape)
    q = ops.rope_write(q, k, k, rotation, None, None, 0.0, keys, unused, torch.arange(len(k), device=k.device))
    return q.transpose(0, 1)[None], keys.transpose(0, 1)[None]


def angles_for(module: nn.Module, ops: Ops) -> Callable | None:
    """Without transformers' wrapper, which reads the positions to see if they pass a length that ours never do."""
    kinds = str(getattr(module, "rope_type", ""))  # one, or one for each kind of layer
    if "Rotary" not in type(module).__name__ or not ("dynamic" in kinds or "longrope" in kinds):
        return None
    return partial(inspect.unwrap(type(module).forward), weakref.proxy(module))


def probe(*shape: int, device: torch.device | str = "cpu") -> Tensor:
    """[1, a token of each size, *shape]"""
    draws = torch.randn(*shape, len(PROBE_SIZES), generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return (draws * torch.tensor(PROBE_SIZES)).movedim(-1, 0)[None].contiguous().to(device)


def same(ours: Tensor, theirs: Tensor) -> bool:
    alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return alike and bool(((ours - theirs).norm(dim=-1) <= PROBE_TOLERANCE * theirs.norm(dim=-1)).all())
