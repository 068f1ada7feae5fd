"""Where a step of the standard benchmark spends its time on the GPU, and how little the bytes would allow."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from specdec.bench.decoding import StandardSettings, Workload
from specdec.layers.mixture import mixtures_of
from specdec.ops.routing import Routing

STEPS = 10
COUNTED_STEPS = 3
KERNELS_SHOWN = 24


def profile_steps(settings: StandardSettings, device: torch.device) -> list[dict[str, Any]]:
    """For each batch size: the wall clock, all kernels, the byte floor, then the costliest kernels."""
    bandwidth, workload, rows = copy_bandwidth(device), Workload(settings, settings.setup, device), []
    for batch in settings.batch_sizes:
        woken = woken_experts(workload, batch)
        with workload.decoding(batch) as (engine, outputs):
            began = perf_counter()
            for _ in range(STEPS):
                engine.step()
            wall = 1e6 * (perf_counter() - began) / STEPS
            lengths = [len(output.prompt_token_ids) + len(output.token_ids) for output in outputs]
            floor = 1e6 * least_bytes(workload, lengths, woken) / bandwidth
            torch.cuda.synchronize()
            with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
                for _ in range(STEPS):
                    engine.step()
                torch.cuda.synchronize()
        events = [e for e in profiler.events() or () if e.device_type.name == "CUDA"]
        spans = [(event.name, event.time_range.start, event.time_range.end) for event in events]
        label = {"batch": batch} | ({"woken_experts": woken} if woken else {})
        rows += [label | row for row in step_rows(own_times(spans), wall, floor)]
        del engine
    return rows


def own_times(spans: Iterable[tuple[str, float, float]]) -> Iterator[tuple[str, float]]:
    """A kernel starts while the last still runs, so it is charged only the time after that one's end."""
    clock = -math.inf
    for name, start, end in sorted(spans, key=lambda span: span[2]):
        yield name, end - max(start, clock)
        clock = end


def step_rows(events: Iterable[tuple[str, float]], wall: float, floor: float) -> list[dict[str, Any]]:
    """`events` are the names and microseconds of the launches of STEPS steps."""
    by_kernel = defaultdict(list)
    for name, microseconds in events:
        by_kernel[name[:60]].append(microseconds)
    kernels = sorted(((sum(t) / STEPS, len(t) / STEPS, name) for name, t in by_kernel.items()), reverse=True)
    busy, launches = sum(kernel[0] for kernel in kernels), sum(kernel[1] for kernel in kernels)
    parts = [(wall, launches, "wall clock"), (busy, launches, "all kernels"), (floor, 0.0, "byte floor")]
    return [
        {"part": name, "launches": count, "microseconds": time, "share_of_step": time / wall}
        for time, count, name in parts + kernels[:KERNELS_SHOWN]
    ]


def woken_experts(workload: Workload, batch: int) -> float:
    """How many a step reads in a layer, on average. They are counted in eager steps, so no timed one pays for it."""
    if not (mixtures := mixtures_of(workload.target.decoder)):
        return 0
    routings: list[Routing] = []
    with workload.decoding(batch, graphs=False) as (engine, _), ExitStack() as hooks:
        for mixture in mixtures:
            hooks.enter_context(mixture.experts.register_forward_pre_hook(lambda _, given: routings.append(given[1])))
        for _ in range(COUNTED_STEPS):
            engine.step()
    return statistics.fmean(int(routing.counts.count_nonzero()) for routing in routings)


def stored_bytes(modules: Iterable[nn.Module]) -> int:
    return sum(tensor.nbytes for module in modules for tensor in module.state_dict().values())


def least_bytes(workload: Workload, lengths: list[int], woken: float = 0) -> int:
    """One read of every weight, cached key and value, and recurrent state that a step uses.

    Of each layer's experts, those are only the `woken`.
    """
    target, drafter = workload.target, workload.drafter
    config, decoder = target.config, target.decoder
    windows = [window for window, recurrent in zip(config.windows, config.recurrent) if not recurrent]
    formats = workload.engine_settings.cache_format, workload.engine_settings.drafter_cache_format
    own_size, drafter_size = (1 if format == "fp8" else target.dtype.itemsize for format in formats)
    cached = [(own_size * config.shape.cached_per_token, window) for window in windows]
    weights: list[nn.Module] = [decoder.layers, decoder.lm_head]
    if drafter:
        layers = range(len(drafter.config.layer_types))
        cached += [
            (drafter_size * drafter.config.shape.cached_per_token, drafter.config.mask_of(layer)[1]) for layer in layers
        ]
        weights += [drafter.model.fc, drafter.model.layers, drafter.head]
    total = stored_bytes(weights)
    if (experts := config.shape.experts) is not None:
        total -= round((1 - woken / experts.count) * stored_bytes(mixture.experts for mixture in mixtures_of(decoder)))
    total += sum(size * min(n, window or n) for size, window in cached for n in lengths)
    if (delta := config.shape.delta) is not None:
        state = delta.value_heads * delta.key_dim * delta.value_dim * torch.float32.itemsize
        total += len(lengths) * sum(config.recurrent) * state
    return total


def copy_bandwidth(device: torch.device) -> float:
    """Bytes per second, read and written, of a copy far larger than the L2 cache."""
    source, copy = torch.empty(2, 2**30, dtype=torch.uint8, device=device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    copy.copy_(source)
    start.record()
    for _ in range(STEPS):
        copy.copy_(source)
    end.record()
    end.synchronize()
    return 2 * STEPS * source.nbytes / (start.elapsed_time(end) / 1e3)


def time_layers(run_layer: Callable[[int], object], layers: int, repeats: int = 15) -> float:
    """Median microseconds per layer, for all the layers in one CUDA graph."""
    run_layer(0)  # compiles
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        outputs = [run_layer(layer) for layer in range(layers)]  # held, so that each layer writes a buffer of its own
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for _ in range(repeats):  # warms up, and puts the host ahead of the GPU
        graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events)) * 1000 / len(outputs)
