"""The capture of a CUDA graph amid other work. `torch.cuda.graph` would wait for the device and empty its cache."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def capture_graph(run: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """On the current stream, which must not be the default one. `run` must have run before, to compile its kernels."""
    idle, (unreserved, _) = torch.cuda.memory_reserved() - torch.cuda.memory_allocated(), torch.cuda.mem_get_info()
    if idle > unreserved:  # a capture cannot reclaim it
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as on_exit:
        if gc.isenabled():
            gc.disable()  # freeing another graph in the middle would void the capture
            on_exit.callback(gc.enable)
        with torch.inference_mode(False):  # it may make the random generator's tensors, which training then writes
            graph.capture_begin(pool, capture_error_mode="thread_local")
        on_exit.callback(graph.capture_end)
        return graph, run()
