"""Padded prefill passes against plain ones. On a CPU, a graph is stood in for by calling what it would capture."""

from functools import partial
from random import Random
from types import SimpleNamespace

import pytest
import torch
from tiny import save_drafter, save_target
from tiny_eagle3 import random_eagle3
from tiny_hybrid import FULL, LINEAR, chat, noise, save_hybrid
from tiny_mixtures import save_qwen3_5_moe
from tiny_qwen_vl import save_qwen_vl
from tiny_vision import save_image_target

from specdec import Drafter, Engine, SamplingParams
from specdec.drafters.ngram import NgramDrafter
from specdec.engine.prefill_graphs import PrefillGraphs
from specdec.engine.prefixes import TOKENS_WORTH_A_PASS
from specdec.engine.recorder import DraftingRecorder, FeatureRecorder
from specdec.targets.host_reads import watching

SIZES = {"max_batch": 12, "max_len": 300, "page_size": 32, "prefill_tokens": 200}
PARAMS = SamplingParams(max_tokens=6, temperature=1.0, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), "qwen3")


def capture_on_a_cpu(run):
    result = run()
    return SimpleNamespace(replay=run if result is None else lambda: result.copy_(run())), result


def plain_and_padded(target, new_drafter, device, **settings):
    plain = Engine.from_pretrained(target, new_drafter(), device, "float32", graphs=False, **SIZES | settings)
    padded = Engine.from_pretrained(target, new_drafter(), device, "float32", **SIZES | settings)
    if device.type == "cpu":
        padded._prefill_graphs = PrefillGraphs(padded._runner, capture_on_a_cpu, SIZES["prefill_tokens"])
    return plain, padded


def steps(outputs):
    return [(output.token_ids, output.refused_ids) for output in outputs]


def groups_of_prompts():
    """Each group comes twice, and the second time its prompts have a start that the prefix cache can hold."""
    random = Random(0)
    start = random.choices(range(64), k=70)
    for lengths in ([64], [1], [65], [280], [5, 9, 1], [120, 8], [3] * 12, [8] * 8, [40, 150, 33]):
        prompts = [random.choices(range(64), k=length) for length in lengths]
        yield prompts
        yield [(start + prompt)[:290] for prompt in prompts]


@pytest.mark.parametrize("kind", ["dflash2", "eagle3"])
def test_padding_changes_no_token_and_no_draft(tmp_path, folder, device, kind):
    if kind == "eagle3":
        random_eagle3(tmp_path, folder)
    else:
        save_drafter(tmp_path, folder, kind, selector_top_k=16)
    plain, padded = plain_and_padded(folder, lambda: tmp_path, device)

    for group in groups_of_prompts():
        assert steps(padded.generate(group, PARAMS)) == steps(plain.generate(group, PARAMS))
    assert set(padded._prefill_graphs.graphs) == {(rows, size) for rows in (1, 8) for size in (64, 128, 256)}


@pytest.mark.parametrize(
    ("save", "cache"), [(save_hybrid, "replay"), (save_hybrid, "snapshots"), (save_qwen3_5_moe, "replay")]
)
def test_padding_leaves_a_hybrids_states_alone(tmp_path, device, monkeypatch, save, cache):
    monkeypatch.setitem(TOKENS_WORTH_A_PASS, "cuda", 1)
    engines = plain_and_padded(save(tmp_path), lambda: NgramDrafter(4), device, recurrent_cache=cache)
    for group in groups_of_prompts():
        plain, padded = (engine.generate(group, PARAMS) for engine in engines)
        assert steps(padded) == steps(plain)
    assert all(output.cached_tokens for output in padded) and len(engines[1]._prefill_graphs.graphs) > 3


@pytest.mark.parametrize("exact", [False, True])
def test_a_hybrids_kernels_take_padding_and_never_read_the_device(
    tmp_path, device, interpreter_loop_bounds, fla_loop_counters, exact
):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    target = save_hybrid(tmp_path, layer_types=[LINEAR, FULL], **heads)
    settings = {"backend": "triton", "exact": exact, "max_batch": 2, "max_len": 60, "page_size": 64}
    found = []
    for engine in plain_and_padded(target, lambda: None, device, **settings):
        output = engine.add([3, 1, 4, 1, 5], SamplingParams(3), logprobs=0)
        while engine.busy:
            engine.step()
        found.append([place.logprob for place in output.logprobs])
    assert found[1] == pytest.approx(found[0], abs=0 if exact else 1e-2)

    (captured,) = engine._prefill_graphs.graphs.values()
    with torch.inference_mode(), watching(captured.inputs.device) as reads:
        engine._prefill_graphs.read(captured.prompts)
    assert reads == []


def test_first_tokens_follow_each_requests_controls(folder, device):
    controls = [{}, {"repetition_penalty": 9.0}, {"temperature": 2.0, "top_k": 3}, {"stop_token_ids": range(64)}]
    found = []
    for engine in plain_and_padded(folder, lambda: None, device):
        outputs = []
        for seed, own in enumerate(controls):  # each joins while the one before it decodes
            params = SamplingParams(4, seed=seed, **own)
            outputs.append(engine.add(list(range(seed, 40)), params, logprobs=2 if seed == 2 else None))
            engine.step()
        while engine.busy:
            engine.step()
        found.append([(o.token_ids, o.finish_reason, [place.top[0][0] for place in o.logprobs]) for o in outputs])
    assert found[0] == found[1] and len(engine._prefill_graphs.first_token_graphs) == 3


def test_a_users_drafter_sees_no_padding(folder, device):
    class Watcher(Drafter):
        block_size, feature_layers, graph_safe = 2, (0,), True

        def __init__(self):
            self.seen, self.features = [], []

        def propose(self, request):
            return None

        def observe(self, batch, tokens, features):
            if batch.is_prefill:
                self.seen.append(
                    [x.tolist() for x in (tokens, batch.slots, batch.offsets, batch.cells)] + [batch.width]
                )
                self.features += features.flatten().tolist()

    engines = plain_and_padded(folder, Watcher, device)
    for engine in engines:
        engine.warm_up(PARAMS)
        engine.generate([[1, 2, 3], list(range(60)) * 4], PARAMS)
    plain, padded = (engine._runner.given_drafter for engine in engines)
    assert padded.seen == plain.seen and len(plain.seen) == 2 and engines[1]._prefill_graphs.graphs
    assert padded.features == pytest.approx(plain.features, abs=1e-2)


@pytest.mark.parametrize("drafts", [False, True])
def test_recorded_features_are_the_same_with_padding(folder, device, drafts):
    recorders, found = [], []

    def new_drafter():
        recorders.append(FeatureRecorder([1, 0]))
        return DraftingRecorder(NgramDrafter(4), recorders[-1]) if drafts else recorders[-1]

    prompts = [Random(length).choices(range(64), k=length) for length in (40, 250, 3)]
    for engine, recorder in zip(plain_and_padded(folder, new_drafter, device), recorders, strict=True):
        ended = ((index, output) for index, output in engine.stream(prompts, PARAMS) if output.finish_reason)
        found.append({index: recorder.read(output) for index, output in ended})
    assert engine._prefill_graphs.graphs and len(found[0]) == len(prompts)
    torch.testing.assert_close(*found, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_images_take_their_places_among_the_padding(tmp_path, device, family):
    others = {"idefics3": save_image_target, "qwen3_5": partial(save_hybrid, images=True)}
    target = others.get(family, partial(save_qwen_vl, family=family))(tmp_path)
    plain, padded = plain_and_padded(target, lambda: None, device)
    pages = [chat(noise(64, 96)), chat(noise(96, 64))]
    for prompts in (pages[:1], [[1, 2, 3], *pages], [[4, 5]]):
        assert steps(padded.generate(prompts, PARAMS)) == steps(plain.generate(prompts, PARAMS))
    assert padded._prefill_graphs.graphs


@pytest.mark.gpu
def test_warming_up_leaves_running_requests_alone(folder):
    engine = Engine.from_pretrained(folder, None, "cuda", "float32", **SIZES)
    (expected,) = engine.generate([[1, 2, 3]], PARAMS)
    output = engine.add([1, 2, 3], PARAMS)
    engine.step()
    engine.warm_up(SamplingParams(top_k=3, temperature=1.0))
    while engine.busy:
        engine.step()
    assert output.token_ids == expected.token_ids and len(engine._prefill_graphs.graphs) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("draft", ["chain", "auto"])
def test_prefills_between_steps_change_no_bit(tmp_path, draft):
    """Requests take the slots and pages of others that were aborted, and whose last steps are still under way."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 1024, "max_position_embeddings": 4096}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    target = save_target(tmp_path / "target", "llama", num_hidden_layers=8, **sizes | heads)
    drafter = save_drafter(tmp_path / "drafter", target, "dflash2", selector_top_k=16)
    alone = Engine.from_pretrained(target, None, "cuda", max_batch=1, max_len=160, exact=True)
    nodes = {"tree_nodes": 16} if draft == "auto" else {}
    shared = Engine.from_pretrained(target, drafter, "cuda", max_batch=2, max_len=160, exact=True, draft=draft, **nodes)

    random = Random(0)
    prompts = [random.choices(range(1024), k=random.randint(1, 128)) for _ in range(40)]
    params = [SamplingParams(random.randint(2, 24), temperature=1.0, seed=seed) for seed in range(40)]
    expected = [alone.add(prompt, own, logprobs=0) for prompt, own in zip(prompts, params)]
    outputs = [shared.add(prompt, own, logprobs=0) for prompt, own in zip(prompts, params)]
    while alone.busy:
        alone.step()
    while shared.busy:
        if (grown := shared.step()) and random.random() < 0.1:
            shared.abort(random.choice(grown))
    assert shared._prefill_graphs.graphs and {"abort", "length"} <= {output.finish_reason for output in outputs}
    for output, answer in zip(outputs, expected):
        assert output.token_ids and output.logprobs == answer.logprobs[: len(output.token_ids)]
