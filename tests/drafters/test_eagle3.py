"""EAGLE-3's decoding and files against `speculators`. With twelve tokens, random weights are often right."""

import json
import shutil
from functools import cache
from itertools import cycle
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import save_target
from tiny_eagle3 import Oracle, flatten, random_eagle3, save_eagle3
from transformers import AutoConfig

from specdec import Engine, SamplingParams, SpecdecError
from specdec.drafters.eagle3.drafter import CHILDREN
from specdec.drafters.methods import read_checkpoint
from specdec.engine.drafts import CHAIN, NO_DRAFT, tree_of
from specdec.engine.settings import EngineSettings
from specdec.ops.pick.noise import gumbel
from specdec.ops.table import load_ops
from specdec.targets.config import read_target_config
from specdec.targets.target import load_target

SOME = [0, 2, 3, 5, 6, 7, 8, 10, 11]
LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "3": {},
    "3.1": {"fc_norm": True, "norm_output": True, "vocabulary": SOME},
    "qwen3": {"family": "qwen3", "norm_before_fc": True, "norm_before_residual": True, "norm_output": True},
    "own": {"own": ["embed_tokens", "lm_head"], "vocabulary": SOME, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
    "deep": {
        "norm_before_residual": True,
        "layer": {
            "num_hidden_layers": 3,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0} | LLAMA3,
        },
    },
}
PROMPTS = [Random(n).choices(range(12), k=n) for n in (1, 21, 4)]
PARAMS = [SamplingParams(max_tokens=9, temperature=t, seed=t) for t in (0, 2, 1)]
SIZES = {"page_size": 16, "prefill_tokens": 8, "max_batch": 2, "max_len": 64}  # prompts in pieces, and a slot reused


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), vocab_size=12)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, target):
    return cache(lambda variant: save_eagle3(tmp_path_factory.mktemp("drafter"), target, **VARIANTS[variant]))


@pytest.fixture(scope="module")
def answers(target):
    return [output.token_ids for output in Engine.from_pretrained(target, None, "cpu").generate(PROMPTS, PARAMS)]


def watch(engine):
    """A list that gets, for each request of each step: its sequence, the chain, and the logits that gave the chain."""
    drafter, seen, logits = engine._runner.drafter, [], []
    hook, propose = lambda module, args, result: logits.append(result), drafter.propose

    def watched(request):
        logits.clear()
        with drafter.head.register_forward_hook(hook):
            proposal = propose(request)
        by_row = torch.stack([x.unflatten(0, (len(request.anchors), -1))[:, 0] for x in logits], dim=1)
        for row, (slot, start) in enumerate(zip(request.batch.slots, request.batch.starts)):
            if start:  # else it is padding
                seen.append((request.tokens[slot, : start + 1].tolist(), proposal.tokens[row].tolist(), by_row[row]))
        return proposal

    drafter.propose = watched
    return seen


def check_logits(seen, oracle):
    assert len(seen) > 5
    for sequence, chain, logits in seen:
        torch.testing.assert_close(logits, oracle.along(sequence, chain[:-1]), atol=2e-4, rtol=0)


def drafts_of(target, drafter):
    engine = Engine.from_pretrained(target, drafter, "cpu")
    seen = watch(engine)
    engine.generate(PROMPTS[1:2], PARAMS[1])
    return [logits for _, _, logits in seen]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_steps_logits_equal_those_of_speculators(target, saved, answers, variant):
    engine = Engine.from_pretrained(target, saved(variant), "cpu", **SIZES)
    seen, outputs = watch(engine), engine.generate(PROMPTS, PARAMS)
    assert [output.token_ids for output in outputs] == answers
    assert len({length for output in outputs for length in output.step_lengths}) > 1
    check_logits(seen, Oracle(saved(variant), target))


@pytest.mark.parametrize(("variant", "draft"), [("3.1", "chain"), ("deep", "tree")])
def test_trees_and_hints_leave_the_right_context(target, saved, answers, variant, draft):
    engine = Engine.from_pretrained(target, saved(variant), "cpu", draft=draft, hint_tokens=6, **SIZES)
    seen, outputs = watch(engine), engine.generate(PROMPTS, PARAMS, hints=[None, PROMPTS[1] + answers[1], None])
    assert [output.token_ids for output in outputs] == answers
    assert max(outputs[1].step_lengths) > 3
    check_logits(seen, Oracle(saved(variant), target))


@pytest.mark.parametrize("variant", ["3.1", "deep"])
def test_pauses_and_padding_leave_the_right_context(target, saved, answers, variant):
    """Overlap also runs rows that have ended, and keep nothing."""
    engine = Engine.from_pretrained(target, saved(variant), "cpu", draft="auto", overlap=True, **SIZES)
    drafts, automatic = cycle([CHAIN, NO_DRAFT, tree_of(8), *[NO_DRAFT] * 5, CHAIN]), engine._automatic
    automatic.choose, automatic.record = lambda *_: next(drafts), lambda *_: None
    automatic.batch_size, seen = 4, watch(engine)  # with padding rows
    assert [output.token_ids for output in engine.generate(PROMPTS, PARAMS)] == answers
    check_logits(seen, Oracle(saved(variant), target))


def naive_tree(oracle, sequence, depth, width, params):
    """Each path's log-probability, from a pass of its own."""
    scores, beam = {(): 0.0}, [()]
    for level in range(1, depth + 1):
        children = []
        for path in beam:
            best = oracle.along(sequence, list(path))[-1].log_softmax(-1).topk(min(CHILDREN, len(oracle.ids)))
            tokens, at = oracle.ids[best.indices], torch.tensor(len(sequence) - 1 + level)
            chances = (best.values + params.temperature * gumbel(torch.tensor(params.seed), at, tokens)).softmax(-1)
            for token, chance in zip(tokens.tolist(), chances * best.values.exp().sum()):
                scores[*path, token] = scores[path] + float(chance.log())
                children.append((*path, token))
        chain = max((path for path in children if path[:-1] == beam[0]), key=scores.get)
        beam = [chain, *sorted(set(children) - {chain}, key=scores.get, reverse=True)][:width]
    del scores[()]
    return scores, list(beam[0])


@pytest.mark.parametrize(
    ("variant", "nodes", "depth", "width", "index"),
    [("3", 64, 3, 10, 0), ("3.1", 9, 3, 4, 1), ("deep", 7, 3, 3, 2), ("3", 3, 2, 2, 2), ("3", 2, 1, 1, 0)],
)
def test_the_tree_is_that_of_a_naive_beam_search(target, saved, variant, nodes, depth, width, index):
    engine = Engine.from_pretrained(target, saved(variant), "cpu", draft="tree", tree_nodes=nodes)
    drafter, proposals = engine._runner.drafter, []
    propose = drafter.propose
    drafter.propose = lambda request: proposals.append(propose(request)) or proposals[-1]
    output = engine.generate(PROMPTS, PARAMS)[index]
    paths = {-1: ()}
    tokens, parents, scores = (x[index].tolist() for x in proposals[1].tree)
    for node, (token, parent) in enumerate(zip(tokens, parents)):
        paths[node] = (*paths[parent], token)
    sequence = PROMPTS[index] + output.token_ids[: 1 + output.step_lengths[0]]
    expected, chain = naive_tree(Oracle(saved(variant), target), sequence, depth, width, PARAMS[index])
    assert {paths[node]: score for node, score in enumerate(scores)} == pytest.approx(expected, abs=1e-3)
    assert proposals[1].tokens[index].tolist() == chain


def test_a_chain_draws_with_the_targets_noise(target, saved):
    engine = Engine.from_pretrained(target, saved("3.1"), "cpu")
    seen, ids = watch(engine), torch.tensor(SOME)
    engine.generate(PROMPTS[1:2], PARAMS[1])
    for sequence, chain, logits in seen:
        noise = gumbel(torch.tensor(PARAMS[1].seed), len(sequence) + torch.arange(3)[:, None], ids)
        assert chain == ids[(logits + PARAMS[1].temperature * noise).argmax(-1)].tolist()


@pytest.mark.parametrize("draft", ["chain", "tree"])
def test_the_kernels_draft_as_the_references_do(tmp_path, target, draft, device, interpreter_loop_bounds):
    results, drafter = [], random_eagle3(tmp_path, target, **VARIANTS["3.1"])
    for backend in ("reference", "triton"):
        settings = {"backend": "reference", "draft": draft, "tree_nodes": 5 if draft == "tree" else None}
        engine = Engine.from_pretrained(target, drafter, device, "float32", **SIZES | settings)
        engine._runner.drafter.ops, seen = load_ops(backend), watch(engine)  # interpreting the target's would be slow
        engine.generate(PROMPTS[2:], SamplingParams(max_tokens=2, temperature=1, seed=0))
        results.append(seen[0][1:])
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "draft"), [("3.1", "chain"), ("3.1", "tree"), ("deep", "tree"), ("3.1", "auto")])
def test_the_graph_takes_the_steps_of_the_references(tmp_path, target, variant, draft):
    drafter = random_eagle3(tmp_path, target, **VARIANTS[variant])
    results, prompts, params = [], PROMPTS * 3, [SamplingParams(20, temperature=n % 2, seed=n) for n in range(9)]
    for device in ("cpu", "cuda"):
        settings = SIZES | {"draft": draft, "max_batch": 4}
        engine = Engine.from_pretrained(target, drafter, device, "float32", **settings)
        outputs = engine.generate(prompts, params)
        results.append([(output.token_ids, draft == "auto" or output.step_lengths) for output in outputs])
    assert engine.uses_graphs and results[0] == results[1]


@pytest.mark.parametrize("variant", ["3.1", "qwen3", "own", "deep"])
def test_both_layouts_keep_a_drafter_whole(tmp_path, target, saved, variant):
    config = read_target_config(target)
    read_checkpoint(saved(variant), config).save(tmp_path / "flat")
    torch.testing.assert_close(
        drafts_of(target, tmp_path / "flat"), drafts_of(target, saved(variant)), atol=1e-4, rtol=0
    )
    checkpoint = read_checkpoint(tmp_path / "flat", config)
    assert list(checkpoint.config.target_layer_ids) == sorted(checkpoint.config.target_layer_ids)
    export = checkpoint.export("speculators", config, lambda: load_target(target, "cpu"))
    checkpoint.write(tmp_path / "back", export.config, export.tensors)
    logits = [Oracle(folder, target).unroll(PROMPTS[1], 3)[0] for folder in (saved(variant), tmp_path / "back")]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_a_published_flat_config_may_leave_most_unsaid(tmp_path):
    target = save_target(tmp_path / "target", vocab_size=12, num_hidden_layers=9)
    layer = {"head_dim": 8, "num_key_value_heads": 4, "rope_parameters": VARIANTS["deep"]["layer"]["rope_parameters"]}
    usual = {"eagle_aux_hidden_state_layer_ids": [2, 4, 6], "drafts": 7}
    folder = save_eagle3(tmp_path / "drafter", target, vocabulary=SOME, own=["lm_head"], layer=layer, **usual)
    expected = drafts_of(target, folder)
    older = {"rope_parameters": None, "rope_theta": 100.0, "rope_scaling": {"type": "llama3"} | LLAMA3}
    unused = {"sliding_window": 2, "use_sliding_window": False, "pad_token_id": 99}
    flatten(folder, architectures=["LlamaForCausalLM"], head_dim=None, num_key_value_heads=None, **older, **unused)
    torch.testing.assert_close(drafts_of(target, folder), expected)


def test_deepspecs_keys_give_the_same_drafter(tmp_path, target):
    folder = save_eagle3(tmp_path, target, "qwen3", eagle_aux_hidden_state_layer_ids=[1, 2], drafts=2)
    expected, theirs = drafts_of(target, folder), {"target_layer_ids": [0, 1], "ttt_length": 2}
    flatten(folder, architectures=["Qwen3Eagle3Model"], draft_vocab_size=None, **theirs)
    torch.testing.assert_close(drafts_of(target, folder), expected)
    assert "DeepSpec" in next(read_checkpoint(folder, config := read_target_config(target)).faults(folder, config))


def test_mrope_is_plain_rope(tmp_path, target, saved):
    rope = {"rope_parameters": None, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "rope_theta": 1e4}
    flatten(shutil.copytree(saved("3"), tmp_path, dirs_exist_ok=True), eagle_aux_hidden_state_layer_ids=[2, 1], **rope)
    first = [drafts_of(target, folder)[0][:3] for folder in (tmp_path, saved("3"))]
    torch.testing.assert_close(*first)


def test_layer_ids_count_by_where_they_stand(tmp_path, target, saved):
    nested = {"eagle_aux_hidden_state_layer_ids": [0, 2]}
    folder = flatten(shutil.copytree(saved("3"), tmp_path, dirs_exist_ok=True), eagle_config=nested)
    checkpoint = read_checkpoint(folder, config := read_target_config(target))
    assert checkpoint.config.target_layer_ids == (0, 2) and "vLLM" in next(checkpoint.faults(folder, config))
    checkpoint.save(folder)
    assert not list(checkpoint.faults(folder, config)) and AutoConfig.from_pretrained(folder).model_type == "llama"
    raw = json.loads((folder / "config.json").read_text())
    assert raw["eagle_aux_hidden_state_layer_ids"] == [1, 3] and raw["num_aux_hidden_states"] == 2
    assert raw["eagle_config"].items() >= nested.items()


def test_only_a_head_that_is_the_targets_can_become_the_full_one(target, saved, answers):
    loaded = load_target(target, "cpu")
    engine = Engine(loaded, read_checkpoint(saved("3.1"), loaded.config).with_full_head().new_drafter())
    seen = watch(engine)
    assert [output.token_ids for output in engine.generate(PROMPTS, PARAMS)] == answers
    check_logits([(sequence, [0], logits[:1, SOME]) for sequence, _, logits in seen], Oracle(saved("3.1"), target))
    with pytest.raises(SpecdecError, match="head of its own"):
        Engine(loaded, read_checkpoint(saved("own"), loaded.config).with_full_head().new_drafter())


def test_a_drafter_may_be_narrower_than_its_target_and_quantized(tmp_path, target, saved, answers):
    narrow = save_target(tmp_path / "narrow", vocab_size=12, hidden_size=16)
    folder = save_eagle3(tmp_path / "drafter", narrow, layer={"hidden_size": 16}, target_hidden_size=32)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"fc.weight": tensors["fc.weight"].repeat(1, 2)}, folder / "model.safetensors")
    loaded, rounded = load_target(target, "cpu"), EngineSettings(drafter_format="fp8", drafter_head_format="fp8")
    for drafter, settings in ((folder, None), (saved("deep"), rounded)):
        engine = Engine(loaded, read_checkpoint(drafter, loaded.config).new_drafter(), settings)
        assert [output.token_ids for output in engine.generate(PROMPTS, PARAMS)] == answers


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [0, 1]}, "integers from 1"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 4]}, "has 0 to 2"),
        ({"eagle_aux_hidden_state_layer_ids": [1]}, "fc.weight of shape"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"eagle_config": [1]}, "needs objects"),
        ({"fc_norm": True}, "lacks tensors"),
        ({"fc_norm": True, "norm_before_fc": True}, "exclude each other"),
        ({"norm_output": "false"}, "true or false"),
        ({"target_layer_ids": [0, 1], "ttt_length": 7, "model_type": "gemma4_text"}, "gemma4_text layers"),
        ({"hidden_size": None}, "hidden_size"),
        ({"target_hidden_size": 64}, "another hidden size"),
        ({"vocab_size": 13}, "lm_head of shape"),
    ],
)
def test_a_faulty_config_is_refused(tmp_path, target, saved, changes, words):
    flatten(
        shutil.copytree(saved("3"), tmp_path, dirs_exist_ok=True),
        **{"eagle_aux_hidden_state_layer_ids": [1, 2]} | changes,
    )
    with pytest.raises(SpecdecError, match=words):
        Engine.from_pretrained(target, tmp_path)


def test_a_pickle_is_refused(tmp_path, target, saved):
    (flatten(shutil.copytree(saved("3"), tmp_path, dirs_exist_ok=True)) / "model.safetensors").rename(
        tmp_path / "pytorch_model.bin"
    )
    with pytest.raises(SpecdecError, match="pickles are never loaded"):
        Engine.from_pretrained(target, tmp_path)
