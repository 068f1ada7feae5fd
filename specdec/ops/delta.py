"""The gated delta rule, and what its ops share. Per value head, with a state S of [K, V], each token does

S <- exp(g) S;   u = beta (v - S'k);   S <- S + k u';   o = S'q
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.precision import widen

NORM_EPS = 1e-6  # under the root of the L2 norms of q and k
FLUSH_AFTER = 16  # a verify pass that finds more committed entries than this folds them into the checkpoint
MAX_WINDOW = 32


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int  # value head h uses key head h // group
    key_dim: int
    value_dim: int
    taps: int = 4  # of the convolution

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of q, k and v side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class DeltaInputs(NamedTuple):
    """One layer's projections of N tokens as they come: the ops apply the norms and gates. Rows may be strided."""

    shape: DeltaShape
    qkv: Tensor  # [N, channels] all of q, then of k, then of v; convolved, unless the op is given a `Convolution`
    a: Tensor  # [N, value heads] in the type of qkv; g = -exp(a_log) * softplus(a + dt_bias)
    b: Tensor  # [N, value heads] in the type of qkv; beta = sigmoid(b)
    a_log: Tensor  # [value heads] in any float type; float32 saves the CUDA kernel a launch
    dt_bias: Tensor  # [value heads] likewise

    def heads(self) -> tuple[Tensor, Tensor, Tensor]:
        """Views of q and k [N, key heads, K], and of v [N, value heads, V]."""
        shape, keys = self.shape, self.shape.key_heads * self.shape.key_dim
        q, k, v = self.qkv.split([keys, keys, shape.value_heads * shape.value_dim], dim=1)
        return (
            q.unflatten(1, (-1, shape.key_dim)),
            k.unflatten(1, (-1, shape.key_dim)),
            v.unflatten(1, (-1, shape.value_dim)),
        )

    def gates(self) -> tuple[Tensor, Tensor]:
        """g and beta [N, value heads], in float32 or wider."""
        a = widen(self.a)
        return -self.a_log.to(a.dtype).exp() * F.softplus(a + self.dt_bias.to(a.dtype)), widen(self.b).sigmoid()

    def terms(self) -> list[Tensor]:
        """The rule's q, k, v, g and beta, each [N, value heads, D] in float32 or wider. D is 1 for the gates."""
        q, k, v = map(widen, self.heads())
        q, k = q * inverse_norm(q) * self.shape.key_dim**-0.5, k * inverse_norm(k)
        per_value_head = [x.repeat_interleave(self.shape.group, dim=1) for x in (q, k)]
        return [*per_value_head, v, *(gate[..., None] for gate in self.gates())]


class Convolution(NamedTuple):
    """The arguments of `causal_conv`, for an op that is given qkv from before it."""

    weight: Tensor  # [channels, taps]
    history: Tensor  # [slots, taps - 1 + window, channels]


def inverse_norm(x: Tensor) -> Tensor:
    return torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS)


def chain_mask(width: int, device: torch.device) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool, device=device).tril()


def solve_window(
    state: Tensor, mask: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The rule for T tokens at once, from state [..., K, V]. The terms are [..., T, D].

    mask[..., t, s] says that s is t or comes before it. Returns o, u, and the sums of g up to each token.
    """
    totals = mask.to(g.dtype) @ g
    decay = (totals - totals.mT).masked_fill(~mask, -torch.inf).exp()
    surprise = beta * (v - totals.exp() * (k @ state))
    u = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), surprise, upper=False, unitriangular=True)
    return totals.exp() * (q @ state) + (decay * (q @ k.mT)) @ u, u, totals


def ring_size(window: int) -> int:
    """Room for the most committed entries and a window, so that no launch overwrites an entry that it reads."""
    return FLUSH_AFTER + 2 * window


class Ring(NamedTuple):
    """ReplaySSM's storage for one layer: a checkpoint of the state, and a ring of what each token has added since.

    All tensors are contiguous. The token at index i of its sequence has entry i % size.
    With entries j from `folded` up to a sequence's length, n being the last, the state is
    exp(totals[n]) checkpoint + sum over j of exp(totals[n] - totals[j]) keys[j] updates[j]'.
    Other entries may hold anything, NaN included.
    """

    checkpoint: Tensor  # [slots, value heads, K, V] float32 or wider, and never rounded
    keys: Tensor  # [slots, key heads, size, K] k before its norm, which its own type therefore holds exactly
    updates: Tensor  # [slots, value heads, size, V] u over the norm of k
    totals: Tensor  # [slots, value heads, size] the sum of g since the checkpoint, in the checkpoint's type
    folded: Tensor  # [slots] int64, the tokens that the checkpoint holds; one tensor serves every layer

    @property
    def size(self) -> int:
        return self.totals.shape[2]

    @property
    def window(self) -> int:
        """The widest that fits."""
        return (self.size - FLUSH_AFTER) // 2
