"""A vision tower's pass as a CUDA graph for each number of tiles, since the host has other work than its launches."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from threading import Lock

import torch
from torch import Tensor


class TileGraphs:
    def __init__(self, embed: Callable[[Tensor], Tensor], most_tiles: int, side: int, device: torch.device) -> None:
        self.embed, self.device = embed, device
        self.tiles = torch.zeros(most_tiles, 3, side, side, dtype=torch.uint8, device=device)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        # Engines in several threads, each with its own streams, may share a target.
        self.lock, self.done = Lock(), torch.cuda.current_stream(device).record_event()

    def __call__(self, tiles: Sequence[Tensor]) -> Tensor:
        """As `embed` of the tiles stacked."""
        with self.lock, torch.cuda.device(self.device):
            for count in (len(self.tiles), len(tiles)):  # the largest first, so that the others fit in its memory
                if count not in self.graphs:
                    self.graphs[count] = self.capture(self.tiles[:count])
            graph, embeddings = self.graphs[len(tiles)]
            self.done.wait()
            torch.stack(list(tiles), out=self.tiles[: len(tiles)])
            graph.replay()
            embeddings = embeddings.clone()
            self.done.record()
            return embeddings

    def capture(self, tiles: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        self.embed(tiles)  # a first run compiles the kernels
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream), ExitStack() as on_exit:
            if gc.isenabled():
                gc.disable()  # freeing another graph in the middle would void the capture
                on_exit.callback(gc.enable)
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            on_exit.callback(graph.capture_end)
            return graph, self.embed(tiles)
