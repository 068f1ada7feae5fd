from dataclasses import dataclass, field
from time import perf_counter

from specdec.engine.text import TextStream
from specdec.sampling.logprobs import Logprobs


@dataclass
class Output:
    """What a request has produced so far. The engine keeps adding to it until `finish_reason` is set."""

    request_id: int
    prompt_token_ids: list[int] = field(repr=False)
    _stream: TextStream = field(repr=False, compare=False)
    token_ids: list[int] = field(default_factory=list)  # the new tokens, a final stop token included
    step_lengths: list[int] = field(default_factory=list)  # per verify step; the first token is in no step
    refused_ids: list[int | None] = field(default_factory=list)  # per verify step, the draft that ended it
    finish_reason: str | None = None  # "stop", "length" or "abort"
    slot: int = field(default=-1, repr=False)  # the slot that it has or last had, as its drafter knows it
    added_at: float = field(default_factory=perf_counter, repr=False)  # all three by time.perf_counter
    first_token_at: float = field(default=0.0, repr=False)
    last_token_at: float = field(default=0.0, repr=False)
    logprobs: list[Logprobs] = field(default_factory=list, repr=False)  # per token, if `add` was asked for them
    step_drafts: list[int] = field(default_factory=list, repr=False)  # per verify step, the drafts that it checked
    cached_tokens: int = field(default=0, repr=False)  # of the prompt, which the prefix cache spared it reading
    _characters_read: int = field(default=0, repr=False)

    @property
    def text(self) -> str:
        """Only ever grows, and holds no stop string."""
        return self._stream.text(self.token_ids, finished=self.finish_reason is not None)

    def new_text(self) -> str:
        """The text since the last call."""
        text, start = self.text, self._characters_read
        self._characters_read = len(text)
        return text[start:]
