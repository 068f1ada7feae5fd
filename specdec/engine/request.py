from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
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
    tiles: Tiles | None  # those that the vision tower has yet to read
    alternatives: int = 0  # how many of the likeliest tokens come with each logprob
    hint: Sequence[int] = ()
    tile_spans: Sequence[TileSpan] = ()  # of `tiles`, if the prompt names them
    image_embeddings: Tensor | None = None  # those that prefill has yet to use
    pages: list[int] = field(default_factory=list)
    num_cached_tokens: int = 0  # of the prompt
    # For the prefix cache
    page_keys: Sequence[bytes] = ()
    cached_image_tokens: int = 0  # of the first of `tiles`
    saved_state: int | None = None  # the entry that a hybrid begins from
    breaks: Sequence[int] = ()  # where a chunk of its prompt must end

    @property
    def prompt(self) -> list[int]:
        return self.output.prompt_token_ids

    @property
    def slot(self) -> int:
        return self.output.slot

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + self.budget

    def drop_cached_tiles(self, marker: int) -> None:
        """Those whose tokens all lie in the prefix cache."""
        if self.tiles is None or not (cached := self.output.cached_tokens):
            return
        self.take_tiles(sum(span.end <= cached for span in self.tile_spans))
        if self.tile_spans:
            self.cached_image_tokens = self.prompt[self.tile_spans[0].start : cached].count(marker)

    def tiles_before(self, end: int) -> int:
        """How many of `tiles` the prompt needs up to there."""
        if self.tiles is None:
            return 0
        return len(self.tiles) - sum(span.start >= end for span in self.tile_spans)

    def take_tiles(self, count: int) -> Tiles:
        assert self.tiles is not None
        taken, left = self.tiles[:count], self.tiles[count:]
        self.tiles, self.tile_spans = left if len(left) else None, self.tile_spans[count:]
        return taken

    def add_image_embeddings(self, rows: Tensor) -> None:
        """Of the tiles just taken. The last chunk may have ended inside the tile before them."""
        rows, self.cached_image_tokens = rows[self.cached_image_tokens :], 0
        self.image_embeddings = rows if self.image_embeddings is None else torch.cat([self.image_embeddings, rows])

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
