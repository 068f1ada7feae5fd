"""Random weights and forced acceptance throughout."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from composing import settings_given
from tiny import save_drafter, save_target

from specdec import SpecdecError
from specdec.bench import serving
from specdec.bench.shapes import drafter_config, shape_folder
from specdec.commands import bench
from specdec.ops.table import load_ops
from specdec.sampling.params import SamplingParams
from specdec.targets.config import read_target_config
from specdec.targets.target import empty_decoder


def test_the_shipped_shape_is_the_8b_model():
    config = read_target_config(shape_folder("qwen3-8b"))
    decoder = empty_decoder(config, load_ops("reference"), torch.device("meta"), torch.bfloat16)
    assert sum(weight.numel() for weight in decoder.parameters()) == 8_190_735_360
    drafter_config("qwen3-8b").check_fits(config)


def test_both_suites_through_the_command(tmp_path):
    shape = save_target(tmp_path / "shape", "qwen3")
    shutil.copy(save_drafter(tmp_path / "drafter", shape, "dflash2") / "config.json", shape / "drafter.json")
    standard = {"shape": shape, "prompt_tokens": 128, "new_tokens": 6, "fewest_kept": 2, "setup.format": "bf16"}
    own = {
        "rates": "[50,2000.5]",
        "requests": 4,
        "max_batch": 2,
        "shared_tokens": 70,
        "first_token_lengths": "[64,130]",
    }
    keys = [f"standard.{k}={v}" for k, v in standard.items()] + [f"serving.{k}={v}" for k, v in own.items()]
    bench.main(*settings_given("bench", "device=cpu", f"out={tmp_path}/out", "suites=[serving,first_token]", *keys))
    suites = json.loads((tmp_path / "out/bench.json").read_text())["suites"]
    assert [row["arrivals_per_second"] for row in suites["serving"]] == [50, 2000.5]
    for row in suites["serving"]:
        assert row["cached_share"] == 3 / 4 * 64 / 128, "all but the first, and nothing from an earlier run"
        assert row["tokens_per_second"] == pytest.approx(6 * row["served_per_second"])
        assert 0 < row["first_token_p50_ms"] <= row["first_token_p99_ms"] and row["between_tokens_p50_ms"] > 0
    assert [(row["prompt_tokens"], row["cached_tokens"]) for row in suites["first_token"]] == [(64, 0), (130, 128)]


def test_a_wait_counts_from_the_arrival_though_the_engine_is_in_a_step(monkeypatch):
    class OneAtATime:
        """A step takes a second, and gives the oldest request one of its two tokens."""

        def __init__(self):
            self.now, self.queue, self.ids = 0.0, [], iter(range(9))

        busy = property(lambda self: bool(self.queue))

        def add(self, prompt, params):
            output = SimpleNamespace(request_id=next(self.ids), prompt_token_ids=prompt, token_ids=[], cached_tokens=0)
            self.queue += [output, output]
            return output

        def step(self):
            self.now += 1
            output = self.queue.pop(0)
            output.token_ids.append(0)
            output.last_token_at = self.now
            return [output]

    engine = OneAtATime()
    monkeypatch.setattr(serving, "perf_counter", lambda: engine.now)
    monkeypatch.setattr(serving, "sleep", lambda seconds: setattr(engine, "now", engine.now + seconds))
    row = serving.summarize(serving.serve(engine, [[1]] * 3, SamplingParams(), [1.0, 1.5, 9.0]))
    assert (row["first_token_p50_ms"], row["first_token_p99_ms"]) == pytest.approx((1000, 2470))  # of 1, 2.5 and 1 s
    assert (row["between_tokens_p99_ms"], row["served_per_second"]) == pytest.approx((1000, 3 / 10))


@pytest.mark.parametrize("changes", [{"rates": [0]}, {"rates": []}, {"requests": 0}, {"first_token_lengths": [0]}])
def test_bad_settings_are_refused(changes):
    good = {"rates": [1], "requests": 1, "max_batch": 1, "shared_tokens": 0, "first_token_lengths": [1]}
    with pytest.raises(SpecdecError, match=f"serving.{next(iter(changes))}"):
        serving.ServingSettings(**good | changes)
