"""The responses that the data comes with, in place of the target's own."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from specdec.data.samples import Sample
from specdec.errors import SpecdecError, require
from specdec.targets.frontend import Frontend
from specdec.targets.replies import ReplyWriter
from specdec.training.regenerate import Response

log = logging.getLogger(__name__)


class ResponsesInData(Mapping[str, Response]):
    """By sample id."""

    def __init__(self) -> None:
        self.samples: dict[str, Sample] = {}
        self.room: dict[str, int] = {}  # for those that the context cuts short
        self.longest = 0  # no prompt and its response together are longer

    def warn_of_cuts(self) -> None:
        if self.room:
            message = "Cut %d of %d responses at the context limit, %d tokens."
            log.warning(message, len(self.room), len(self), self.longest)

    def __contains__(self, id: object) -> bool:
        return id in self.samples

    def __iter__(self) -> Iterator[str]:
        return iter(self.samples)

    def __len__(self) -> int:
        return len(self.samples)


class GivenResponses(ResponsesInData):
    """Each becomes the tokens that the target would write after its prompt, when it is wanted."""

    def __init__(self, samples: Sequence[Sample], frontend: Frontend, limit: int) -> None:
        super().__init__()
        for sample in samples:  # before time is spent on tokenizing any
            found = sample.response() is not None
            require(found, f"{sample.name} has no response: add one, or use train.responses=regenerate.")
        self.samples, self.frontend = {sample.id: sample for sample in samples}, frontend
        self.writer = ReplyWriter(frontend)
        for sample in samples:
            response, prompt = len(self[sample.id].token_ids), len(frontend.encode(sample.prompt()).token_ids)
            if prompt + response > limit:
                self.room[sample.id] = limit - prompt
            self.longest = max(self.longest, min(limit, prompt + response), prompt + 1)
        self.warn_of_cuts()
        if count := self.writer.without_reasoning:
            log.warning(
                "The reasoning of %d responses is left out: with these prompts the target would write none.", count
            )

    def __getitem__(self, id: str) -> Response:
        sample = self.samples[id]
        given = sample.response()
        assert given is not None
        if isinstance(given, str | Mapping):
            try:
                tokens = self.writer.tokens(sample.prompt(), given)
            except SpecdecError as error:
                raise SpecdecError(f"{sample.name}: {error}") from None
        else:
            tokens, size = list(given), self.frontend.config.vocab_size
            inside = all(0 <= token < size for token in tokens)
            require(inside, f"{sample.name} has a response with a token id outside the vocabulary, 0 to {size - 1}.")
        return Response(id, sample.name, tokens[: self.room.get(id)], "", "length" if id in self.room else "stop")
