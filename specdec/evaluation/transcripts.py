"""Prompts with the target's responses, kept as embeddings so that its layers can read them again and again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specdec.cache.pages import CacheLayout
from specdec.hardware import upload
from specdec.layers.attention import PagedAttention
from specdec.ops.batch import Batch, locate
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target
from specdec.targets.vision import MRopeTower

PAGE_SIZE = 64
TOKENS_PER_PASS = {"cpu": 2048, "cuda": 32768}
ROWS_PER_PASS = 16  # each takes a hybrid's recurrent state

Answered = tuple[EncodedPrompt, list[int]]
State = tuple[Tensor, Tensor | None]  # a layer's input and the residual


@contextmanager
def remembering_images(target: Target) -> Iterator[None]:
    """Within this, the vision tower reads a prompt's images only once, however often the prompt is used."""
    if (vision := target.vision) is None:
        yield
        return
    read, known = vision.forward, {}

    def recall(prompts: list) -> list[Tensor]:
        """By tile, since a pass may take only some of a prompt's. Each is held, so its address stays its own."""
        given = {tile.data_ptr(): tiles[at : at + 1] for tiles in prompts for at, tile in enumerate(tiles)}
        if new := {address: tile for address, tile in given.items() if address not in known}:
            known.update({address: (new[address], seen) for address, seen in zip(new, read(list(new.values())))})
        return [torch.cat([known[tile.data_ptr()][1] for tile in tiles]) for tiles in prompts]

    vars(vision)["forward"] = recall
    try:
        yield
    finally:
        del vars(vision)["forward"]


@dataclass
class Pass:
    attend: PagedAttention
    embeddings: Tensor  # [N, H]
    scored: Tensor  # the tokens that are followed by one of a response


class Transcripts:
    def __init__(self, target: Target, answered: Sequence[Answered]) -> None:
        self.target, self.decoder, self.prompts = target, target.decoder, len(answered)
        self.tokens = sum(len(response) for _, response in answered)
        groups: list[list[Answered]] = [[]]
        for row in answered:
            full = sum(map(length_of, [*groups[-1], row])) > TOKENS_PER_PASS[target.device.type]
            if groups[-1] and (full or len(groups[-1]) == ROWS_PER_PASS):
                groups.append([])
            groups[-1].append(row)
        pages = max(sum(-(-length_of(row) // PAGE_SIZE) for row in group) for group in groups)
        layout = CacheLayout(max(map(len, groups)), pages, PAGE_SIZE, pages, target.device, target.dtype)
        self.cache = self.decoder.new_cache(layout)  # the passes take turns with it
        self.passes = [self.lay_out(group) for group in groups]

    def lay_out(self, rows: Sequence[Answered]) -> Pass:
        device, lengths = self.target.device, np.array([length_of(row) for row in rows])
        offsets, pages = np.append(0, lengths.cumsum()), -(-lengths // PAGE_SIZE)
        table = upload(
            (pages.cumsum() - pages)[:, None] + np.minimum(np.arange(pages.max()), pages[:, None] - 1), device
        )
        slots = torch.arange(len(rows), device=device)
        indices = upload(np.concatenate([np.arange(length) for length in lengths]), device)
        cells = locate(table, PAGE_SIZE, upload(np.arange(len(rows)).repeat(lengths), device), indices)
        positions = indices
        if isinstance(vision := self.target.vision, MRopeTower):
            by_row = [vision.positions(read_tokens(row), [*(row[0].tiles or ())])[0] for row in rows]
            positions = upload(np.concatenate(by_row, axis=1), device)
        edges, width = upload(offsets, device), int(lengths.max())
        batch = Batch(slots, slots * 0, edges, width, indices, positions, cells, table, PAGE_SIZE, is_prefill=True)
        attend = PagedAttention(self.decoder.ops, self.cache, batch, self.target.config.rotary(positions))
        scored = np.concatenate([np.arange(end - len(response), end) for (_, response), end in zip(rows, offsets[1:])])
        return Pass(attend, self.embed(rows, batch), upload(scored, device))

    def embed(self, rows: Sequence[Answered], batch: Batch) -> Tensor:
        tokens = upload([token for row in rows for token in read_tokens(row)], self.target.device)
        embeddings, vision = self.decoder.embed_tokens(tokens), self.target.vision
        if vision is None:
            return embeddings
        images, places = [], []
        for (prompt, _), start in zip(rows, batch.offsets.tolist()):
            if prompt.tiles is not None:
                images += vision([prompt.tiles])
                places.append(start + (tokens[start:] == vision.image_token_id).nonzero()[: len(images[-1]), 0])
        if images:
            vision.place(torch.cat(images), torch.cat(places), embeddings, batch)
        return embeddings

    def inputs(self) -> list[State]:
        return [(group.embeddings, None) for group in self.passes]

    def advance(self, states: list[State], start: int, end: int | None = None) -> list[State]:
        """From the states before layer `start` to those before `end`."""
        advanced = []
        for group, state in zip(self.passes, states, strict=True):
            for layer in list(self.decoder.layers)[start:end]:
                state = layer(*state, group.attend)
            advanced.append(state)
        return advanced

    def final_states(self, states: list[State] | None = None, start: int = 0) -> Tensor:
        """[response tokens, H]: what the head reads to predict each."""
        ends = self.advance(states or self.inputs(), start)
        return torch.cat([self.decoder.norm(*state)[0][group.scored] for group, state in zip(self.passes, ends)])


def read_tokens(row: Answered) -> list[int]:
    return row[0].token_ids + row[1][:-1]


def length_of(row: Answered) -> int:
    return len(row[0].token_ids) + len(row[1]) - 1
