"""What surrounds a capture, with a stand-in for `torch.cuda`."""

import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from tiny_vision import TILE, save_image_target

from specdec.engine.launchers import Capturer
from specdec.ops.graphs import capture_graph
from specdec.targets.target import load_target
from specdec.targets.tile_graphs import TileGraphs


@pytest.fixture
def cuda(monkeypatch):
    """A card on which 2 of the reserved bytes are idle."""
    cuda = MagicMock()
    cuda.memory_reserved.return_value, cuda.memory_allocated.return_value = 6, 4
    cuda.mem_get_info.return_value = 4, 10
    names = "memory_reserved memory_allocated mem_get_info empty_cache CUDAGraph graph_pool_handle Stream stream device"
    for name in [*names.split(), "current_stream"]:
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    return cuda


@pytest.mark.parametrize(("unreserved", "releases"), [(4, False), (1, True)])
def test_idle_memory_is_released_only_where_it_is_most_of_what_is_free(cuda, unreserved, releases):
    cuda.mem_get_info.return_value = unreserved, 10
    _, was_released = capture_graph(lambda: cuda.empty_cache.called, pool=None)
    assert was_released == releases


def test_a_capture_begins_outside_inference_mode_and_runs_inside_it(cuda):
    graph, modes = cuda.CUDAGraph(), []
    graph.capture_begin.side_effect = lambda *_, **__: modes.append(torch.is_inference_mode_enabled())
    runner = SimpleNamespace(decoder=SimpleNamespace(rehearsal=nullcontext), state=SimpleNamespace(device=None))
    with torch.inference_mode():
        assert Capturer(runner)(lambda: modes.append(torch.is_inference_mode_enabled()) or 7) == (graph, 7)
    assert modes == [True, False, True]
    assert [name for name, *_ in graph.method_calls] == ["capture_begin", "capture_end", "replay"]


def test_a_capture_that_fails_is_ended(cuda):
    was_collecting = gc.isenabled()
    with pytest.raises(ZeroDivisionError):
        capture_graph(lambda: 1 / gc.isenabled(), pool=None)
    assert cuda.CUDAGraph().capture_end.called and gc.isenabled() == was_collecting


def test_a_tower_with_graphs_is_freed_without_the_cycle_collector(cuda, tmp_path):
    tower = load_target(save_image_target(tmp_path), "cpu").vision
    tower.graphs = TileGraphs(2, TILE, torch.device("cpu"))
    tiles = torch.zeros(1, 3, TILE, TILE, dtype=torch.uint8)  # as those that it captures with
    assert torch.equal(tower([tiles])[0], tower.embed(tiles)[0]) and set(tower.graphs.graphs) == {1, 2}
    parts = [weakref.ref(part) for part in (tower, tower.graphs)]
    del tower
    assert [part() for part in parts] == [None, None]
