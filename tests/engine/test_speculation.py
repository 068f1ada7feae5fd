"""Whatever is drafted, the tokens and the state are those of plain decoding."""

from dataclasses import is_dataclass, replace
from itertools import cycle
from random import Random

import pytest
import torch
from tiny import BranchingDrafter, ScriptedDrafter, tokens

from specdec import Drafter, Proposal, SamplingParams, SpecdecError
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.ops.batch import locate

PROMPTS = [Random(n).choices(range(256), k=n) for n in (1, 2, 3, 19)]
GREEDY = SamplingParams(max_tokens=50, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=3.0, seed=5)


def cached(engine, output):
    indices = torch.arange(len(output.prompt_token_ids) + len(output.token_ids) - 1)
    runner = engine._runner
    cells = locate(runner.state.page_table, 16, torch.tensor(output.slot), indices)
    return torch.stack([tensor[cells] for tensor in runner.cache.keys + runner.cache.values])


def poison(engine):
    free = torch.tensor([0, *engine._scheduler.pool.free])
    for cache in (engine._runner.cache, engine._runner.drafter.cache):
        for tensor in cache.keys + cache.values:
            tensor.unflatten(0, (-1, 16))[free] = torch.nan


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_every_kept_length_commits_what_plain_decoding_would(build, params):
    plain = build()
    answers = plain.generate(PROMPTS, params)
    for right in range(8):
        engine = build(ScriptedDrafter(answers, [right], block_size=8))
        for output, answer in zip(engine.generate(PROMPTS, params), answers):
            assert output.token_ids == answer.token_ids
            assert set(output.step_lengths[:-1]) == {right + 1} and sum(output.step_lengths) == 49
            assert output.refused_ids[0] == (None if right == 7 else (answer.token_ids[right + 1] + 1) % 272)
            torch.testing.assert_close(cached(engine, output), cached(plain, answer), atol=1e-4, rtol=0)


def test_a_step_without_a_draft_follows_a_long_one(build):
    answers = build().generate(PROMPTS, GREEDY)
    outputs = build(ScriptedDrafter(answers, [15, 0, 3, None, 15, None], block_size=16)).generate(PROMPTS, GREEDY)
    assert tokens(outputs) == tokens(answers)
    assert all(output.step_lengths == [16, 1, 4, 1, 16, 1, 10] for output in outputs)


def test_a_new_request_inherits_nothing(build, drafter_folder):
    def fresh(**settings):
        return build(DFlashDrafter(DFlashCheckpoint.read(drafter_folder)), max_len=96, **settings)

    params = replace(SAMPLED, max_tokens=20, presence_penalty=0.5)
    answers = fresh().generate(PROMPTS, params)
    assert tokens(answers) == tokens(build().generate(PROMPTS, params))
    assert max(length for answer in answers for length in answer.step_lengths) > 1
    engine = fresh(max_batch=2)
    for steps, (prompt, answer) in enumerate(zip(PROMPTS, answers), 1):
        neighbour = engine.add(PROMPTS[3], params)
        old = SamplingParams(temperature=1, top_k=2, seed=0, stop_token_ids=answer.token_ids[:3], ignore_eos=True)
        cancelled = engine.add([7] * 30, old)
        for _ in range(steps):
            engine.step()
        engine.abort(cancelled)
        length = len(cancelled.token_ids)
        poison(engine)
        [output] = engine.generate([prompt], params)
        while engine.busy:
            engine.step()
        assert output.slot == cancelled.slot and len(cancelled.token_ids) == length
        assert (output.token_ids, output.step_lengths) == (answer.token_ids, answer.step_lengths)
        assert (neighbour.token_ids, neighbour.step_lengths) == (answers[3].token_ids, answers[3].step_lengths)


@pytest.mark.parametrize("kind", ["scripted", "dflash2"])
@pytest.mark.parametrize("limit", [28, 32])  # with a window, or without, it ends at a page's edge
def test_the_context_limit_ends_a_request_and_spares_its_neighbour(build, drafter_folder, kind, limit):
    prompts = [Random(n).choices(range(256), k=n) for n in range(limit - 5, limit)]
    *answers, beside = build().generate([*prompts, [5]], GREEDY)
    scripted = ScriptedDrafter([*answers, beside], [3, 1])
    drafter = scripted if kind == "scripted" else DFlashDrafter(DFlashCheckpoint.read(drafter_folder))
    engine = build(drafter, max_len=limit, max_batch=2)
    for prompt, answer in zip(prompts, answers):
        output, neighbour = engine.generate([prompt, [5]], GREEDY)
        assert (output.token_ids, output.finish_reason) == (answer.token_ids[: limit - len(prompt)], "length")
        assert neighbour.token_ids == beside.token_ids[: limit - 1]
    for length in (limit, limit + 1):
        with pytest.raises(SpecdecError, match="leaves no room in max_len"):
            engine.generate([[5], [1] * length], GREEDY)
    assert not engine.busy


class Guessing(Drafter):
    block_size = 4

    def __init__(self, *guesses):
        self.guesses = cycle(guesses)

    def propose(self, request):
        return Proposal(torch.tensor(next(self.guesses), dtype=torch.int64).expand(len(request.anchors), -1))


def test_short_empty_and_impossible_drafts_are_only_wrong(build):
    drafter = Guessing([1], [], [-5, 10**6, 3], [4, 4])
    engines = [build(drafter), build(drafter)]  # it has no state to attach, so it may be shared
    for engine in engines:
        assert tokens(engine.generate(PROMPTS, GREEDY)) == tokens(build().generate(PROMPTS, GREEDY))


@pytest.mark.parametrize("method", ["__len__", "__bool__"])
def test_a_drafter_that_is_false_is_used(build, method):
    drafter = type("Empty", (Guessing,), {method: lambda _: False})([1, 2, 3])
    assert set(build(drafter).generate(PROMPTS[:1], SamplingParams(4))[0].step_drafts) == {3}


class Scribbling(BranchingDrafter):
    """Overwrites, and then reshapes, all that it is handed."""

    feature_layers = (2,)  # the last layer's are the very states that the head reads

    def spoil(self, *handed):
        for thing in handed:
            if isinstance(thing, torch.Tensor):
                thing.fill_(1).unsqueeze_(0)
            elif is_dataclass(thing):
                self.spoil(*vars(thing).values())
                vars(thing).update(dict.fromkeys(vars(thing)))

    def propose(self, request):
        proposal = super().propose(request)
        self.spoil(request)
        return proposal

    observe = commit = spoil


@pytest.mark.parametrize("draft", ["chain", "tree", "auto"])
def test_nothing_that_a_drafter_writes_changes_the_output(build, draft):
    params = replace(SAMPLED, max_tokens=24, repetition_penalty=1.3)
    answers = build().generate(PROMPTS, params)
    hints = [None, None, None, answers[3].token_ids]
    engine = build(Scribbling(answers), draft=draft, max_batch=3, max_len=64, prefill_tokens=8)
    outputs = engine.generate(PROMPTS, params, hints=hints)
    assert tokens(outputs) == tokens(answers) and max(outputs[0].step_lengths) > 1


def test_our_own_drafters_get_no_copies(build, drafter_folder):
    drafter = DFlashDrafter(DFlashCheckpoint.read(drafter_folder))
    assert build(drafter)._runner.drafter is drafter


def test_a_draft_longer_than_the_block_is_refused(build):
    engine = build(Guessing([1, 2, 3, 4]))
    with pytest.raises(SpecdecError, match="at most 3"):
        engine.generate(PROMPTS, GREEDY)
    assert not engine.busy


def test_an_engine_refuses_a_drafter_that_a_newer_one_took(build, drafter_folder):
    drafter = DFlashDrafter(DFlashCheckpoint.read(drafter_folder))
    older, newer = build(drafter), build(drafter)
    assert tokens(newer.generate(PROMPTS, GREEDY)) == tokens(build().generate(PROMPTS, GREEDY))
    with pytest.raises(SpecdecError, match="its own drafter"):
        older.generate(PROMPTS, GREEDY)


def test_a_drafter_can_rebuild_each_sequence_from_what_it_is_told(build):
    class Following(ScriptedDrafter):
        def reset(self, slot):
            super().reset(slot)
            sequences[slot] = []

        def observe(self, batch, tokens, features):
            self.rows = tokens.split(batch.offsets.diff().tolist())

        def commit(self, batch, kept):
            for slot, row, count in zip(batch.slots.tolist(), self.rows, kept.tolist()):
                sequences[slot] += row[:count].tolist()

    sequences, answers = {}, build().generate(PROMPTS, GREEDY)
    for output in build(Following(answers, [3, 0, 1]), prefill_tokens=4).generate(PROMPTS, GREEDY):
        assert sequences[output.slot] == output.prompt_token_ids + output.token_ids[:-1]
