"""Which layers get more bits. Each starts in its narrowest format, and the most KL saved per byte is bought first."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Option(NamedTuple):
    format: str
    bytes: int
    kl: float  # with only this layer quantized


class Upgrade(NamedTuple):
    layer: str
    old: Option
    new: Option

    @property
    def kl_saved_per_byte(self) -> float:
        return (self.old.kl - self.new.kl) / (self.new.bytes - self.old.bytes)


Options = Mapping[str, Sequence[Option]]  # by layer, the fewest bytes first
Choice = dict[str, Option]


def total_bytes(choice: Choice) -> int:
    return sum(option.bytes for option in choice.values())


def formats_of(choice: Choice) -> dict[str, str]:
    return {layer: option.format for layer, option in choice.items()}


def best_upgrades(options: Options) -> list[Upgrade]:
    """Along each layer's lower convex hull, so that its later upgrades never save more per byte than its earlier."""
    upgrades = []
    for layer, candidates in options.items():
        current = candidates[0]
        while wider := [Upgrade(layer, current, option) for option in candidates if option.bytes > current.bytes]:
            upgrades.append(max(wider, key=lambda upgrade: upgrade.kl_saved_per_byte))
            current = upgrades[-1].new
    return sorted(upgrades, key=lambda upgrade: -upgrade.kl_saved_per_byte)


def random_upgrades(options: Options, seed: int) -> list[Upgrade]:
    """No layer takes its second before all have had their first: a fair rival, which wastes no bytes on BF16."""
    layers = random.Random(seed).sample(list(options), len(options))
    levels = range(max(map(len, options.values())) - 1)
    return [
        Upgrade(name, *options[name][at : at + 2]) for at in levels for name in layers if at + 1 < len(options[name])
    ]


def spend(options: Options, upgrades: Sequence[Upgrade], budget: float = float("inf")) -> Choice:
    """Take the upgrades in order, passing over those that would exceed `budget` bytes in all."""
    choice = {layer: candidates[0] for layer, candidates in options.items()}
    left = budget - total_bytes(choice)
    for layer, old, new in upgrades:
        if choice[layer] == old and new.bytes - old.bytes <= left:
            choice[layer], left = new, left - (new.bytes - old.bytes)
    return choice
