import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.formats import FP8, round_fp8
from specdec.ops.precision import widen


def rotate(x: Tensor, rotation: Tensor, norm: Tensor | None, eps: float) -> Tensor:
    """RMS-norm each head of x [N, heads, D] by `norm` [D], if given, then turn its first `turned` channels.

    rotation: [N, turned], cosines then sines. Channel i pairs with channel i + turned / 2.
    """
    wide = widen(x)
    if norm is not None:
        wide = F.rms_norm(wide, norm.shape, norm.to(wide.dtype), eps)
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = wide.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


def store(cache: Tensor, cells: Tensor, x: Tensor) -> None:
    """x [N, kv heads, D] into `cells` [N]. FP8 has no scale here, and takes what is too large for it as its largest."""
    if cache.dtype == FP8:  # for which PyTorch has no index_copy_
        cache, x = cache.view(torch.uint8), round_fp8(x).view(torch.uint8)
    cache.index_copy_(0, cells, x.to(cache.dtype))


def rope_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    keys: Tensor,
    values: Tensor,
    cells: Tensor,
) -> Tensor:
    """Rotate q and k, store k and v at `cells` [N] of `keys` and `values` [cells, kv heads, D], and return q.

    q, k, v: [N, heads, D], often views into one projection. q has no heads when only context is stored.
    """
    store(keys, cells, rotate(widen(k), rotation, k_norm, eps))  # wide, so that it is rounded only once
    store(values, cells, v)
    return rotate(q, rotation, q_norm, eps)
