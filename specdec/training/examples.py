"""Responses with the target's features: what training draws from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.trainable import TrainingBatch
from specdec.errors import require
from specdec.hardware import free_bytes
from specdec.training.ranks import Ranks

CPU = torch.device("cpu")
FP8 = torch.float8_e4m3fn
# What features leave free: on a GPU for the passes, as a share of the card, and on the host for everything else.
GPU_RESERVE = 0.25
HOST_RESERVE_BYTES = 2**29
GROUPS_PER_RESERVE = 16
EXAMPLES_FOR_SCALES = 64

Key = TypeVar("Key")


@dataclass
class Example:
    tokens: np.ndarray  # [L], the prompt and the response
    prompt_length: int
    features: Tensor  # [L - 1, layers, H]
    scales: Tensor  # [L - 1, layers, 1], which the features are multiplied by

    @classmethod
    def create(cls, prompt: list[int], response: list[int], features: Tensor, fp8: bool) -> "Example":
        if fp8:
            scales = features.abs().amax(-1, keepdim=True).float().clamp(min=1e-20) / torch.finfo(FP8).max
            features = (features / scales).to(FP8)
        else:
            scales = features.new_ones(*features.shape[:2], 1, dtype=torch.float32)
            features = features.clone()  # a view would hold on to whole pages
        return cls(np.array(prompt + response), len(prompt), features, scales)


def placed(pairs: Iterable[tuple[Key, Example]], device: torch.device) -> dict[Key, Example]:
    """With their features on `device` while that has room, and otherwise on the host.

    They go in groups, since measuring the room is slow and a copy to the host waits for all that the GPU has queued.
    """
    on_gpu = device.type == "cuda"
    reserve = GPU_RESERVE * torch.cuda.get_device_properties(device).total_memory if on_gpu else HOST_RESERVE_BYTES
    examples: dict[Key, Example] = {}
    with Mover() as mover:
        for group in in_groups(pairs, reserve / GROUPS_PER_RESERVE):
            mover.finish()
            arriving = sum(example.features.nbytes for example in group.values() if example.features.device != device)
            home = device if on_gpu and free_bytes(device) - gap_bytes(device) > reserve + arriving else CPU
            require(
                home != CPU or free_bytes(CPU) > HOST_RESERVE_BYTES + (reserve / GROUPS_PER_RESERVE if on_gpu else 0),
                "Features fill the memory: use train.features=disk or online, train.fp8_features=true, or less data.",
            )
            mover.start([example for example in group.values() if example.features.device != home], home)
            examples |= group
        mover.finish()
    return examples


def gap_bytes(device: torch.device) -> int:
    """What the GPU's allocator holds idle between tensors. It counts as free, but large ones cannot use it."""
    return torch.cuda.memory_stats_as_nested_dict(device)["inactive_split_bytes"]["all"]["current"]


class Mover(ThreadPoolExecutor):
    """Moves a group's features into one block, since many small ones would leave gaps that count as free memory.

    The first write to the host's memory takes several times as long as a copy, above all in a virtual machine. So a
    thread makes it, while the GPU decodes the next group.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self.leaving: tuple[list[Example], Future[Tensor]] | None = None

    def start(self, examples: list[Example], home: torch.device) -> None:
        size = sum(example.features.nbytes for example in examples)
        if examples and home == CPU:
            self.leaving = examples, self.submit(torch.zeros, [size], dtype=torch.uint8, device=CPU)
        elif examples:
            move_into(torch.empty(size, dtype=torch.uint8, device=home), examples)

    def finish(self) -> None:
        if self.leaving is not None:
            (examples, block), self.leaving = self.leaving, None
            move_into(block.result(), examples)


def move_into(block: Tensor, examples: list[Example]) -> None:
    for example, part in zip(examples, block.split([example.features.nbytes for example in examples]), strict=True):
        example.features = part.view(example.features.dtype).view_as(example.features).copy_(example.features)


def in_groups(pairs: Iterable[tuple[Key, Example]], least_bytes: float) -> Iterator[dict[Key, Example]]:
    group, size = {}, 0
    for key, example in pairs:
        group[key], size = example, size + example.features.nbytes
        if size >= least_bytes:
            yield group
            group, size = {}, 0
    if group:
        yield group


class Examples(ABC):
    """One rank's examples. Each goes by its number: its prompt's place among the training prompts of all ranks."""

    def __init__(self, vocab_size: int) -> None:
        self.sizes: dict[int, int] = {}  # tokens with features
        self.prompt_lengths: dict[int, int] = {}
        self.in_responses, self.anywhere = np.zeros((2, vocab_size), dtype=bool)

    def note(self, number: int, tokens: np.ndarray, prompt_length: int) -> None:
        self.sizes[number], self.prompt_lengths[number] = len(tokens) - 1, prompt_length
        self.in_responses[tokens[prompt_length:]] = self.anywhere[tokens] = True

    @abstractmethod
    def load(self, numbers: Sequence[int]) -> Iterable[Example]:
        """The same numbers in the same order give the same bits."""

    def batch(self, numbers: Sequence[int], pack: Callable[[list[Example]], TrainingBatch]) -> TrainingBatch:
        return pack(list(self.load(numbers)))


class HeldExamples(Examples):
    def __init__(self, numbered: Iterable[tuple[int, Example]], vocab_size: int, device: torch.device) -> None:
        super().__init__(vocab_size)
        self.examples = placed(numbered, device)
        for number, example in self.examples.items():
            self.note(number, example.tokens, example.prompt_length)

    def load(self, numbers: Sequence[int]) -> list[Example]:
        return [self.examples[number] for number in numbers]


def channel_scales(examples: Examples, shape: tuple[int, int], device: torch.device, ranks: Ranks) -> Tensor:
    """[layers, H] that bring each channel to about unit size. Deep layers' are far larger than early ones'."""
    own = sorted(examples.sizes)[:EXAMPLES_FOR_SCALES]
    offered = torch.zeros(ranks.count, EXAMPLES_FOR_SCALES, dtype=torch.int64)
    offered[ranks.index, : len(own)] = torch.tensor(own, dtype=torch.int64) + 1
    first = sorted(number - 1 for number in ranks.sum(offered).flatten().tolist() if number)[:EXAMPLES_FOR_SCALES]
    own = [number for number in own if number in first]
    squares = torch.zeros(len(first), *shape, device=device)
    for number, example in zip(own, examples.load(own), strict=True):
        # The first token is left out: it is the attention sink, and far larger than any other.
        features, scales = (x[1:, : shape[0]].to(device) for x in (example.features, example.scales))
        squares[first.index(number)] = (features.float() * scales).square().mean(0)
    size = ranks.sum(squares).mean(0).sqrt()
    return 1 / (size + 0.01 * size.mean(-1, keepdim=True) + 1e-12)
