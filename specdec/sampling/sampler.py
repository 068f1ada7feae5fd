"""The target's choice of token at every place in a window.

A token is the argmax of the controlled logits plus Gumbel noise that is fixed by the seed and the token's index.
That is an exact draw, and it does not depend on what was drafted: verification keeps a draft if it equals the
draw. A drafter adds the same noise to its own scores, and so tends to land on the same token.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.hardware import upload
from specdec.ops.batch import Window, lineage
from specdec.ops.precision import widen
from specdec.ops.table import Ops
from specdec.sampling.params import SamplingParams
from specdec.sampling.rules import RuleTables

SEED_RANGE = 2**63


class Mode(NamedTuple):
    """The costly controls that some request in a batch uses. Each mode has its own CUDA graph."""

    penalize: bool = False
    truncate: bool = False
    logprobs: bool = False
    hinted: bool = False

    @classmethod
    def serving(cls, modes: Iterable["Mode"]) -> "Mode":
        return cls(*map(any, zip(*modes, strict=True)))


class Sampler:
    """Holds every slot's controls on the device."""

    def __init__(self, slots: int, device: torch.device, ops: Ops, rules: RuleTables | None = None) -> None:
        self.ops, self.rules = ops, rules
        self.integers = torch.zeros(3, slots, dtype=torch.int64, device=device)
        self.seeds, self.top_k, self.prompt_lengths = self.integers
        self.floats = torch.zeros(6, slots, dtype=torch.float32, device=device)
        self.temperature, self.top_p, self.min_p, self.repetition, self.frequency, self.presence = self.floats
        self.top_p += 1
        self.repetition += 1

    def admit(self, slots: Tensor, params: Sequence[SamplingParams], prompt_lengths: Sequence[int]) -> None:
        seeds = [secrets.randbelow(SEED_RANGE) if p.seed is None else int(p.seed) % SEED_RANGE for p in params]
        top_k = [min(p.top_k, SEED_RANGE - 1) for p in params]
        self.integers[:, slots] = upload([seeds, top_k, prompt_lengths], slots.device)
        floats = [
            [p.temperature, p.top_p, p.min_p, p.repetition_penalty, p.frequency_penalty, p.presence_penalty]
            for p in params
        ]
        self.floats[:, slots] = upload(floats, slots.device, torch.float32).T

    def pick(self, logits: Tensor, window: Window, tokens: Tensor, mode: Mode) -> Tensor:
        """The token [R, T] that follows each of the window's, from logits [R * T, V].

        tokens: [slots, L], every slot's sequence up to its window.
        """
        slots, temperature, seeds, indices = window.draws
        if self.rules is not None:
            logits = self.rules.in_window(logits, window, tokens, self.prompt_lengths)
        if mode.penalize:
            logits = self.penalized(logits.unflatten(0, window.tokens.shape), window, tokens)
        cutoff = None  # the lowest logit [R * T] that top_k, top_p and min_p let through, with any that tie with it
        if mode.truncate:
            cutoff = self.ops.cutoff(logits, temperature, self.top_k[slots], self.top_p[slots], self.min_p[slots])
        return self.ops.pick(logits, temperature, seeds, indices, cutoff).view_as(window.tokens)

    def penalized(self, logits: Tensor, window: Window, tokens: Tensor) -> Tensor:
        """Each place counts the drafts before it, as plain decoding would have had it emitted them."""
        slots, anchor_at = window.batch.slots, window.batch.starts[:, None]
        logits, history = widen(logits), tokens[slots]
        at = torch.arange(history.shape[1], device=history.device)
        in_prompt = at < self.prompt_lengths[slots, None]
        in_output = ~in_prompt & (at <= anchor_at)
        empty = torch.zeros_like(logits[:, 0])
        prompted = empty.scatter_add(1, history, in_prompt.to(empty.dtype))[:, None] > 0

        counts = torch.zeros_like(logits).scatter_(2, window.tokens[..., None], 1.0)  # [R, T, V]
        counts[:, 0] = empty.scatter_add(1, history, in_output.to(empty.dtype))
        ancestors = window.batch.ancestors
        counts = counts.cumsum(dim=1) if ancestors is None else lineage(ancestors).to(counts.dtype) @ counts

        repetition, frequency, presence = self.floats[3:, slots, None, None]
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(prompted | (counts > 0), repeated, logits)
        return (logits - frequency * counts - presence * (counts > 0)).flatten(0, 1)
