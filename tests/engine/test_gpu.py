"""Graph replay against the eager step and the CPU's references, in float32.

Every model here has the same sizes, because each new shape costs a compilation.
"""

import weakref
from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch
from tiny import ScriptedDrafter, save_drafter, save_target, tokens

from specdec import Engine, SamplingParams

pytestmark = pytest.mark.gpu

SIZES = {"max_batch": 6, "max_len": 160, "page_size": 32, "prefill_tokens": 48}
KINDS = ["plain", "scripted", "dflash", "dflash2"]
CONTROLS = [
    {},
    {"temperature": 1.5},
    {"temperature": 1.0, "top_k": 5},
    {"temperature": 1.0, "top_p": 0.7},
    {"temperature": 1.0, "min_p": 0.2},
    {"repetition_penalty": 1.5},
    {"temperature": 1.0, "frequency_penalty": 0.7},
    {"presence_penalty": 1.0},
    {"temperature": 2.0, "stop_token_ids": list(range(8))},
    {"temperature": 2.0, "top_p": 0.9, "repetition_penalty": 1.2},
]
PROMPTS = [Random(n).choices(range(64), k=n) for n in (1, 70, 2, 33, 3, 100, 17, 31, 8, 150)]
PARAMS = [SamplingParams(max_tokens=12 + 7 * i % 20, seed=i, **controls) for i, controls in enumerate(CONTROLS)]


def steps(outputs):
    return [(output.token_ids, output.step_lengths, output.finish_reason) for output in outputs]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    target = save_target(folder / "target", "qwen3")
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
    drafters = {
        "plain": None,
        "dflash": save_drafter(folder / "dflash", target, **layers),
        "dflash2": save_drafter(folder / "dflash2", target, "dflash2", selector_top_k=16, **layers),
    }
    answers = Engine.from_pretrained(target, None, "cpu", **SIZES).generate(PROMPTS, PARAMS)

    def build(kind, device="cuda", **settings):
        drafter = ScriptedDrafter(answers, [3, 0, 1, 3, 2]) if kind == "scripted" else drafters[kind]
        return Engine.from_pretrained(target, drafter, device, "float32", **SIZES | settings)

    return build


@pytest.fixture(scope="module")
def expected(build):
    return cache(lambda kind: build(kind, "cpu").generate(PROMPTS, PARAMS))


@pytest.mark.parametrize("kind", KINDS)
def test_the_eager_step_equals_the_references(build, expected, kind):
    engine = build(kind, graphs=False, overlap=False)
    assert engine.target.decoder.ops.backend == "triton" and not engine.uses_graphs
    outputs = engine.generate(PROMPTS, PARAMS)
    assert tokens(outputs) == tokens(expected("plain"))
    assert steps(outputs) == steps(expected(kind))
    assert (max(length for output in outputs for length in output.step_lengths) > 1) == (kind != "plain")


@pytest.mark.parametrize("kind", KINDS)
def test_replay_equals_the_references_as_the_batch_changes(build, expected, kind):
    engine = build(kind)
    assert engine.uses_graphs
    assert steps(engine.generate(PROMPTS, PARAMS)) == steps(expected(kind))
    for rows in (1, 3, 5):  # 3 and 5 are padded
        assert steps(engine.generate(PROMPTS[:rows], PARAMS[:rows])) == steps(expected(kind)[:rows])
    alone = [engine.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS)]
    assert steps(alone) == steps(expected(kind))
    assert {rows for rows, _, _ in engine._launch.graphs} >= {1, 4, 6}
    assert len({mode for _, mode, _ in engine._launch.graphs}) == 4


@pytest.mark.parametrize("settings", [{}, {"draft": "tree", "tree_nodes": 8}])
def test_replay_recycles_as_the_references_do(build, expected, settings):
    ours, theirs = (build("dflash2", device, recycle=True, **settings) for device in ("cuda", "cpu"))
    outputs = ours.generate(PROMPTS, PARAMS)
    assert tokens(outputs) == tokens(expected("plain"))
    assert steps(outputs) == steps(theirs.generate(PROMPTS, PARAMS))


def test_a_slot_is_reused_while_its_last_step_is_unread(build, expected):
    engine = build("dflash2", max_batch=1, prefix_cache=False)  # no page outlives its request
    engine.warm_up()
    for prompt, params, answer in zip(PROMPTS, PARAMS, expected("dflash2")):
        cancelled = engine.add(PROMPTS[3], replace(params, max_tokens=100, stop_token_ids=None))
        for _ in range(3):
            engine.step()
        engine.abort(cancelled)
        length = len(cancelled.token_ids)
        for kv in (engine._runner.cache, engine._runner.drafter.cache):
            for tensor in kv.keys + kv.values:
                tensor.fill_(torch.nan)
        assert steps(engine.generate([prompt], params)) == steps([answer])
        assert len(cancelled.token_ids) == length > 0


def test_an_engine_outlives_another(build, expected):
    first, second = build("dflash2"), build("plain")
    first.warm_up()
    second.warm_up()
    del second
    torch.cuda.empty_cache()
    assert steps(first.generate(PROMPTS, PARAMS)) == steps(expected("dflash2"))


def test_an_engine_frees_its_memory_at_once(build):
    before = torch.cuda.memory_allocated()
    engine = build("dflash2", cache_tokens=2**20)
    engine.generate(PROMPTS[:2], PARAMS[:2])
    assert torch.cuda.memory_allocated() - before > 2**30
    runner = weakref.ref(engine._runner)
    del engine
    assert runner() is None
    assert torch.cuda.memory_allocated() - before < 2**27  # cuBLAS may keep a workspace for each stream


def test_the_host_waits_for_nothing_but_results(build, expected):
    engine = build("dflash2")
    engine.generate(PROMPTS, PARAMS)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = engine.generate(PROMPTS, PARAMS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert steps(outputs) == steps(expected("dflash2"))


@pytest.mark.parametrize("draft", ["chain", "tree"])
def test_the_drafters_fp8_cache_changes_no_output(build, expected, draft):
    engine = build("dflash2", drafter_cache_format="fp8", draft=draft)
    assert engine.uses_graphs and tokens(engine.generate(PROMPTS, PARAMS)) == tokens(expected("plain"))


def test_replay_with_an_fp8_cache_equals_the_references(build):
    """But for an output or two, in which a last bit tips a key to the next code and that turns a near-tie."""
    engines = build("dflash2", cache_format="fp8", draft="tree"), build("plain", "cpu", cache_format="fp8")
    ours, theirs = (tokens(engine.generate(PROMPTS, PARAMS)) for engine in engines)
    assert engines[0].uses_graphs and sum(a != b for a, b in zip(ours, theirs)) <= 2
