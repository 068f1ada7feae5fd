"""Passes over prompts as CUDA graphs, since launching their kernels takes longer than running them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.trained import TrainedDrafter
from specdec.engine.launchers import Capturer
from specdec.engine.prompts import Prompts, Span, lay_out, prompts_from, spans_of, upload_prompts
from specdec.engine.runner import NoDrafter, Runner
from specdec.engine.scheduler import Chunk
from specdec.hardware import joined, split_like, upload
from specdec.sampling.sampler import Mode

SIZES = (64, *range(128, 1536, 128), *range(1536, 8193, 512))  # in tokens
MOST_WORK = 1024 * 4096**2  # tokens times the hidden size squared; a larger pass keeps the GPU busy without a graph
MOST_ROWS = 8
FEW_TOKENS = 256  # up to here attention splits a lone request's keys, which it would not among the empty rows


class Shape(NamedTuple):
    rows: int  # for requests; one more takes the spare tokens
    tokens: int


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    prompts: Prompts  # views of `inputs`


class PrefillGraphs:
    """One graph for each shape of a pass, and one for each mode that then picks the first tokens."""

    def __init__(self, runner: Runner, capturer: Capturer, prefill_tokens: int) -> None:
        self.runner, self.capture, self.state = runner, capturer, runner.state
        state, hidden = runner.state, runner.decoder.config.shape.hidden
        # The padding row is a sequence too, and must fit a slot's table of pages.
        fitting = [size for size in SIZES if size <= min(state.tokens.shape[1], MOST_WORK // hidden**2)]
        sizes = fitting[: 1 + sum(size < prefill_tokens for size in fitting)]
        rows = min(state.layout.slots - 1, MOST_ROWS)
        lone = [Shape(1, size) for size in sizes if size <= FEW_TOKENS and rows > 1]
        self.shapes = sorted([*lone, *(Shape(rows, size) for size in sizes)], key=lambda shape: shape.tokens)
        self.graphs: dict[Shape, Captured] = {}
        self.first_token_graphs: dict[Mode, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # Any other drafter is promised prompts as they are, so it observes them after the graph.
        self.holds_drafter = isinstance(runner.drafter, TrainedDrafter | NoDrafter)

        # All graphs share these. Results of their own would stay allocated side by side.
        longest, layers = max(sizes, default=0), 0 if self.holds_drafter else len(runner.drafter.feature_layers)
        self.embeddings, self.features, self.last_states = (
            torch.zeros(shape, device=state.device, dtype=state.layout.dtype)
            for shape in ((longest, hidden), (longest, layers * hidden), (rows, hidden))
        )
        self.ending_slots = torch.full((rows,), state.padding_slot, device=state.device)

    def __call__(self, chunks: Sequence[Chunk], mode: Mode) -> Tensor | None:
        """As `Runner.prefill`, with padding rows after the result's own. It is valid until the next call."""
        runner, count = self.runner, sum(end - start for _, start, end in chunks)
        shape = next((shape for shape in self.shapes if shape.rows >= len(chunks) and shape.tokens >= count), None)
        if shape is None:
            return runner.prefill(chunks, mode)
        picking = self.first_token_graph(mode) if chunks[0].is_last else None  # now, as a capture clears its inputs
        graph, inputs, prompts = self.graph(shape)
        inputs.copy_(upload(joined(self.padded(chunks, shape)), inputs.device))
        batch = replace(prompts.batch)
        self.embeddings[: shape.tokens] = runner.embed_prompts(chunks, prompts.tokens, batch)
        if batch.deepstack is None:
            graph.replay()
        else:
            self.read(prompts._replace(batch=batch))
        if not self.holds_drafter:
            runner.observe_prompts(upload_prompts(self.state, chunks), self.features[:count])
        if picking is None:
            return None
        graph, result = picking
        graph.replay()
        return result

    def prepare(self, mode: Mode) -> None:
        for shape in reversed(self.shapes):  # the largest first, so that the others fit in its memory
            self.graph(shape)
        self.first_token_graph(mode)

    def padded(self, chunks: Sequence[Chunk], shape: Shape) -> list[np.ndarray]:
        """Empty rows go in front, so that every row begins at a token."""
        spans, padding = spans_of(chunks), self.state.padding_slot
        if spare := shape.tokens - sum(end - start for _, start, end in spans):
            spans.append(Span(padding, 0, spare))
        empty = [Span(padding, 0, 0)] * (shape.rows + 1 - len(spans))
        return lay_out(self.state, chunks, empty + spans, endings=len(self.ending_slots))

    def read(self, prompts: Prompts) -> None:
        count = len(prompts.tokens)
        hidden, features = self.runner.run_target(self.embeddings[:count], replace(prompts.batch))
        if self.holds_drafter:
            self.runner.observe_prompts(prompts, features)
        else:
            self.features[:count] = features
        torch.index_select(hidden, 0, prompts.last_tokens, out=self.last_states)
        self.ending_slots.copy_(prompts.ending_slots)

    def graph(self, shape: Shape) -> Captured:
        if shape not in self.graphs:
            arrays = self.padded([], shape)  # all padding, so the capture's runs change nothing
            inputs = upload(joined(arrays), self.state.device)
            prompts = prompts_from(self.state, split_like(inputs, arrays), width=shape.tokens)
            graph, _ = self.capture(lambda: self.read(prompts))
            self.graphs[shape] = Captured(graph, inputs, prompts)
        return self.graphs[shape]

    def first_token_graph(self, mode: Mode) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        if (mode := mode._replace(hinted=False)) not in self.first_token_graphs:
            self.ending_slots.fill_(self.state.padding_slot)
            self.first_token_graphs[mode] = self.capture(
                lambda: self.runner.first_tokens(self.last_states, self.ending_slots, mode)
            )
        return self.first_token_graphs[mode]
