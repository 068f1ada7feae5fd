"""A vision tower's pass as a CUDA graph for each number of tiles, since the host has other work than its launches."""

from collections.abc import Callable, Sequence
from threading import Lock

import torch
from torch import Tensor

from specdec.ops.graphs import capture_graph

Embed = Callable[[Tensor], Tensor]


class TileGraphs:
    def __init__(self, most_tiles: int, side: int, device: torch.device) -> None:
        self.device = device
        self.tiles = torch.zeros(most_tiles, 3, side, side, dtype=torch.uint8, device=device)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        # Engines in several threads, each with its own streams, may share a target.
        self.lock, self.done = Lock(), torch.cuda.current_stream(device).record_event()

    def __call__(self, embed: Embed, tiles: Sequence[Tensor]) -> Tensor:
        """`embed` of the tiles stacked. It is always the same, but is not kept: its tower would be in a cycle."""
        with self.lock, torch.cuda.device(self.device):
            for count in (len(self.tiles), len(tiles)):  # the largest first, so that the others fit in its memory
                if count not in self.graphs:
                    self.graphs[count] = self.capture(embed, self.tiles[:count])
            graph, embeddings = self.graphs[len(tiles)]
            self.done.wait()
            torch.stack(list(tiles), out=self.tiles[: len(tiles)])
            graph.replay()
            embeddings = embeddings.clone()
            self.done.record()
            return embeddings

    def capture(self, embed: Embed, tiles: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        embed(tiles)  # a first run compiles the kernels
        with torch.cuda.stream(self.stream):
            return capture_graph(lambda: embed(tiles), self.pool)
