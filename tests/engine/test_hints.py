"""Whatever is looked up, in a hint or in a request's own tokens, the output is plain decoding's."""

from functools import cache
from random import Random
from types import SimpleNamespace

import pytest
from tiny import ScriptedDrafter, save_drafter, save_target, tokens
from tiny_hybrid import FULL, LINEAR, save_hybrid

from specdec import Engine, SamplingParams, SpecdecError
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.engine.chooser import Chooser
from specdec.engine.settings import EngineSettings
from specdec.targets.target import load_target

SIZES = {"max_batch": 4, "max_len": 64, "page_size": 16, "prefill_tokens": 16, "overlap": True}
PROMPTS = [Random(n).choices(range(256), k=n) for n in (3, 1, 30, 2, 9, 4, 5)]
PARAMS = [SamplingParams(36, temperature=n % 2 * 2, top_p=0.9, seed=n, ignore_eos=True) for n in range(7)]
LOOPING = SamplingParams(30, frequency_penalty=-2, ignore_eos=True)  # soon says one token over and over


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(kind, device="cpu"):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "hybrid":
            save_hybrid(folder, layer_types=[LINEAR, FULL, LINEAR])
        else:
            save_target(folder, "qwen2", tokenizer=True)
        target = load_target(folder, device, "float32")
        checkpoint = DFlashCheckpoint.read(save_drafter(folder / "drafter", folder, "dflash2", block_size=8))
        answers = Engine(target, None, EngineSettings(**SIZES)).generate(PROMPTS, PARAMS)
        return SimpleNamespace(target=target, checkpoint=checkpoint, answers=answers)

    return model


def build(model, kind, **settings):
    drafters = {"dflash": DFlashDrafter(model.checkpoint), "scoreless": ScriptedDrafter(model.answers, [1], 8)}
    return Engine(model.target, drafters.get(kind), EngineSettings(**SIZES | settings))


def hints_for(answers):
    """Right (greedy, then sampled), over-long, half right, wrong, empty and none. The last three get used slots."""
    ids = [answer.token_ids for answer in answers]
    return [ids[0], ids[1], ids[2] * 9, [*ids[3][:9], 7, 7, 7, *ids[3][18:]], ids[0][::-1], "", None]


@pytest.mark.parametrize(
    ("target", "drafter", "settings"),
    [
        ("dense", "none", {"hint_tokens": 7}),
        ("dense", "dflash", {}),
        ("dense", "dflash", {"draft": "tree", "tree_nodes": 24}),
        ("dense", "scoreless", {}),
        ("hybrid", "none", {"hint_tokens": 15, "draft": "tree"}),
        ("hybrid", "dflash", {}),
        ("hybrid", "dflash", {"recurrent_cache": "snapshots", "hint_tokens": 5}),
    ],
)
def test_hints_change_only_the_steps(models, target, drafter, settings):
    model = models(target)
    outputs = build(model, drafter, **settings).generate(PROMPTS, PARAMS, hints=hints_for(model.answers))
    assert tokens(outputs) == tokens(model.answers)
    steps = [len(output.step_lengths) for output in outputs]
    assert max(steps[:3]) <= 9 and steps[3] < min(steps[4:]) and min(steps[4:]) >= 18, steps


@pytest.mark.parametrize(("drafter", "settings"), [("none", {"hint_tokens": 7}), ("dflash", {"tree_nodes": 16})])
def test_hints_under_the_automatic_choice(models, drafter, settings, monkeypatch):
    random = Random(0)
    monkeypatch.setattr(Chooser, "choose", lambda _, batch_size, drafts, *rest: random.choice(drafts))
    monkeypatch.setattr(Chooser, "has_baselines", False)  # so that every step chooses
    model, order = models("hybrid"), [6, 5, 4, 3, 2, 1, 0]  # steps without a hint come before and after
    engine, hints = build(model, drafter, draft="auto", max_batch=2, **settings), hints_for(model.answers)
    prompts, params, hints = ([items[index] for index in [*order, 6]] for items in (PROMPTS, PARAMS, hints))
    outputs = dict(engine.stream(prompts, params, hints=iter(hints)))
    assert tokens(outputs[index] for index in order) == tokens(model.answers)
    assert max(max(output.step_lengths) for output in outputs.values()) > 3


@pytest.mark.parametrize(("drafter", "width"), [("none", 0), ("dflash", 7)])
def test_an_engine_without_hints_does_nothing_for_them(models, drafter, width):
    model = models("dense")
    for limit, hint in ((7, ""), (0, model.answers[0].token_ids)):
        engine = build(model, drafter, hint_tokens=limit)
        (output,) = engine.generate(PROMPTS[:1], SamplingParams(5), hints=[hint])
        assert engine._runner.hints is None and set(output.step_drafts) == {width}


def test_bad_hints_are_named(models):
    engine = build(models("dense"), "dflash")
    for hints, message in [
        ("text", "list of hints"),
        ([], "more prompts than the 0 hints"),
        (["a", "b"], "fewer prompts than the 2 hints"),
        ([[10**6]], "token ids from 0"),
        ([5], "must be a string"),
    ]:
        with pytest.raises(SpecdecError, match=message):
            engine.generate([[1]], hints=hints)
    assert not engine.busy and engine.generate([[1]], SamplingParams(3), hints=["half a pair \ud800"])
    with pytest.raises(SpecdecError, match="give it hint_tokens"):
        build(models("dense"), "none").add([1], hint="text")
    with pytest.raises(SpecdecError, match="hint_tokens is -1"):
        EngineSettings(hint_tokens=-1)
    with pytest.raises(SpecdecError, match="lower hint_tokens"):
        build(models("hybrid"), "none", hint_tokens=40)
    with pytest.raises(SpecdecError, match="A tree needs a drafter"):
        Engine.from_pretrained(engine.target.config.folder, draft="tree", hint_tokens=15)


def test_commands_keep_room_for_hints_only_where_no_request_loses_it(models):
    def room(kind, **settings):
        return EngineSettings(**settings).taking_hints(models(kind).target.config, None).hint_tokens

    assert (room("dense"), room("dense", cache_tokens=64), room("hybrid")) == (15, 0, 0)
    assert room("hybrid", hint_tokens=7) == 7


def check_lookup(model, drafter, **settings):
    """A loop comes in long steps, in a batch in which other requests still gain from their hints."""
    (loop,) = build(model, "none").generate(PROMPTS[2:3], LOOPING)
    engine = build(model, drafter, lookup=True, **settings)
    prompts, params = [PROMPTS[2], *PROMPTS], [LOOPING, *PARAMS]
    outputs = engine.generate(prompts, params, hints=[None, *hints_for(model.answers)])
    assert tokens(outputs) == tokens([loop, *model.answers])
    steps = [len(output.step_lengths) for output in outputs]
    assert steps[0] <= 12 and max(steps[1:3]) <= 9, steps
    (alone,) = engine.generate(PROMPTS[2:3], LOOPING)  # with no hint in the batch
    assert alone.token_ids == loop.token_ids and max(alone.step_lengths) >= 7
    return engine, alone


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("dense", {}),
        ("dense", {"draft": "tree", "tree_nodes": 24, "hint_tokens": 5}),
        ("hybrid", {"draft": "tree"}),
        ("hybrid", {"recurrent_cache": "snapshots"}),
    ],
    ids=str,
)
def test_the_lookup_rescues_a_loop(models, target, settings):
    _, alone = check_lookup(models(target), "dflash", **settings)
    assert (max(alone.step_lengths) > 8) == ("draft" in settings)  # only a larger tree reaches past the block


def test_the_lookup_is_off_by_default_and_in_a_baseline(models):
    for drafter, settings in (("dflash", {}), ("none", {"lookup": True, "hint_tokens": 7})):
        (output,) = build(models("dense"), drafter, **settings).generate(PROMPTS[2:3], LOOPING)
        assert set(output.step_lengths) == {1}
    with pytest.raises(SpecdecError, match="lookup needs a drafter"):
        Engine.from_pretrained(models("dense").target.config.folder, lookup=True)
    with pytest.raises(SpecdecError, match="lookup is 'yes'"):
        EngineSettings(lookup="yes")


@pytest.mark.parametrize("source", ["hint", "own tokens"])
def test_the_automatic_choice_learns_from_trees_what_the_chain_would_look_up(models, monkeypatch, source):
    """By the drafter's own chain, which keeps nothing here, it would give up drafting."""
    monkeypatch.setattr(Chooser, "choose", lambda _, batch_size, drafts, *rest: drafts[-1])
    model, is_hint = models("dense"), source == "hint"
    engine = build(model, "dflash", draft="auto", tree_nodes=16, lookup=not is_hint)
    params, hint = (PARAMS[0], model.answers[0].token_ids) if is_hint else (LOOPING, None)
    engine.generate(PROMPTS[:1], params, hints=[hint])
    (chooser,) = engine._automatic.choosers.values()
    assert chooser.acceptance.value > 2.5


def test_the_lookup_under_the_automatic_choice(models, monkeypatch):
    random = Random(0)
    monkeypatch.setattr(Chooser, "choose", lambda _, batch_size, drafts, *rest: random.choice(drafts))
    monkeypatch.setattr(Chooser, "has_baselines", False)
    model = models("hybrid")
    engines = build(model, "none"), build(model, "dflash", draft="auto", tree_nodes=16, lookup=True)
    plain, drafted = (engine.generate(PROMPTS[:4], [*PARAMS[:2], LOOPING, LOOPING]) for engine in engines)
    assert tokens(drafted) == tokens(plain) and max(drafted[2].step_lengths) >= 8


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"draft": "tree", "tree_nodes": 24}], ids=str)
@pytest.mark.parametrize("target", ["dense", "hybrid"])
def test_the_lookup_inside_a_graph(models, target, settings):
    engine, _ = check_lookup(models(target, "cuda"), "dflash", graphs=True, **settings)
    assert engine.uses_graphs


@pytest.mark.gpu
@pytest.mark.parametrize(("drafter", "settings"), [("none", {"hint_tokens": 7}), ("dflash", {})])
def test_hints_inside_a_graph(models, drafter, settings):
    model = models("dense", "cuda")
    engine = build(model, drafter, graphs=True, **settings)
    outputs = engine.generate(PROMPTS, PARAMS, hints=hints_for(model.answers))
    assert tokens(outputs) == tokens(model.answers) and len(outputs[0].step_lengths) <= 9
    assert engine.uses_graphs
