"""Packs examples end to end, and draws anchors among their responses. Every batch has the same shapes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.trainable import PAST_THE_END, TrainingBatch
from specdec.hardware import upload, upload_together
from specdec.training.examples import Example, Examples

TOKEN_MULTIPLE = 128


def pack(
    examples: list[Example], picks: np.ndarray, block_size: int, device: torch.device, pad_to: int
) -> TrainingBatch:
    """`picks` [A] are rising indices into all the anchors that the examples offer, laid end to end."""
    lengths = np.array([len(example.features) for example in examples])
    prompts = np.array([example.prompt_length for example in examples])
    offered, begins = np.append(0, (lengths - prompts).cumsum()), np.append(0, lengths.cumsum())
    owners = np.searchsorted(offered, picks, side="right") - 1
    anchors = picks - offered[owners] + prompts[owners]

    tokens = np.concatenate([example.tokens for example in examples])  # each is one longer than its features
    indices = anchors[:, None] + np.arange(block_size)
    blocks = tokens.take((begins[owners] + owners)[:, None] + indices, mode="clip")
    blocks[indices > lengths[owners, None]] = PAST_THE_END

    padding = max(0, pad_to - begins[-1])
    positions = np.concatenate([np.arange(length) for length in (*lengths, padding)])
    pad = np.zeros(padding, dtype=tokens.dtype)
    shifted = [np.concatenate([*(example.tokens[part] for example in examples), pad]) for part in np.s_[:-1, 1:]]
    uploaded = upload_together([*shifted, positions, begins[owners], anchors, blocks], device)
    bounds = np.searchsorted(owners, np.arange(len(examples) + 1))
    return TrainingBatch(
        features=join([example.features for example in examples], padding, device),
        scales=join([example.scales for example in examples], padding, device),
        tokens=uploaded[0],
        next_tokens=uploaded[1],
        positions=uploaded[2],
        begins=uploaded[3],
        anchors=uploaded[4],
        blocks=uploaded[5],
        spans=[(range(*begins[i : i + 2]), range(*bounds[i : i + 2])) for i in np.unique(owners)],
        num_tokens=int(begins[-1]),
        filled=(blocks[:, 1:] != PAST_THE_END).sum(0),
    )


def join(parts: list[Tensor], padding: int, device: torch.device) -> Tensor:
    parts = [part if part.device.type == device.type else fetch(part, device) for part in parts]
    return torch.cat([*parts, parts[0].new_zeros(padding, *parts[0].shape[1:])])


def fetch(part: Tensor, device: torch.device) -> Tensor:
    """From the host, while the GPU is still at earlier steps. It goes as bytes, which a CPU copies faster than FP8."""
    with torch.cuda.stream(stream := upload_stream(device)):
        copy = upload(part.view(torch.uint8), device, torch.uint8)
    (current := torch.cuda.current_stream(device)).wait_stream(stream)
    copy.record_stream(current)
    return copy.view(part.dtype)


@cache
def upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass(frozen=True)
class Lane:
    """A step takes one batch from each lane, and example n is in lane n % count.

    Ranks and accumulation only decide who works through which lanes, so they can be traded for each other.
    """

    index: int = 0
    count: int = 1


def training_batches(
    examples: Examples,
    tokens: int,
    anchors: int,
    block_size: int,
    seed: int,
    device: torch.device,
    lane: Lane = Lane(),
    skip: int = 0,
    even: bool = False,
) -> Iterator[TrainingBatch] | None:
    """Without end, and a function of the seed and the lane alone. None if the lane has no example."""
    numbers = sorted(number for number in examples.sizes if number % lane.count == lane.index)
    if not numbers:
        return None
    tokens = batch_tokens(tokens, [examples.sizes[number] for number in numbers])
    pad_to = tokens if device.type == "cuda" else 0  # compiled kernels want one shape
    draws = draw(examples, numbers, tokens, anchors, even, np.random.default_rng([seed, lane.index]))
    return (
        examples.batch(chosen, partial(pack, picks=picks, block_size=block_size, device=device, pad_to=pad_to))
        for chosen, picks in islice(draws, skip, None)
    )


def batch_tokens(wanted: int, sizes: Collection[int]) -> int:
    """A batch has room for the longest example, and needs none for more than all of them."""
    return -(-max(min(wanted, sum(sizes)), *sizes) // TOKEN_MULTIPLE) * TOKEN_MULTIPLE


def draw(
    examples: Examples, numbers: Sequence[int], tokens: int, anchors: int, even: bool, random: np.random.Generator
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each batch's examples and anchors. It reads no features, so a resumed run is soon back at its place."""
    chosen: list[int] = []
    used = 0
    for number in (numbers[index] for _ in count() for index in random.permutation(len(numbers))):
        if used + examples.sizes[number] > tokens:
            offered = used - sum(examples.prompt_lengths[earlier] for earlier in chosen)
            yield chosen, pick_anchors(offered, anchors, even, random)
            chosen, used = [], 0
        chosen.append(number)
        used += examples.sizes[number]


def pick_anchors(offered: int, anchors: int, even: bool, random: np.random.Generator) -> np.ndarray:
    """Either way, each place is as likely as any other. Even blocks overlap least, and so teach the most tokens."""
    if even:
        return (np.arange(anchors) * offered + random.integers(offered)) // anchors
    return np.sort(random.choice(offered, anchors, replace=offered < anchors))


def idle_batch(shape: tuple[int, int], block_size: int, device: torch.device) -> TrainingBatch:
    """For a lane without examples, whose rank must still take part in every exchange. It weighs nothing."""
    example = Example.create([0], [0, 0], torch.zeros(2, *shape), fp8=False)
    batch = pack([example], np.array([0]), block_size, device, TOKEN_MULTIPLE)
    batch.num_tokens, batch.filled = 0, batch.filled * 0
    return batch
