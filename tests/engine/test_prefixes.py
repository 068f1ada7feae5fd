"""With the prefix cache, a request has the tokens, the drafts and the cache that it has alone and without it."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import cycle
from random import Random

import pytest
import torch
from tiny import save_drafter, save_target, tokens
from tiny_eagle3 import random_eagle3
from tiny_hybrid import FULL, LINEAR, chat, noise, save_hybrid
from tiny_qwen_vl import save_qwen_vl
from tiny_vision import save_image_target

from specdec import DFlashDrafter, Drafter, Engine, SamplingParams, SpecdecError
from specdec.drafters.methods import read_checkpoint
from specdec.drafters.ngram import NgramDrafter
from specdec.drafters.small_model import ModelDrafter
from specdec.engine import prefixes, reservations
from specdec.engine.chooser import Chooser
from specdec.engine.drafts import CHAIN, NO_DRAFT
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.evaluation.shared import kept_engine
from specdec.evaluation.timing import decode
from specdec.ops.batch import locate
from specdec.storage.journal import compute_anew
from specdec.targets.frontend import tile_spans
from specdec.targets.target import load_target

PAGE = 16
TEXT = Random(0).choices(range(64), k=90)
FEW = SamplingParams(4, ignore_eos=True)
CONTROLS = [{}, {"temperature": 3.0}, {"repetition_penalty": 3.0}, {"temperature": 1.0, "frequency_penalty": 1.0}]
SAVERS = {
    "dense": lambda folder: save_target(folder, "qwen3"),
    "generic": lambda folder: save_target(folder, "gemma2", sliding_window=20),
    "hybrid": lambda folder: save_hybrid(folder, images=True, layer_types=[LINEAR, FULL, LINEAR]),
    "deepstack": lambda folder: save_qwen_vl(folder, "qwen3_vl"),
    "tiled": save_image_target,
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder_of = cache(lambda model: SAVERS[model](tmp_path_factory.mktemp(model)))
    target_of = cache(lambda model, device: load_target(folder_of(model), device, "float32"))

    @cache
    def checkpoint_of(model, kind):
        folder, target = tmp_path_factory.mktemp(kind), folder_of(model)
        if kind == "eagle3":
            random_eagle3(folder, target, layer={"num_hidden_layers": 2})
        else:
            save_drafter(folder, target, kind, selector_top_k=16)
        return read_checkpoint(folder, target_of(model, "cpu").config)

    def build(model="dense", drafter=None, device="cpu", **settings):
        if drafter == "model":
            drafter = ModelDrafter(folder_of("dense"), 3)
        elif isinstance(drafter, str):
            drafter = checkpoint_of(model, drafter).new_drafter()
        return Engine(
            target_of(model, device), drafter, EngineSettings(**{"max_len": 160, "page_size": PAGE} | settings)
        )

    build.checkpoint_of = checkpoint_of
    return build


def one_by_one(engine, prompts, params=FEW):
    return [engine.generate([prompt], params)[0] for prompt in prompts]


def cached(outputs):
    return [output.cached_tokens for output in outputs]


def paged_tensors(engine):
    owners = engine._runner, engine._runner.drafter
    return [x for owner in owners if hasattr(owner, "cache") for x in (*owner.cache.keys, *owner.cache.values)]


def prompt_cells(engine, output):
    """The target's and the drafter's. EAGLE-3 writes the last one only in its first step."""
    table = engine._runner.state.page_table
    cells = locate(table, PAGE, output.slot, torch.arange(len(output.prompt_token_ids) - 1, device=table.device))
    return [tensor[cells] for tensor in paged_tensors(engine)]


def check_pages(engine):
    """Each page is free or counted once for each holder. One that nobody may read again is filled with NaN."""
    scheduler, pool = engine._scheduler, engine._scheduler.pool
    held = [page for request in [*scheduler.prefilling, *scheduler.decoding] for page in request.pages]
    assert pool.holders == [held.count(page) for page in range(engine._layout.pages)]
    assert sorted([*pool.free, *set(held)]) == list(range(1, engine._layout.pages))
    assert pool.by_key == {key: page for page, key in pool.keys.items()}
    for tensor in paged_tensors(engine):
        tensor.unflatten(0, (-1, PAGE))[[page for page in pool.free if page not in pool.keys]] = torch.nan


def churn(build, model, drafter, device, **settings):
    """Prompts that part at and around the ends of pages come and go, in a cache that holds a few of them."""
    random, prompts = Random(f"{model} {drafter} {settings}"), []
    tolerance = 2e-3 if device == "cpu" else 5e-2  # a GPU's kernels may multiply in TF32
    for stem in (TEXT, TEXT[::-1], TEXT[:32] + TEXT[:50]):
        prompts += [stem[:at] + random.choices(range(64), k=random.choice([0, 1, 20])) for at in (32, 47, 48, 65)]
    params = [SamplingParams(6, seed=i, ignore_eos=True, **random.choice(CONTROLS)) for i in range(len(prompts))]
    plain, alone = build(model, drafter, device, max_batch=1, prefix_cache=False, **settings), []
    for prompt, own in zip(prompts, params):
        [output] = plain.generate([prompt], own)
        alone.append((output, prompt_cells(plain, output)))

    sizes = {"max_batch": 4, "cache_tokens": 13 * PAGE, "prefill_tokens": random.choice([24, 48, 100])}
    engine = build(model, drafter, device, saved_states=3, **sizes | settings)
    scheduler, added, was_full, keys_seen = engine._scheduler, {}, False, set()
    while len(added) < 48 or engine.busy:
        for number in random.choices(range(len(prompts)), k=random.choice([0, 0, 1, 3]) * (len(added) < 48)):
            output = engine.add(prompts[number], params[number])
            added[output.request_id] = output, *alone[number]
        if (running := [*scheduler.prefilling, *scheduler.decoding]) and random.random() < 0.15:
            engine.abort(random.choice([*running, *list(scheduler.waiting)[:1]]).output)
        check_pages(engine)
        for output in engine.step():  # what has just ended is not yet overwritten
            torch.testing.assert_close(
                prompt_cells(engine, output), added[output.request_id][2], atol=tolerance, rtol=0
            )
        was_full |= bool(scheduler.waiting and scheduler.free_slots and not scheduler.prefilling)
        keys_seen |= scheduler.pool.by_key.keys()

    for output, answer, _ in added.values():
        assert output.token_ids == answer.token_ids[: len(output.token_ids)]
        if output.finish_reason != "abort":
            assert (output.token_ids, output.finish_reason) == (answer.token_ids, answer.finish_reason)
            assert "draft" in settings or device != "cpu" or output.refused_ids == answer.refused_ids
    check_pages(engine)
    assert len(scheduler.pool.free) == engine._layout.pages - 1 and sorted(scheduler.free_slots) == [0, 1, 2, 3]
    outputs = [output for output, _, _ in added.values()]
    assert was_full and keys_seen > scheduler.pool.by_key.keys(), "the cache was full, and pages were evicted"
    assert sum(map(bool, cached(outputs))) > 5 and {output.finish_reason for output in outputs} == {"abort", "length"}


@pytest.mark.parametrize(
    ("model", "drafter", "settings"),
    [
        ("dense", None, {}),
        ("dense", "dflash2", {"overlap": True}),
        ("dense", "eagle3", {"overlap": True}),
        ("dense", "eagle3", {"draft": "auto", "tree_nodes": 8}),
        ("dense", "model", {}),
        ("dense", "model", {"lookup": True}),
        ("generic", None, {"overlap": True}),
        ("hybrid", "dflash2", {"overlap": True}),
        ("hybrid", None, {"recurrent_cache": "snapshots"}),
    ],
    ids=str,
)
def test_shared_prefixes_evictions_aborts_and_a_full_cache(build, model, drafter, settings):
    churn(build, model, drafter, "cpu", **settings)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "drafter"), [("dense", "dflash2"), ("dense", "eagle3"), ("hybrid", "dflash2")])
def test_the_same_with_graphs_and_kernels(build, model, drafter, monkeypatch):
    monkeypatch.setitem(prefixes.TOKENS_WORTH_A_PASS, "cuda", 1)
    churn(build, model, drafter, "cuda", overlap=True)


def outgrow(build, monkeypatch, model, drafter, device, **settings):
    """Outputs that begin with little room, of which some end early and some run on until others are paused."""
    monkeypatch.setattr(reservations, "TOKENS_AT_ONCE", 0)
    random = Random(f"{model} {drafter} {settings}")
    prompts = [[*TEXT[: random.choice([1, 17, 20])], last] for last in range(10)]
    params = [SamplingParams(90, seed=i, ignore_eos=True, **random.choice(CONTROLS)) for i in range(len(prompts))]
    params[1::3] = [replace(own, temperature=9.0, stop_token_ids=[1, 2, 3]) for own in params[1::3]]
    alone = build(model, drafter, device, max_batch=1, max_len=112, **settings).generate(prompts, params)

    engine = build(model, drafter, device, max_batch=6, max_len=112, cache_tokens=22 * PAGE, **settings)
    if device == "cpu":  # where no row is padding, so that nothing belongs in the scratch page

        def run_target(embeddings, batch, usual=engine._runner.run_target):
            assert batch.cells.min() >= PAGE
            return usual(embeddings, batch)

        monkeypatch.setattr(engine._runner, "run_target", run_target)
    outputs, paused, most_running = [engine.add(*pair) for pair in zip(prompts, params)], set(), 0
    while engine.busy:
        check_pages(engine)
        engine.step()
        most_running = max(most_running, len(engine._scheduler.decoding))
        paused.update(request.output.request_id for request in engine._scheduler.paused)
    assert paused and most_running > 3, "three fit in full"
    assert tokens(outputs) == tokens(alone) and len(engine._scheduler.pool.free) == engine._layout.pages - 1
    if device == "cpu" and settings.get("draft") != "auto":
        assert [output.refused_ids for output in outputs] == [output.refused_ids for output in alone]


@pytest.mark.parametrize(
    ("model", "drafter", "settings"),
    [
        ("dense", None, {"overlap": True}),
        ("dense", "model", {"overlap": True}),  # whose drafts are all kept
        ("dense", "dflash2", {"draft": "tree", "tree_nodes": 8, "recycle": True}),
        ("dense", "eagle3", {"draft": "auto", "tree_nodes": 8, "overlap": True}),
        ("generic", None, {}),
        ("hybrid", "dflash2", {"overlap": True}),
    ],
    ids=str,
)
def test_requests_that_grow_and_pause_have_the_output_they_have_alone(build, monkeypatch, model, drafter, settings):
    outgrow(build, monkeypatch, model, drafter, "cpu", **settings)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "draft"), [("dense", "chain"), ("dense", "auto"), ("hybrid", "chain")])
def test_they_have_it_with_graphs_and_kernels(build, monkeypatch, model, draft):
    outgrow(build, monkeypatch, model, "dflash2", "cuda", draft=draft, tree_nodes=8 if draft == "auto" else None)


def test_a_drafter_observes_every_token_of_a_request_that_was_paused_between_drafts(build, monkeypatch):
    class Counting(Drafter):
        block_size, observed, checks = 4, {}, []

        def reset(self, slot):
            self.observed[slot] = 0

        def commit(self, batch, kept):
            for slot, count in zip(batch.slots.tolist(), kept.tolist()):
                self.observed[slot] += count

        def propose(self, request):
            self.checks.append([self.observed[slot] for slot in request.batch.slots.tolist()])
            assert self.checks[-1] == request.batch.starts.tolist()

    drafts = cycle([NO_DRAFT, NO_DRAFT, NO_DRAFT, CHAIN, NO_DRAFT, CHAIN, CHAIN])
    monkeypatch.setattr(Chooser, "choose", lambda *_: next(drafts))
    monkeypatch.setattr("specdec.engine.automatic.SECONDS_BETWEEN_CHOICES", 0)
    outgrow(build, monkeypatch, "dense", Counting(), "cpu", draft="auto", tree_nodes=4)
    assert max(map(len, Counting.checks)) > 3


def test_only_what_is_not_cached_is_read(build):
    engine, read = build(), []
    prompts = [TEXT[:48], TEXT[:48], TEXT[:49], [*TEXT[:31], 0, 0], [0, *TEXT[1:48]], TEXT[:1]]
    with engine.target.decoder.register_forward_pre_hook(lambda _, given: read.append(len(given[0]))):
        outputs = one_by_one(engine, prompts, SamplingParams(1))
    assert cached(outputs) == [0, 32, 48, 16, 0, 0] and read == [48, 16, 1, 17, 48, 1]
    assert cached(one_by_one(build(prefix_cache=False), prompts)) == [0] * 6


def test_prompts_of_one_pass_share_pages_and_so_fit_together(build):
    engine = build(cache_tokens=8 * PAGE)
    outputs = [engine.add([*TEXT[:64], last], FEW) for last in range(4)]
    engine.step()
    assert cached(outputs) == [0, 64, 64, 64] and all(tokens(outputs))


def test_the_least_recently_used_prompt_goes_first_and_from_its_end(build):
    first, second, third = (TEXT[at : at + 33] for at in range(3))
    outputs = one_by_one(build(cache_tokens=6 * PAGE), [first, second, first, third, first, second])
    assert cached(outputs) == [0, 0, 32, 0, 32, 16]


def test_eagle3_shares_a_page_only_with_the_token_after_it(build):
    prompts = [[*TEXT[:32], 1, 1], [*TEXT[:32], 2, 2], [*TEXT[:32], 1, 2]]
    assert cached(one_by_one(build(drafter="eagle3"), prompts)) == [0, 16, 32]
    assert cached(one_by_one(build(drafter="dflash2"), prompts)) == [0, 32, 32]


@pytest.mark.parametrize("penalty", [1.0, 5.0], ids=["lookups", "penalties"])
def test_penalties_and_lookups_see_the_cached_part(build, penalty):
    params = SamplingParams(12, repetition_penalty=penalty, ignore_eos=True)
    answers = one_by_one(build(drafter=NgramDrafter(), prefix_cache=False), [TEXT[:49]], params)
    engine = build(drafter=NgramDrafter())
    one_by_one(engine, [TEXT[:49], [0] * 60])  # the second overwrites the slot's tokens
    [output] = one_by_one(engine, [TEXT[:49]], params)
    assert output.cached_tokens == 48 and any(output.step_drafts) == (penalty == 1)
    assert (output.token_ids, output.refused_ids) == (answers[0].token_ids, answers[0].refused_ids)


def test_a_hybrid_saves_its_state_at_a_prompts_last_page_and_where_prompts_part(build):
    prompts = [TEXT[:70], TEXT[:70], TEXT[:90], *([*TEXT[:40], *[last] * 20] for last in range(2))]
    outputs = one_by_one(build("hybrid"), prompts)
    assert cached(outputs) == [0, 64, 64, 0, 32]
    assert tokens(outputs) == tokens(one_by_one(build("hybrid", prefix_cache=False), prompts))


def test_where_a_pass_is_dear_a_short_prompt_is_split_only_once_it_has_come_again(build, monkeypatch):
    monkeypatch.setitem(prefixes.TOKENS_WORTH_A_PASS, "cpu", 64)
    assert cached(one_by_one(build("hybrid"), [TEXT[:40]] * 3 + [TEXT[1:70]] * 2)) == [0, 0, 32, 0, 64]


def test_saved_states_take_no_memory_from_requests(build, monkeypatch):
    roomy = build("hybrid")
    saved, runner = roomy._runner.saved_states, roomy._runner
    one = (saved.states.nbytes + saved.histories.nbytes) // 16
    needed = sum(x.nbytes for x in runner.cache.recurrent.tensors) + runner.cache.entries[:, PAGE:].nbytes
    monkeypatch.setattr("specdec.engine.settings.CACHE_SHARE_OF_FREE_MEMORY", 1)
    for count, found in ((2, 32), (0, 0)):
        monkeypatch.setattr("specdec.engine.settings.free_bytes", lambda _, room=needed + count * one: room)
        engine = build("hybrid")
        assert (engine._layout.pages, engine._layout.saved_states) == (roomy._layout.pages, count)
        assert cached(one_by_one(engine, [TEXT[:40]] * 2)) == [0, found]


@pytest.mark.parametrize("model", ["tiled", "hybrid", "deepstack"])
def test_images_count_by_their_content(build, model):
    first, other = noise(48, 40), noise(48, 40)
    other.putpixel((0, 0), (0, 0, 0))
    tail = "and then some more text"
    chats = [chat("Look:", first, tail), chat("Look:", first.copy(), tail), chat("Look:", other, tail)]
    chats += [chat("Look:", first, "a" * length, other) for length in (1, 1, 9, 9, 30, 30)]  # pages end inside images
    plain, engine, tiles_read = build(model, prefix_cache=False), build(model), []
    outputs = []
    for prompt in chats:
        [answer], read = plain.generate([prompt], FEW), []
        with engine.target.vision.register_forward_pre_hook(lambda _, given, read=read: read.extend(given[0][0])):
            outputs += engine.generate([prompt], FEW)
        tiles_read.append(len(read))
        assert outputs[-1].token_ids == answer.token_ids
        torch.testing.assert_close(prompt_cells(engine, outputs[-1]), prompt_cells(plain, answer), atol=1e-4, rtol=0)
    whole = [(len(output.prompt_token_ids) - 1) // PAGE * PAGE for output in outputs]
    assert cached(outputs)[:3] == [0, whole[1], 0] and cached(outputs)[4::2] == whole[4::2]
    assert tiles_read[1] == 0 < tiles_read[0] == tiles_read[2]
    assert any(0 < count < 2 * tiles_read[0] for count in tiles_read[4::2])


@pytest.mark.parametrize("model", ["tiled", "deepstack"])
def test_the_tower_reads_each_tile_with_the_chunk_that_first_needs_it(build, model):
    prompt = build(model).target.frontend.encode(chat(noise(48, 40), "and", noise(40, 30), "so"))
    whole = build(model, max_len=256)
    [expected] = whole.generate([prompt], FEW)
    for size in (1, 3, 7):
        engine, read = build(model, max_len=256, prefill_tokens=size), []
        with engine.target.vision.register_forward_pre_hook(lambda _, given, read=read: read.append(len(given[0][0]))):
            [output] = engine.generate([prompt], FEW)
        assert read == list(Counter(span.start // size for span in prompt.tile_spans).values())
        torch.testing.assert_close(prompt_cells(engine, output), prompt_cells(whole, expected), atol=1e-4, rtol=0)


def test_a_grey_page_is_found_again_beside_another_image(build):
    page = noise(48, 40).convert("L")
    first, second = one_by_one(build("tiled"), [chat(page, "a" * PAGE), chat(page, "a" * PAGE, noise(40, 30))])
    assert second.cached_tokens >= len(first.prompt_token_ids) - 2 * PAGE > 0


def test_a_tile_is_known_by_its_shape_too_and_tiles_that_touch_span_the_rest():
    wide, tall = torch.zeros(3, 2, 8, dtype=torch.uint8), torch.zeros(3, 8, 2, dtype=torch.uint8)
    first, second = tile_spans([9, 9, 0, 9, 9], [wide, tall], 9)
    assert (first[:2], second[:2]) == ((0, 2), (3, 5)) and first.digest != second.digest
    assert [span[:2] for span in tile_spans([0, 9, 9, 9, 9, 0], [wide, tall], 9)] == [(1, 6), (1, 6)]


def test_a_drafter_that_does_not_opt_in_observes_every_prompt_token(build):
    class Released(Drafter):
        block_size = 2

        def propose(self, request):
            return None

        def observe(self, batch, tokens, features):
            seen.extend(tokens.tolist() if batch.is_prefill else [])

    class Derived(DFlashDrafter):
        def observe(self, batch, tokens, features):
            super().observe(batch, tokens, features)
            Released.observe(self, batch, tokens, features)

    class Willing(Released):
        shares_prefixes = True

    for drafter, skipped in ((Released(), 0), (Derived(build.checkpoint_of("dense", "dflash2")), 0), (Willing(), 32)):
        seen = []
        assert cached(one_by_one(build(drafter=drafter), [TEXT[:40]] * 2)) == [0, skipped]
        assert seen == TEXT[:40] + TEXT[skipped:40]


def test_recorded_features_and_timed_prompts_are_read_anew(build):
    assert cached(one_by_one(build(drafter=FeatureRecorder([1])), [TEXT[:40]] * 2)) == [0, 0]
    target = build().target
    timed = kept_engine(compute_anew, target, None, EngineSettings(max_len=64, page_size=PAGE))
    assert cached(decode(timed, [target.frontend.encode(TEXT[:40])] * 2, FEW, "Timing")) == [0, 0]


def test_prompts_with_another_salt_or_with_unknown_tiles_share_nothing(build):
    engine = build("tiled")
    prompt = engine.target.frontend.encode(chat(noise(48, 40)))
    prompts = [prompt, replace(prompt, cache_salt="a"), replace(prompt, tiles=None), replace(prompt, tile_spans=())]
    assert cached(one_by_one(engine, prompts)) == [0] * 4
    assert [*map(bool, cached(one_by_one(engine, prompts)))] == [True, True, True, False]


def test_an_interrupted_pass_leaves_nothing_in_the_cache(build):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = build()
    with engine.target.decoder.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        engine.generate([TEXT[:40]], FEW)
    outputs = one_by_one(engine, [TEXT[:40]] * 2)
    assert cached(outputs) == [0, 32] and tokens(outputs) == tokens(one_by_one(build(), [TEXT[:40]])) * 2


@pytest.mark.parametrize("settings", [{"prefix_cache": "no"}, {"saved_states": 0}], ids=str)
def test_bad_settings_are_refused(settings):
    with pytest.raises(SpecdecError, match=next(iter(settings))):
        EngineSettings(**settings)
