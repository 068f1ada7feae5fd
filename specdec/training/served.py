"""The responses in a server's record. The target wrote them, so it need only read them again for their features."""

from collections.abc import Iterable

from specdec.data.lengths import PromptLengths
from specdec.data.loops import is_loop
from specdec.data.samples import Sample
from specdec.data.values import is_token_id
from specdec.errors import require
from specdec.training.given import ResponsesInData
from specdec.training.regenerate import Response


class ServedResponses(ResponsesInData):
    """For the samples that come from a record."""

    def __init__(self, samples: Iterable[Sample], lengths: PromptLengths) -> None:
        super().__init__()
        size = lengths.frontend.config.vocab_size
        for sample in samples:
            if (tokens := sample.served()) is None or sample.id in self.samples:
                continue
            require(
                isinstance(tokens, list) and all(is_token_id(token) and token < size for token in tokens),
                f"The response_ids of {sample.name} are not this target's tokens: use train.responses=regenerate.",
            )
            self.samples[sample.id], bound = sample, lengths.at_most[sample.id] + len(tokens)
            if bound > lengths.limit and (room := lengths.limit - lengths.measure(sample)) < len(tokens):
                self.room[sample.id] = room
            self.longest = max(self.longest, min(bound, lengths.limit))
        self.warn_of_cuts()

    def __getitem__(self, id: str) -> Response:
        tokens = [*map(int, self.samples[id].served() or ())][: self.room.get(id)]
        return Response(id, self.samples[id].name, tokens, "", "loop" if is_loop(tokens, page=False) else "stop")
