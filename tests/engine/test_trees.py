"""Whatever the tree, and whichever draft each step takes, tokens and state are those of plain decoding."""

from dataclasses import replace
from functools import cache
from random import Random
from types import SimpleNamespace

import pytest
import torch
from tiny import BranchingDrafter, ScriptedDrafter, save_drafter, save_target
from tiny_hybrid import FULL, LINEAR, chat, noise, save_hybrid

from specdec import Drafter, DraftTree, Engine, Proposal, SamplingParams, SpecdecError
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.drafters.small_model import ModelDrafter
from specdec.engine.automatic import Automatic
from specdec.engine.chooser import Chooser
from specdec.engine.drafts import CHAIN, NO_DRAFT, tree_of
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.targets.target import load_target

SIZES = {"max_batch": 3, "max_len": 128, "page_size": 16, "prefill_tokens": 40, "overlap": True}
TEXTS = [Random(n).choices(range(256), k=n) for n in (1, 2, 41, 3)]
PARAMS = [
    SamplingParams(60, ignore_eos=True),
    SamplingParams(45, temperature=2, top_p=0.9, seed=1, ignore_eos=True),
    SamplingParams(50, repetition_penalty=1.5, frequency_penalty=0.4, ignore_eos=True),
    SamplingParams(70, temperature=3, presence_penalty=1, seed=2, stop_token_ids=list(range(0, 272, 21))),
]


class Recording(BranchingDrafter):
    feature_layers = (0, 2)

    def attach(self, target, layout):
        super().attach(target, layout)
        self.recorder = FeatureRecorder(self.feature_layers)
        self.recorder.attach(target, layout)
        self.observe = self.recorder.observe


class Growing(ScriptedDrafter):
    """Grows a tree of its own, whose right path takes the second guess at the third place."""

    def __init__(self, answers, garbage=False):
        super().__init__(answers, [6], block_size=6)
        self.garbage, self.asked = garbage, set()

    def attach(self, target, layout):
        super().attach(target, layout)
        with layout.device:
            self.parents = torch.tensor([-1, 0, 1, 2, 3, 1])
            self.scores = -torch.tensor([0.1, 0.2, 1.5, 1.6, 1.7, 0.5])

    def propose(self, request):
        self.asked.add(request.tree_nodes)
        right = super().propose(request).tokens
        chain = right + (self.ahead == 2)
        if not request.tree_nodes:
            return Proposal(chain)
        tokens = torch.cat([right, chain[:, 2:3]], dim=1)
        tree = DraftTree(tokens, self.parents.expand_as(tokens), self.scores.expand_as(tokens))
        if self.garbage:  # each guess four times over, and any of its three parts may be spoilt
            odd = [-1, -7, 2, 5, 23, 24, 2**40], [-1, -7, 2, 5, 23, 24, 2**40], [torch.nan, torch.inf, -torch.inf, 9]
            spoilt = [torch.tensor(values)[torch.randint(len(values), (len(tokens), 24))] for values in odd]
            tree = DraftTree(*(x.repeat(1, 4).where(torch.rand(y.shape) < 0.7, y) for x, y in zip(tree, spoilt)))
        return Proposal(chain, tree=tree)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "hybrid":
            save_hybrid(folder, images=True, layer_types=[LINEAR, FULL, LINEAR])
        else:
            sliding = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
            save_target(folder, "qwen2", tokenizer=True, **sliding)
        prompts = [*TEXTS[:3], chat("Two:", noise(17, 61), noise(40, 20))] if kind == "hybrid" else TEXTS
        target, recorder = load_target(folder, "cpu"), FeatureRecorder(Recording.feature_layers)
        found = SimpleNamespace(folder=folder, target=target, prompts=prompts)
        found.answers, found.features = decode(build(found, recorder), prompts, recorder)
        assert found.answers[3].finish_reason == "stop"
        return found

    return model


@pytest.fixture(params=["dense", "hybrid"])
def model(request, models):
    return models(request.param)


def build(model, drafter, **settings):
    return Engine(model.target, drafter, EngineSettings(**SIZES | settings))


def decode(engine, prompts, recorder=None):
    """Four requests in three slots, with the features that were observed of each."""
    outputs, features = [engine.add(*request, logprobs=2) for request in zip(prompts, PARAMS)], {}
    while engine.busy:
        for output in engine.step():
            if output.finish_reason and recorder:
                features[output.request_id] = recorder.read(output).cpu()
    return outputs, [features[key] for key in sorted(features)]


def assert_same(outputs, answers, atol=2e-3):
    assert [(o.token_ids, o.finish_reason) for o in outputs] == [(a.token_ids, a.finish_reason) for a in answers]
    ours, theirs = ([[p.logprob, p.top[1][1]] for o in group for p in o.logprobs] for group in (outputs, answers))
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), atol=atol, rtol=0)


def acceptance(outputs):
    return sum(len(output.token_ids) - 1 for output in outputs) / sum(len(output.step_lengths) for output in outputs)


def choose_from(monkeypatch, choose):
    monkeypatch.setattr(Chooser, "choose", lambda self, batch_size, drafts, *_: choose(drafts))
    monkeypatch.setattr(Chooser, "has_baselines", False)  # so that every step chooses


def poison(cache):
    for tensor in (*cache.keys, *cache.values):
        tensor.fill_(torch.nan)


@pytest.mark.parametrize(("block_size", "nodes"), [(8, 3), (8, None), (24, None)])
def test_random_trees_commit_what_plain_decoding_would(model, block_size, nodes):
    drafter = Recording(model.answers, block_size, lead=2 + block_size / 8)
    engine = build(model, drafter, draft="tree", tree_nodes=nodes)
    poison(engine._runner.cache)
    outputs, features = decode(engine, model.prompts, drafter.recorder)
    assert_same(outputs, model.answers)
    torch.testing.assert_close(features, model.features, atol=1e-3, rtol=0)
    most = 32 if model.target.config.is_hybrid else 64
    assert {count for output in outputs for count in output.step_drafts} == {(nodes or most) - 1}
    if nodes is None:
        assert acceptance(outputs) > 1.05 * acceptance(decode(build(model, drafter), model.prompts)[0])


def test_any_order_of_drafts_gives_the_same_tokens(model, monkeypatch):
    random = Random(0)
    choose_from(monkeypatch, lambda drafts: random.choice([NO_DRAFT] * 12 + drafts))
    outputs, _ = decode(build(model, BranchingDrafter(model.answers), draft="auto"), model.prompts)
    assert_same(outputs, model.answers)
    assert {count for output in outputs for count in output.step_drafts} >= {0, 7, 15, 31}


@pytest.mark.parametrize("kind", ["dflash2", "model"])
def test_a_drafter_that_was_left_out_drafts_as_if_it_had_not_been(models, tmp_path, monkeypatch, kind):
    model, proposals = models("dense"), []
    checkpoint = DFlashCheckpoint.read(save_drafter(tmp_path, model.folder, "dflash2"))
    for pauses in (True, False):
        drafter = DFlashDrafter(checkpoint) if kind == "dflash2" else ModelDrafter(model.folder, 4)
        engine, order = build(model, drafter, draft="auto"), iter(([CHAIN] + [NO_DRAFT] * 9 + [CHAIN, NO_DRAFT]) * 99)
        choose_from(monkeypatch, lambda _, order=order: next(order))
        poison(drafter.cache)
        if not pauses:  # then it is told of each step at once
            engine._runner.backlog, engine._automatic.update_drafter = None, lambda *_: None
        outputs, _ = decode(engine, model.prompts)
        assert_same(outputs, model.answers)
        proposals.append([(output.step_lengths, output.refused_ids) for output in outputs])
    assert proposals[0] == proposals[1]
    if kind == "model":  # it is the target itself, so its greedy drafts are all right
        assert {n for n, drafts in zip(outputs[0].step_lengths[:-1], outputs[0].step_drafts) if drafts} == {4}


def test_a_tree_tells_what_smaller_drafts_would_have_kept(models, monkeypatch):
    model, recorded = models("dense"), {}
    for draft in (*map(tree_of, (64, 32, 16, 8)), CHAIN):
        monkeypatch.setattr(
            Chooser, "record_tokens", lambda _, rows, kept, draft=draft: recorded.setdefault(draft, kept)
        )
        choose_from(monkeypatch, lambda _, draft=draft: draft)
        engine = build(model, BranchingDrafter(model.answers, 12), draft="auto", prefill_tokens=99, max_batch=4)
        engine.generate(model.prompts, [replace(params, max_tokens=14) for params in PARAMS])
    assert recorded[tree_of(64)] == {draft: kept[draft] for draft, kept in recorded.items()}
    assert len(set(recorded[tree_of(64)].values())) >= 3


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_dflash_trees_keep_more_than_chains(models, tmp_path, kind):
    model, params = models("dense"), SamplingParams(20, temperature=0.8, seed=1, ignore_eos=True)
    checkpoint = DFlashCheckpoint.read(save_drafter(tmp_path, model.folder, kind, selector_top_k=16))
    chains, trees = (
        build(model, DFlashDrafter(checkpoint), draft=draft).generate(model.prompts, params)
        for draft in ("chain", "tree")
    )
    assert [output.token_ids for output in trees] == [output.token_ids for output in chains]
    assert acceptance(trees) > acceptance(chains)


@pytest.mark.parametrize(("nodes", "kept"), [(None, 3), (4, 3), (5, 4), (16, 6)])
def test_the_best_nodes_of_a_drafters_own_tree_are_verified(models, nodes, kept):
    model = models("dense")
    drafter = Growing(model.answers)
    outputs, _ = decode(build(model, drafter, draft="tree" if nodes else "chain", tree_nodes=nodes), model.prompts)
    assert_same(outputs, model.answers)
    assert set(outputs[0].step_lengths[:-1]) == {kept} and drafter.asked == {nodes or 0}


@pytest.mark.parametrize("hinted", [False, True])
def test_garbage_in_a_drafters_own_tree_changes_no_token(model, monkeypatch, hinted):
    torch.manual_seed(0)
    random = Random(0)
    choose_from(monkeypatch, lambda drafts: random.choice(drafts))
    engine = build(model, Growing(model.answers, garbage=True), draft="auto", tree_nodes=16)
    outputs = engine.generate(
        model.prompts, PARAMS, hints=[a.token_ids[:30] if hinted else None for a in model.answers]
    )
    assert [output.token_ids for output in outputs] == [answer.token_ids for answer in model.answers]
    assert (max(max(output.step_lengths) for output in outputs) > 6) == hinted  # only a hint reaches past the block


@pytest.mark.parametrize("shapes", [[(1, 4), (1, 3), (1, 4)], [(2, 4)] * 3, [(1, 1025)] * 3, [(1, 0)] * 3, [()] * 3])
def test_a_tree_of_a_wrong_shape_is_refused(models, shapes):
    drafter, (tokens, parents, scores) = Silent(), map(torch.zeros, shapes)
    drafter.propose = lambda _: Proposal(
        torch.zeros(1, 1).long(), tree=DraftTree(tokens.long(), parents.long(), scores)
    )
    with pytest.raises(SpecdecError, match=r"tree has .* all \[1, 1 to 1024\]"):
        build(models("dense"), drafter, draft="tree").generate([[1]], PARAMS[0])


class Silent(Drafter):
    block_size = 2

    def propose(self, request):
        return None


def test_a_drafter_without_scores_stays_a_chain(models, caplog):
    model = models("dense")
    outputs, _ = decode(build(model, ScriptedDrafter(model.answers, [2]), draft="tree"), model.prompts)
    assert_same(outputs, model.answers)
    assert set(outputs[0].step_drafts) == {3} and caplog.text.count("so it drafts chains") == 1


@pytest.mark.parametrize(
    ("candidates", "scores", "message"),
    [((1, 2, 4), (1, 2, 4), "candidates are"), ((1, 3, 4), (1, 3, 5), "scores are"), ((1, 3, 256), (1, 3, 256), "255")],
)
def test_scores_of_a_wrong_shape_are_refused(models, candidates, scores, message):
    drafter = Silent()
    drafter.block_size = 4
    proposal = Proposal(torch.zeros(1, 3).long(), torch.zeros(candidates).long(), torch.zeros(scores))
    drafter.propose = lambda _: proposal
    with pytest.raises(SpecdecError, match=message):
        build(models("dense"), drafter, draft="tree").generate([[1]], PARAMS[0])


def test_the_automatic_choice_runs_whatever_a_chain_does(models, monkeypatch):
    """It is the default of commands, so neither its trees' width nor their need of scores may refuse a request."""
    model, drafter, params = models("dense"), Silent(), replace(PARAMS[0], max_tokens=59)
    drafter.block_size = 4
    scores = torch.zeros(1, 3, 256)
    drafter.propose = lambda _: Proposal(torch.zeros(1, 3).long(), scores.long(), scores)
    choose_from(monkeypatch, lambda drafts: drafts[-1])
    (output,) = build(model, drafter, draft="auto", cache_tokens=64).generate(model.prompts[:1], params)
    assert output.token_ids == model.answers[0].token_ids[:59] and set(output.step_drafts) == {3}


def test_a_batch_that_stays_padded_as_it_shrinks_gives_the_same_tokens(model, monkeypatch):
    random, sizes = Random(0), []
    choose_from(monkeypatch, lambda drafts: random.choice([NO_DRAFT] * 12 + drafts[:3]))
    monkeypatch.setattr(Automatic, "stays_oversized", lambda self, needed, mode: needed < self.batch_size)
    engine = build(model, BranchingDrafter(model.answers), draft="auto")
    step = engine._runner.step
    engine._runner.step = lambda slots, *rest: sizes.append(len(slots)) or step(slots, *rest)
    assert_same(decode(engine, model.prompts)[0], model.answers)
    assert sizes[-1] == 3


def test_what_cannot_verify_trees_is_named(models, tmp_path):
    hybrid, generic = models("hybrid"), SimpleNamespace(target=load_target(save_target(tmp_path, "gemma"), "cpu"))
    for model, settings, message in [
        (hybrid, {"draft": "tree", "recurrent_cache": "snapshots"}, "snapshots cannot verify trees"),
        (hybrid, {"draft": "auto", "tree_nodes": 33}, "up to 32 nodes"),
        (generic, {"draft": "tree"}, "generic target"),
        (generic, {"draft": "auto", "tree_nodes": 8}, "generic target"),
        (hybrid, {"draft": "bush"}, "chain, tree, auto"),
        (hybrid, {"draft": "tree", "tree_nodes": 1}, "2 to 64"),
        (hybrid, {"tree_nodes": 8}, "nothing for chains"),
    ]:
        with pytest.raises(SpecdecError, match=message):
            build(model, Silent(), **settings)
    assert build(generic, Silent(), draft="auto")._drafts == [NO_DRAFT, CHAIN]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off; the test of graphs runs the kernels")
def test_the_kernels_decode_trees(tmp_path, interpreter_loop_bounds):
    folder, params = save_target(tmp_path, num_hidden_layers=1), SamplingParams(8)
    answers = Engine.from_pretrained(folder, None, "cpu").generate([[3, 4]], params)
    settings = {"max_len": 10, "page_size": 16, "draft": "tree", "tree_nodes": 8}
    ours, theirs = (
        Engine.from_pretrained(folder, BranchingDrafter(answers, 4, 1), "cpu", backend=name, **settings).generate(
            [[3, 4]], params
        )[0]
        for name in ("triton", "reference")
    )
    assert (ours.token_ids, ours.step_lengths) == (answers[0].token_ids, theirs.step_lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("draft", ["tree", "auto", "random"])
def test_graphs_replay_trees(model, draft, monkeypatch):
    if draft == "random":
        random = Random(0)
        choose_from(monkeypatch, lambda drafts: random.choice([NO_DRAFT] * 12 + drafts))
    drafter, settings = Recording(model.answers), SIZES | {"max_batch": 4, "draft": draft.replace("random", "auto")}
    engine = Engine.from_pretrained(
        model.folder, drafter, "cuda", "float32", **settings | {"tree_nodes": None if draft == "tree" else 16}
    )
    outputs, features = decode(engine, model.prompts, drafter.recorder)
    assert engine.uses_graphs and acceptance(outputs) > 1.5
    atol = 2e-2 if engine.target.config.is_hybrid else 5e-3  # fla's prefill multiplies in TF32
    assert_same(outputs, model.answers, atol)
    if draft == "tree":
        torch.testing.assert_close(features, model.features, atol=atol, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("hinted", [False, True])
def test_graphs_replay_a_drafters_own_tree(model, hinted):
    settings = SIZES | {"draft": "tree", "tree_nodes": 16}
    engine = Engine.from_pretrained(model.folder, Growing(model.answers), "cuda", "float32", **settings)
    outputs = engine.generate(model.prompts, PARAMS, hints=[a.token_ids if hinted else None for a in model.answers])
    assert [output.token_ids for output in outputs] == [answer.token_ids for answer in model.answers]
    assert engine.uses_graphs and min(outputs[0].step_lengths[:-1]) >= 6


@pytest.mark.gpu
def test_after_warming_up_the_automatic_choice_captures_nothing_and_never_waits(models, tmp_path):
    model, params = models("dense"), SamplingParams(60, temperature=4, seed=1, ignore_eos=True)
    drafter = save_drafter(tmp_path, model.folder, "dflash2", selector_top_k=16)
    engine = Engine.from_pretrained(model.folder, drafter, "cuda", "float32", draft="auto", tree_nodes=16, **SIZES)
    engine.warm_up(params)
    graphs = {*engine._launch.graphs, *engine._launch.catch_up_graphs}
    engine.generate(model.prompts, replace(params, max_tokens=2))
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = engine.generate(model.prompts, params)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {*engine._launch.graphs, *engine._launch.catch_up_graphs} == graphs
    assert [o.token_ids for o in outputs] == [o.token_ids for o in build(model, None).generate(model.prompts, params)]
