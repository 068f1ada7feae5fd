"""Forced acceptance, for timing a step with random weights. Its output is not the target's, so only `bench` has it."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from specdec.targets.target import Target

DRAWS = 4099  # a prime, so that requests and steps do not fall into one cycle


def with_forced_acceptance(target: Target, fewest: int, most: int) -> Target:
    """The same weights, but a step keeps from `fewest` to `most` tokens, drawn evenly per request and step.

    Only the drafts that `accept` compares are replaced, after the drafter and the target have done all their work.
    """
    ops, draws = target.decoder.ops, torch.randint(fewest, most + 1, (DRAWS,), device=target.device)

    def accept(window: Tensor, picked: Tensor, slots: Tensor, tokens: Tensor, lengths: Tensor, *rest: Tensor) -> Tensor:
        kept = draws[lengths[slots].add(slots, alpha=1021) % DRAWS]
        wrong = torch.arange(window.shape[1], device=window.device) >= kept[:, None]
        return ops.accept(picked.roll(1, dims=1) + wrong, picked, slots, tokens, lengths, *rest)

    decoder = copy(target.decoder)
    decoder.ops = replace(ops, accept=accept)
    return replace(target, decoder=decoder)
