"""Features that the target computes whenever a batch needs them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from specdec.data.samples import Sample, digest
from specdec.engine.engine import Engine
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.errors import require
from specdec.progress import progress_bar
from specdec.sampling.params import SamplingParams
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target
from specdec.training.examples import Example, Examples
from specdec.training.regenerate import Response, with_response

Encode = Callable[[Sequence[Sample]], Iterable[tuple[Sample, EncodedPrompt]]]


class FeatureReader:
    """An engine that only prefills, with a cache for about `tokens` tokens."""

    def __init__(self, target: Target, settings: EngineSettings, layers: Sequence[int], tokens: int, fp8: bool) -> None:
        self.target, self.layers, self.fp8 = target, layers, fp8
        room = max(tokens, settings.context_limit(target.config)) + (settings.max_batch + 1) * settings.page_size
        self.recorder = FeatureRecorder(layers)
        settings = replace(settings, exact=bool(settings.exact))  # unasked, its cost in prompts would buy nothing here
        self.engine = Engine(target, self.recorder, replace(settings, cache_tokens=room, graphs=False, overlap=False))

    def read(self, pairs: Iterable[tuple[EncodedPrompt, list[int]]]) -> Iterator[Example]:
        """The examples of prompts with their responses, in order."""
        taken: dict[int, tuple[list[int], list[int]]] = {}

        def prompts() -> Iterator[EncodedPrompt]:
            for index, (prompt, response) in enumerate(pairs):
                taken[index] = prompt.token_ids, response
                yield with_response(prompt, response)

        ready, wanted = {}, 0
        for index, output in self.engine.stream(prompts(), SamplingParams(max_tokens=1, seed=0)):
            features = self.recorder.read(output).unflatten(1, (len(self.layers), -1))
            ready[index] = Example.create(*taken.pop(index), features, self.fp8)
            while wanted in ready:
                yield ready.pop(wanted)
                wanted += 1

    @property
    def bytes_per_token(self) -> int:
        """Of an example: its token, its features and their scales."""
        size = 1 if self.fp8 else self.target.dtype.itemsize
        return 8 + len(self.layers) * (self.target.config.shape.hidden * size + 4)


class OnlineExamples(Examples):
    def __init__(
        self, reader: FeatureReader, samples: Mapping[int, Sample], responses: Mapping[str, Response], encode: Encode
    ) -> None:
        super().__init__(reader.target.config.vocab_size)
        self.reader, self.samples, self.responses, self.encode = reader, samples, responses, encode
        self.digests: dict[int, str] = {}  # of all that the target reads; a sample's id stands for its images
        numbers = {sample.id: number for number, sample in samples.items()}
        with progress_bar("Counting tokens", len(samples)) as advance:
            for sample, prompt in encode(list(samples.values())):
                tokens = prompt.token_ids + responses[sample.id].token_ids
                self.note(numbers[sample.id], np.array(tokens), len(prompt.token_ids))
                self.digests[numbers[sample.id]] = digest([sample.id, tokens])
                advance("")

    def load(self, numbers: Sequence[int]) -> Iterator[Example]:
        encoded = self.encode([self.samples[number] for number in numbers])
        loaded = 0
        with torch.random.fork_rng(devices=[]):  # a DataLoader draws a seed
            for example in self.reader.read((prompt, self.responses[s.id].token_ids) for s, prompt in encoded):
                loaded += 1
                yield example
        require(loaded == len(numbers), "A prompt could be read at the start and now cannot: restore its file.")
