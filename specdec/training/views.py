"""What one method sees of examples that several share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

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
        return map(self.own_layers, self.shared.load([self.numbers[own] for own in numbers]))

    def own_layers(self, example: Example) -> Example:
        if self.columns == list(range(example.features.shape[1])):
            return example
        features, scales = (
            torch.stack([part[:, column] for column in self.columns], dim=1)
            for part in (example.features, example.scales)
        )
        return replace(example, features=features, scales=scales)
