"""What one method sees of examples that several share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specdec.drafters.trainable import TrainingBatch
from specdec.training.examples import Example, Examples


class ExamplesView(Examples):
    """Some of the examples with some of their layers, just as a run of its own would have them."""

    def __init__(self, shared: Examples, numbers: Mapping[int, int], columns: Sequence[int]) -> None:
        """`numbers` are from its own to the shared ones. `columns` are places among the shared layers."""
        super().__init__(len(shared.anywhere))
        self.shared, self.columns = shared, list(columns)
        self.numbers = {own: number for own, number in numbers.items() if number in shared.sizes}
        if len(self.numbers) == len(shared.sizes):  # no features need be read
            self.in_responses, self.anywhere = shared.in_responses, shared.anywhere
            for own, number in self.numbers.items():
                self.sizes[own], self.prompt_lengths[own] = shared.sizes[number], shared.prompt_lengths[number]
        else:
            for own, example in zip(self.numbers, shared.load(list(self.numbers.values())), strict=True):
                self.note(own, example.tokens, example.prompt_length)

    def load(self, numbers: Sequence[int]) -> Iterator[Example]:
        for example in self.shared.load([self.numbers[own] for own in numbers]):
            yield replace(example, features=self.own_layers(example.features), scales=self.own_layers(example.scales))

    def batch(self, numbers: Sequence[int], pack: Callable[[list[Example]], TrainingBatch]) -> TrainingBatch:
        """The layers are picked once for the whole batch, and on its device."""
        batch = self.shared.batch([self.numbers[own] for own in numbers], pack)
        return replace(batch, features=self.own_layers(batch.features), scales=self.own_layers(batch.scales))

    def own_layers(self, part: Tensor) -> Tensor:
        return torch.stack([part[:, column] for column in self.columns], dim=1)
