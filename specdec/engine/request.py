from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from specdec.engine.output import Output
from specdec.sampling.logprobs import read_logprobs
from specdec.sampling.params import SamplingParams
from specdec.sampling.sampler import Mode
from specdec.targets.frontend import Tiles, TileSpan


@dataclass(eq=False)
class Request:
    """The host's side of a request."""

    output: Output
    params: SamplingParams
    mode: Mode
    budget: int  # max_tokens, or what the context limit leaves
    stop_ids: frozenset[int]
    tiles: Tiles | None  # until the vision tower has read them
    alternatives: int = 0  # how many of the likeliest tokens come with each logprob
    hint: Sequence[int] = ()
    image_embeddings: Tensor | None = None  # those that prefill has yet to use
    pages: list[int] = field(default_factory=list)
    num_cached_tokens: int = 0  # of the prompt
    # For the prefix cache
    page_keys: Sequence[bytes] = ()
    tile_spans: Sequence[TileSpan] = ()
    cached_image_tokens: int = 0  # of the tiles that the vision tower still has to read
    saved_state: int | None = None  # the entry that a hybrid begins from
    breaks: Sequence[int] = ()  # where a chunk of its prompt must end

    @property
    def prompt(self) -> list[int]:
        return self.output.prompt_token_ids

    @property
    def slot(self) -> int:
        return self.output.slot

    def drop_cached_tiles(self, marker: int) -> None:
        """Those whose tokens all lie in the prefix cache."""
        if self.tiles is None or not (cached := self.output.cached_tokens):
            return
        left = [span for span in self.tile_spans if span.end > cached]
        if len(left) < len(self.tiles):
            self.tiles = self.tiles[-len(left) :] if left else None
        self.cached_image_tokens = self.prompt[left[0].start : cached].count(marker) if left else 0

    def record(self, result: list[int], num_drafts: int, now: float) -> None:
        """Take in one row of the `accept` op's result. The device knows of every stop but the strings."""
        kept, refused, *picked = result
        output, stream, before = self.output, self.output._stream, len(self.output.token_ids)
        if stream.stops:
            for token in picked[:kept]:
                output.token_ids.append(token)
                stream.advance(output.token_ids)
                if stream.stopped:
                    break
        else:
            output.token_ids += picked[:kept]
        if self.mode.logprobs:
            output.logprobs += read_logprobs(result, len(output.token_ids) - before, self.alternatives)
        if before:
            output.step_lengths.append(len(output.token_ids) - before)
            output.step_drafts.append(num_drafts)
            output.refused_ids.append(refused if refused >= 0 and output.step_lengths[-1] == kept else None)
        else:
            output.first_token_at = now
        output.last_token_at = now
        if stream.stopped or output.token_ids[-1] in self.stop_ids:
            output.finish_reason = "stop"
        elif len(output.token_ids) == self.budget:
            output.finish_reason = "length"
