"""Random weights and forced acceptance throughout."""

import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from tiny import ScriptedDrafter, save_drafter, save_target
from tiny_hybrid import FULL, LINEAR, save_hybrid

from specdec import Engine, SamplingParams
from specdec.bench.check import RandomWeightsJudge, check_decoding, without_repeats
from specdec.bench.decoding import Setup, StandardSettings, Workload, time_decoding, time_ladder, with_forced_acceptance
from specdec.bench.profile import least_bytes, own_times, profile_steps, step_rows
from specdec.bench.shapes import drafter_config, random_drafter, random_target, shape_folder
from specdec.cache.recurrent import ReplayCache
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.engine.launchers import Launcher
from specdec.engine.settings import EngineSettings
from specdec.errors import SpecdecError
from specdec.ops.table import load_ops
from specdec.targets.config import read_target_config
from specdec.targets.target import empty_decoder

CPU = torch.device("cpu")
BEST = Setup("dflash2", "replay", "auto", overlap=True, format="fp8", fuse_quantization=True)


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = save_hybrid(tmp_path_factory.mktemp("shape"), tokenizer=False)
    drafter = save_drafter(tmp_path_factory.mktemp("drafter"), folder, "dflash2", block_size=8)
    shutil.copy(drafter / "config.json", folder / "drafter.json")
    return str(folder)


def standard(shape, ladder=None, new_tokens=60, fewest_kept=4):
    return StandardSettings(shape, "auto", [1, 3], 20, new_tokens, fewest_kept, 0.0, 1.0, BEST, ladder or {})


def test_the_shipped_shape_is_the_4b_model():
    config = read_target_config(shape_folder("qwen3.5-4b"))
    decoder = empty_decoder(config, load_ops("reference"), torch.device("meta"), torch.bfloat16)
    assert (sum(config.recurrent), config.attention_layers, config.recurrent[3]) == (24, 8, False)
    assert sum(weight.numel() for weight in decoder.layers.parameters()) == pytest.approx(3.57e9, rel=0.01)
    drafter_config("qwen3.5-4b").check_fits(config)


def test_a_generic_shape_says_what_is_timed(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("specdec.bench.shapes.log.warning", lambda line, *values: warnings.append(line % values))
    for family in ("llama", "mixtral"):
        random_target(str(save_target(tmp_path / family, family)), CPU, torch.float32)
    assert len(warnings) == 1 and "a dense Llama" in warnings[0] and "'mixtral'" in warnings[0]


def test_forcing_draws_each_length_evenly_and_skips_no_work(shape):
    torch.manual_seed(0)
    target, calls = random_target(shape, CPU, torch.float32), Counter()
    drafter = DFlashDrafter(random_drafter(shape, "dflash2", CPU, torch.float32))
    engine = Engine(with_forced_acceptance(target, 4, 8), drafter, EngineSettings(max_batch=8))
    for name, module in (("head", target.decoder.lm_head), ("drafter", drafter.model)):
        module.register_forward_hook(lambda *_, name=name: calls.update([name]))
    outputs = engine.generate([[index] for index in range(8)], SamplingParams(200, ignore_eos=True))
    kept = Counter(length for output in outputs for length in output.step_lengths[:-1])
    assert kept.keys() == {4, 5, 6, 7, 8} and min(kept.values()) > 0.13 * kept.total()
    steps = max(len(output.step_lengths) for output in outputs)
    assert calls == {"drafter": steps, "head": 1 + 2 * steps}
    assert len({tuple(output.step_lengths) for output in outputs}) == 8


def test_the_timed_target_is_lossless_once_forcing_is_off(shape):
    target, params = Workload(standard(shape), BEST, CPU).target, SamplingParams(50, ignore_eos=True)
    with_forced_acceptance(target, 8, 8)
    (plain,) = Engine(target).generate([[1, 2, 3]], params)
    (drafted,) = Engine(target, ScriptedDrafter([plain], range(8), 8)).generate([[1, 2, 3]], params)
    assert drafted.token_ids == plain.token_ids and drafted.step_lengths[:8] == [1, 2, 3, 4, 5, 6, 7, 8]


def check(shape, device=CPU, batch=1, dtype="auto", **changes):
    torch.manual_seed(0)
    (row,) = check_decoding(replace(standard(shape), dtype=dtype, batch_sizes=[batch], **changes), device)
    return row


@pytest.mark.parametrize("changes", [{"batch": 2, "dtype": "bfloat16"}, {"temperature": 1.0, "top_p": 0.7}])
def test_the_check_keeps_every_length_in_spite_of_near_ties(shape, changes):
    row = check(shape, **changes)
    assert (row["kept_lengths"], row["tokens"], row["graph_replay"]) == (8, 37 * row["batch"], "no graphs")
    assert row["widest_gap"] < 1 and (row["near_ties"] > 0 or "temperature" in changes)


@pytest.mark.parametrize("changes", [{}, {"temperature": 0.3, "top_p": 0.7}])
def test_the_check_finds_refused_drafts_in_the_state(shape, monkeypatch, changes):
    def mix(cache, layer, inputs, weight, batch, right=ReplayCache.mix):
        out = right(cache, layer, inputs, weight, batch)
        if not batch.is_prefill and batch.width > 1:
            cache.histories[layer][batch.slots] = inputs.qkv[-1]
        return out

    monkeypatch.setattr(ReplayCache, "mix", mix)
    with pytest.raises(SpecdecError, match=r"batch 1: speculation gave .* no near-tie explains"):
        check(shape, **changes)


def test_a_loop_counts_once():
    loop = SimpleNamespace(token_ids=[5, 1, 2, 1, 2, 1])
    assert without_repeats(torch.tensor([[0.5, 0, 0, 0, 0, 0]]), [loop]).tolist() == [0.5, 0, 0]


def test_the_check_finds_many_small_errors(shape, monkeypatch):
    def gaps(judge, output, params):
        return torch.rand(37) / 10 + (0.5 if max(output.step_lengths) > 1 else 0)

    monkeypatch.setattr(RandomWeightsJudge, "shares", gaps)
    with pytest.raises(SpecdecError, match="speculation's mean gap"):
        check(shape)


def test_deep_random_weights_leave_the_check_a_narrow_bound(tmp_path, shape):
    folder = save_hybrid(tmp_path, tokenizer=False, layer_types=[LINEAR, LINEAR, LINEAR, FULL] * 8)
    shutil.copy(f"{shape}/drafter.json", folder)
    torch.manual_seed(0)
    workload = Workload(standard(str(folder)), replace(BEST, drafter="none"), CPU)
    unrelated = SimpleNamespace(prompt_token_ids=[1, 2, 3], token_ids=list(range(20)))
    assert RandomWeightsJudge(workload, 20).shares(unrelated, workload.params(20)).median() > 2


def test_the_check_finds_a_graph_that_is_not_the_eager_step(shape, monkeypatch):
    class Stale(Launcher):
        """As if capture had frozen the drafter's table of lengths."""

        bucket, padding = staticmethod(lambda rows: rows), -1

        def __call__(self, *arguments):
            with monkeypatch.context() as patch:
                patch.setattr(self.runner.drafter, "wanted", torch.full_like(self.runner.drafter.wanted, 2), False)
                return super().__call__(*arguments)

    monkeypatch.setattr("specdec.bench.check.GraphLauncher", Stale)
    monkeypatch.setattr(
        "specdec.engine.engine.Launcher",
        lambda runner, rows: (Stale if runner.drafter.block_size > 1 else Launcher)(runner, rows),
    )
    with pytest.raises(SpecdecError, match="graph replay and the eager step differ in request 0"):
        check(shape)


def test_the_check_needs_every_kept_length(shape, monkeypatch):
    monkeypatch.setattr("specdec.bench.check.rehearsing", lambda launch, *_: launch)
    with pytest.raises(SpecdecError, match=r"the steps of request 0 kept \[1, 1"):
        check(shape)


@pytest.mark.gpu
def test_the_check_passes_with_graphs(shape):
    row = check(shape, torch.device("cuda", 0), batch=3)
    assert (row["kept_lengths"], row["graph_replay"]) == (8, "equals eager")


def test_rates_count_the_tokens_of_one_user(shape):
    for row in time_decoding(standard(shape, fewest_kept=8), CPU):
        assert row["tokens_per_step"] == 8
        assert row["tokens_per_second"] == pytest.approx(8000 / row["step_ms"])


def test_each_rung_keeps_the_changes_below_it(shape):
    settings = standard(shape, {"plain": {"drafter": "none", "overlap": False}, "draft": {"drafter": "dflash"}}, 16, 8)
    assert settings.rungs()["draft"] == replace(BEST, drafter="dflash", overlap=False)
    per_step = [round(row["tokens_per_second"] * row["step_ms"] / 1000) for row in time_ladder(settings, CPU)]
    assert per_step == [1, 1, 8, 8]


@pytest.mark.parametrize("rounded", [None, "cache_format", "drafter_cache_format"])
def test_the_byte_floor_grows_by_the_cache_of_both_models(shape, rounded):
    workload = Workload(standard(shape), replace(BEST, **{rounded: "fp8"} if rounded else {}), CPU)
    with workload.decoding(1) as (engine, _):
        caches = engine._runner.cache.entries, workload.drafter.cache.entries
        assert [cache.itemsize == 1 for cache in caches] == [
            rounded == "cache_format",
            rounded == "drafter_cache_format",
        ]
        assert least_bytes(workload, [30]) - least_bytes(workload, [20]) == sum(x[:, :10].nbytes for x in caches)


def test_the_byte_floor_counts_quantized_weights_as_stored(shape):
    floors = {}
    for format in ("bf16", "fp8"):  # bf16 leaves the weights as they are: float32 here
        workload = Workload(standard(shape), replace(BEST, format=format), CPU)
        with workload.decoding(1):
            floors[format] = least_bytes(workload, [])
    assert 0.25 < floors["fp8"] / floors["bf16"] < 0.5


def test_kernels_that_overlap_are_not_counted_twice():
    spans = [("early", 1.0, 7.0), ("first", 0.0, 5.0), ("after a gap", 9.0, 10.0)]
    assert list(own_times(spans)) == [("first", 5.0), ("early", 2.0), ("after a gap", 1.0)]


def test_a_profile_is_per_step_and_largest_first():
    rows = step_rows([("small", 1.0), ("small", 1.0), ("large", 6.0)] * 10, wall=10.0, floor=5.0)
    assert [(row["part"], row["launches"], row["share_of_step"]) for row in rows[1:]] == [
        ("all kernels", 3, 0.8),
        ("byte floor", 0, 0.5),
        ("large", 1, 0.6),
        ("small", 2, 0.2),
    ]


@pytest.mark.gpu
def test_a_profile_sees_the_kernels_inside_the_graph(shape):
    rows = profile_steps(standard(shape, new_tokens=200), torch.device("cuda", 0))
    wall, busy, floor = rows[:3]
    assert 0 < floor["microseconds"] < busy["microseconds"] and wall["launches"] > 30
