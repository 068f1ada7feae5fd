"""Speculation on a hybrid target against transformers' plain decoding. Acceptance is forced by a script."""

from dataclasses import fields
from itertools import cycle, islice
from random import Random

import pytest
import torch
from engine.test_backends import HostReads
from tiny import ScriptedDrafter, save_drafter, tokens
from tiny_hybrid import FULL, LINEAR, load_reference, reference_answer, save_hybrid
from torch.utils._python_dispatch import _disable_current_modes

from specdec import Engine, SamplingParams, SpecdecError
from specdec.engine.settings import EngineSettings
from specdec.ops.table import Ops, load_ops
from specdec.sampling.sampler import Mode
from specdec.targets.target import load_target

PROMPTS = [Random(n).choices(range(256), k=n) for n in (1, 2, 3, 41)]
LENGTH = 70
PARAMS = SamplingParams(LENGTH, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hybrid"), layer_types=[LINEAR, FULL, LINEAR])


@pytest.fixture(scope="module")
def answers(folder):
    model = load_reference(folder)
    return [reference_answer(model, prompt, LENGTH) for prompt in PROMPTS]


@pytest.fixture(params=["replay", "snapshots"])
def build(request, target):
    defaults = {"max_batch": 4, "max_len": 128, "page_size": 16, "overlap": True, "recurrent_cache": request.param}
    return lambda drafter=None, **settings: Engine(target, drafter, EngineSettings(**defaults | settings))


def poison(engine):
    cache = engine._runner.cache
    states = getattr(cache.recurrent, "snapshots", None) or [x for ring in cache.recurrent.rings for x in ring[:4]]
    for tensor in (*cache.keys, *cache.values, *cache.recurrent.histories, *states):
        tensor.fill_(torch.nan)


def test_plain_decoding(build, answers):
    assert tokens(build(overlap=False).generate(PROMPTS, PARAMS)) == tokens(answers)


@pytest.mark.parametrize("kept", range(1, 17))
def test_every_kept_length(build, answers, kept):
    outputs = build(ScriptedDrafter(answers, [kept - 1], 16)).generate(PROMPTS, PARAMS)
    assert tokens(outputs) == tokens(answers)
    assert all(set(output.step_lengths[:-1]) == {kept} for output in outputs)


@pytest.mark.parametrize(
    ("block_size", "schedule"), [(16, [15, 0, 3, None, 15, None, None, 7]), (32, [31, 15, None, 0]), (2, [1, 0, 1])]
)
def test_mixed_lengths_and_draftless_steps(build, answers, block_size, schedule):
    outputs = build(ScriptedDrafter(answers, schedule, block_size)).generate(PROMPTS, PARAMS)
    assert tokens(outputs) == tokens(answers)
    lengths = outputs[0].step_lengths[:-1]
    assert lengths == [1 + (right or 0) for right in islice(cycle(schedule), len(lengths))]


@pytest.mark.parametrize("prefill_tokens", [1, 2, 7])
def test_a_prompt_is_read_in_chunks_while_others_decode(build, answers, prefill_tokens):
    engine = build(ScriptedDrafter(answers, [7, 2, 5], 8), prefill_tokens=prefill_tokens)
    assert tokens(engine.generate(PROMPTS, PARAMS)) == tokens(answers)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_slot_is_reused_after_its_request_ends_or_is_cancelled(build, answers, overlap):
    """With overlap, one more step runs on the slot of a request that has ended."""
    engine = build(ScriptedDrafter(answers, [15, 4, 11], 16), max_batch=1, overlap=overlap, prefill_tokens=30)
    assert tokens(engine.generate(PROMPTS[::-1], PARAMS)) == tokens(answers[::-1])
    for steps, prompt, answer in zip((1, 3, 5, 6), PROMPTS, answers):  # the first ends in the middle of prefill
        cancelled = engine.add(PROMPTS[3], PARAMS)
        for _ in range(steps):
            engine.step()
        engine.abort(cancelled)
        assert cancelled.finish_reason == "abort"
        poison(engine)
        assert tokens(engine.generate([prompt], PARAMS)) == [answer.token_ids]


def test_padding_rows_harm_no_request(build, answers):
    """A graph's batch is filled up with rows that share one slot."""
    engine = build(ScriptedDrafter(answers, [7, 2], 8))
    launch, padding = engine._launch, [engine._runner.state.padding_slot] * 2

    def padded(slots, *rest):
        step = launch(slots + padding, *rest)
        return step._replace(result=step.result[: len(slots)])

    engine._launch = padded
    assert tokens(engine.generate(PROMPTS, PARAMS)) == tokens(answers)


def test_a_dflash_drafter_leaves_sampled_output_as_it_is(folder, tmp_path):
    params = SamplingParams(40, temperature=20, seed=1, ignore_eos=True)
    drafter = save_drafter(tmp_path, folder, "dflash2", selector_top_k=200)
    plain, drafted = (Engine.from_pretrained(folder, d, "cpu").generate(PROMPTS, params) for d in (None, drafter))
    assert tokens(drafted) == tokens(plain)
    assert max(length for output in drafted for length in output.step_lengths) > 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off; test_hybrid_gpu.py runs the kernels")
def test_the_triton_kernels_decode_as_transformers_does(tmp_path, interpreter_loop_bounds, fla_loop_counters):
    folder = save_hybrid(tmp_path, layer_types=[LINEAR, FULL], linear_num_key_heads=1, linear_num_value_heads=2)
    answer = reference_answer(load_reference(folder), PROMPTS[2], 23)
    drafter = ScriptedDrafter([answer], [7, 2, 7, 0], 8)
    engine = Engine.from_pretrained(folder, drafter, "cpu", "float32", max_len=26, page_size=16, backend="triton")
    assert tokens(engine.generate([PROMPTS[2]], PARAMS)) == [answer.token_ids]
    assert engine._runner.cache.recurrent.folded[0] > len(PROMPTS[2]), "it has flushed"


@pytest.mark.parametrize("cache", ["replay", "snapshots"])
def test_between_its_ops_a_step_never_reads_the_device(tmp_path, cache, monkeypatch):
    def unwatched(op):
        def call(*args):
            with _disable_current_modes():
                return op(*args)

        return call

    ops = Ops("reference", *(unwatched(getattr(load_ops("reference"), field.name)) for field in fields(Ops)[1:]))
    monkeypatch.setattr("specdec.targets.target.choose_ops", lambda *_: ops)
    folder = save_hybrid(tmp_path / "target", images=True)
    runner = Engine.from_pretrained(folder, save_drafter(tmp_path, folder), "cpu", recurrent_cache=cache)._runner
    slots = torch.full((2,), runner.state.padding_slot)
    with HostReads() as reads:
        runner.step(slots, Mode())
    assert reads.found == []


def test_memory_at_window_16_is_under_two_states(tmp_path, answers):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "layer_types": [LINEAR, FULL]}
    target, state = load_target(save_hybrid(tmp_path, **sizes), "cpu", "bfloat16"), 4 * 128 * 128 * 4
    replay, snapshots = (
        Engine(target, ScriptedDrafter(answers, [0], 16), EngineSettings(recurrent_cache=kind))._runner.cache.recurrent
        for kind in ("replay", "snapshots")
    )
    assert state < replay.bytes_per_slot < 2 * state
    assert snapshots.bytes_per_slot > 16 * state


def test_states_come_out_of_the_caches_memory(build, answers, monkeypatch):
    drafter = ScriptedDrafter(answers, [0], 16)
    states = sum(tensor.nbytes for tensor in build(drafter)._runner.cache.recurrent.tensors)
    page = 16 * 2 * 2 * 32 * 4  # of the one attention layer
    monkeypatch.setattr("specdec.engine.settings.CACHE_SHARE_OF_FREE_MEMORY", 1)
    monkeypatch.setattr("specdec.engine.settings.free_bytes", lambda _: states + 10 * page)
    assert build(drafter)._layout.pages == 1 + 10
    with pytest.raises(SpecdecError, match=r"recurrent states of 40 requests .* lower max_batch"):
        build(drafter, max_batch=40)


def test_bad_settings_are_refused(folder, answers, tmp_path):
    for drafter in (ScriptedDrafter(answers, [0], 33), save_drafter(tmp_path, folder, block_size=33)):
        with pytest.raises(SpecdecError, match=r"32 tokens at once.* smaller block size"):
            Engine.from_pretrained(folder, drafter, "cpu")
    with pytest.raises(SpecdecError, match="replay, snapshots"):
        Engine.from_pretrained(folder, recurrent_cache="ring")
    with pytest.raises(SpecdecError, match="'cuda' is not available"):
        Engine.from_pretrained(folder, device="cpu", backend="cuda")
