"""DSpark's decoding and files against `speculators`, on tiny random weights."""

import json
from dataclasses import replace
from random import Random

import pytest
import torch
from composing import settings_of
from safetensors.torch import load_file, save_file
from tiny import randomized, save_drafter, save_target
from tiny_dspark import ROPE, VOCAB_SIZE, load_speculator, save_speculator, their_pass

from specdec import Engine, SamplingParams, SpecdecError
from specdec.drafters.dspark.checkpoint import DSparkCheckpoint
from specdec.drafters.dspark.config import DSparkConfig
from specdec.drafters.dspark.model import DSpark
from specdec.drafters.methods import read_checkpoint
from specdec.layers.fusion import split_projections
from specdec.ops.pick.noise import gumbel
from specdec.storage.files import write_json
from specdec.targets.config import read_target_config

KINDS = ["vanilla", "gated", "rnn"]
REDUCED = list(range(1, VOCAB_SIZE, 3))
PROMPT = Random(0).choices(range(VOCAB_SIZE), k=11)
PROMPTS = [Random(n).choices(range(VOCAB_SIZE), k=n) for n in (1, 7, 20)]
PARAMS = [SamplingParams(max_tokens=24, temperature=temperature, seed=3) for temperature in (0, 1, 6)]
TREE = {"draft": "tree", "tree_nodes": 24}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"))


def read(folder, target):
    return read_checkpoint(folder, read_target_config(target))


def edit(folder, **changes):
    raw = json.loads((folder / "config.json").read_text()) | changes
    write_json(folder / "config.json", {key: value for key, value in raw.items() if value is not None})


def first_proposal(target, drafter, temperature=0.0):
    """The anchor after PROMPT, and what is proposed for it."""
    engine, proposals = Engine.from_pretrained(target, drafter, "cpu", **TREE), []
    drafter, params = engine._runner.drafter, SamplingParams(max_tokens=2, temperature=temperature, seed=5)
    propose = drafter.propose
    drafter.propose = lambda request: proposals.append((request, propose(request))) or proposals[-1][1]
    [output] = engine.generate([PROMPT], params)
    return output.token_ids[0], *proposals[0]


def check_against(model, target, drafter, vocabulary=None, temperature=0.0):
    """Told our drafts, speculators must give our scores, and choose those drafts from all of its logits."""
    anchor, request, proposal = first_proposal(target, drafter, temperature)
    drafts, candidates, ids = proposal.tokens[0], proposal.candidates[0], torch.tensor(vocabulary or range(VOCAB_SIZE))

    def logits_after(tokens):
        logits = their_pass(model, target, [*PROMPT, anchor, *tokens.tolist()], [len(PROMPT)]).logits[0]
        return torch.full((len(logits), VOCAB_SIZE), -torch.inf).index_copy(1, ids, logits)

    logits = logits_after(drafts)
    noise = gumbel(request.seeds, len(PROMPT) + 1 + torch.arange(len(drafts))[:, None], torch.arange(VOCAB_SIZE))
    assert torch.equal(drafts, (logits + temperature * noise).argmax(-1))
    torch.testing.assert_close(proposal.scores[0], logits.gather(1, candidates), atol=1e-4, rtol=0)
    branch = torch.cat([drafts[:1], candidates[1, 5:6]])
    expected = logits_after(branch)[2, candidates[2]]
    torch.testing.assert_close(proposal.pair_scores[0, 2, 5], expected, atol=1e-4, rtol=0)


def export(checkpoint, layout, target, folder):
    files = checkpoint.export(layout, read_target_config(target), None)
    checkpoint.write(folder, files.config, files.tensors)
    return files


@pytest.mark.parametrize("from_anchor", [True, False])
@pytest.mark.parametrize(("kind", "vocabulary"), [*((kind, None) for kind in KINDS), ("vanilla", REDUCED)])
def test_the_engine_walks_the_logits_of_speculators(tmp_path, target, kind, vocabulary, from_anchor):
    model = save_speculator(
        tmp_path, target, "dspark", vocabulary, markov_head_type=kind, sample_from_anchor=from_anchor
    )
    assert read(tmp_path, target).block_size == 4 + from_anchor
    check_against(model, target, tmp_path, vocabulary, temperature=2.0 * from_anchor)


@pytest.mark.parametrize("vocabulary", [None, REDUCED])
def test_a_plain_dflash_may_sample_from_the_anchor(tmp_path, target, vocabulary):
    model = save_speculator(tmp_path / "theirs", target, "dflash", vocabulary, sample_from_anchor=True)
    read(tmp_path / "theirs", target).save(tmp_path / "ours")
    for folder in ("theirs", "ours"):
        check_against(model, target, tmp_path / folder, vocabulary)
    files = export(read(tmp_path / "ours", target), "speculators", target, tmp_path / "export")
    check_against(load_speculator(tmp_path / "export"), target, tmp_path / "export")
    assert "anchor" in files.no_vllm
    with pytest.raises(SpecdecError, match="anchor"):
        export(read(tmp_path / "ours", target), "dflash", target, tmp_path / "export")


@pytest.mark.parametrize(
    ("kind", "vocabulary", "from_anchor"), [("vanilla", REDUCED, True), ("gated", None, False), ("rnn", None, True)]
)
def test_both_layouts_keep_every_weight(tmp_path, target, kind, vocabulary, from_anchor):
    original, flat, back = (tmp_path / name for name in ("original", "flat", "back"))
    model = save_speculator(
        original, target, "dspark", vocabulary, markov_head_type=kind, sample_from_anchor=from_anchor
    )
    files = export(read(original, target), "flat", target, flat)
    assert (files.no_vllm is None) == (kind == "vanilla")
    export(read(flat, target), "speculators", target, back)
    for folder in (flat, back):
        weights = load_file(folder / "model.safetensors")
        torch.testing.assert_close(weights, load_file(original / "model.safetensors"), atol=0, rtol=0)
        assert not list(read(folder, target).faults(folder, read_target_config(target)))
    check_against(load_speculator(back), target, flat, vocabulary)
    check_against(model, target, back, vocabulary)


@pytest.mark.parametrize("from_anchor", [True, False])
def test_an_export_has_the_keys_where_vllm_reads_them(tmp_path, target, from_anchor):
    save_speculator(tmp_path / "theirs", target, sample_from_anchor=from_anchor)
    checkpoint = read(tmp_path / "theirs", target)
    flat, nested = (export(checkpoint, layout, target, tmp_path / layout) for layout in ("flat", "speculators"))
    wanted = {"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3", "block_size": 4, "markov_rank": 8}
    wanted |= {"sample_from_anchor": from_anchor, "dspark_bonus_anchor": not from_anchor, "target_layer_ids": [1]}
    assert json.loads((tmp_path / "flat/config.json").read_text()).items() >= wanted.items()
    for config in (flat.config, nested.config["transformer_layer_config"]):  # 0.26 sizes `fc` by this
        assert list(config["dflash_config"]["target_layer_ids"]) == [1]
    assert flat.vllm_note is None and (nested.vllm_note is not None) == from_anchor


@pytest.fixture
def published(tmp_path, target):
    """A flat drafter with DeepSpec's keys and its copies of the target's weights, and the model that it came from."""
    model = save_speculator(tmp_path, target, sample_from_anchor=True)
    layers = json.loads((tmp_path / "config.json").read_text())["transformer_layer_config"]
    own = {"architectures": ["Qwen3DSparkModel"], "block_size": 4, "mask_token_id": 63, "target_layer_ids": [1]}
    own |= {"markov_rank": 8, "markov_head_type": "vanilla", "enable_confidence_head": True, "num_target_layers": 3}
    write_json(tmp_path / "config.json", layers | own | {"rope_parameters": ROPE})
    copies = {f"{name}.weight": getattr(model, name).weight.data for name in ("embed_tokens", "lm_head")}
    save_file(load_file(tmp_path / "model.safetensors") | copies, tmp_path / "model.safetensors")
    return model


def test_flat_drafters_load_as_others_publish_them(tmp_path, target, published):
    check_against(published, target, tmp_path)
    expected = read(tmp_path, target).config
    nested = {"projector_type": "dspark", "markov_rank": 8, "mask_token_id": 63, "target_layer_ids": [1]}
    edit(tmp_path, architectures=["DSparkDraftModel"], dflash_config=nested, markov_rank=None, mask_token_id=None)
    assert read(tmp_path, target).config == expected
    assert "DeepSeek-V4" in " ".join(read(tmp_path, target).faults(tmp_path, read_target_config(target)))
    edit(tmp_path, dspark_bonus_anchor=True)
    assert read(tmp_path, target).config == replace(expected, sample_from_anchor=False, block_size=4)
    with pytest.raises(SpecdecError, match="of its own"):
        Engine.from_pretrained(save_target(tmp_path / "other", seed=5), tmp_path)


def test_a_dspark_without_heads_is_a_dflash_that_samples_from_the_anchor(tmp_path, target, published):
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({key: x for key, x in tensors.items() if "_head." not in key}, tmp_path / "model.safetensors")
    edit(tmp_path, markov_rank=0, enable_confidence_head=False, markov_head_type=None)
    anchor, _, proposal = first_proposal(target, tmp_path)
    published.markov_head.markov_w2.weight.data.zero_()
    logits = their_pass(published, target, [*PROMPT, anchor], [len(PROMPT)]).logits[0]
    torch.testing.assert_close(proposal.scores[0], logits.topk(16).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("from_anchor", [True, False])
def test_without_sample_from_anchor_the_number_of_drafts_tells(tmp_path, target, from_anchor):
    save_speculator(tmp_path, target, sample_from_anchor=from_anchor)
    edit(tmp_path, sample_from_anchor=None)
    assert read(tmp_path, target).config.sample_from_anchor == from_anchor


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"markov_rank": 0}, "markov_rank is 0"),
        ({"markov_rank": None}, "no markov_rank"),
        ({"markov_rank": "8"}, "markov_rank '8'"),
        ({"markov_rank": 4}, "of shape"),
        ({"markov_head_type": "lstm"}, "lstm"),
        ({"markov_head_type": "gated"}, "lacks tensors"),
        ({"block_size": None}, "no block_size"),
        ({"sample_from_anchor": "no"}, "true or false"),
        ({"sample_from_anchor": True, "dspark_bonus_anchor": True}, "contradict"),
        ({"dspark_draft_topk": 0}, "dspark_draft_topk"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
    ],
)
def test_a_faulty_config_is_refused(tmp_path, target, published, changes, words):
    edit(tmp_path, **changes)
    with pytest.raises(SpecdecError, match=words):
        Engine.from_pretrained(target, tmp_path)


def test_draft_top_k_applies_to_a_drafter_that_is_trained_already(tmp_path, target):
    save_speculator(tmp_path, target)
    settings = settings_of("drafter=dspark", "drafter.options.draft_top_k=4").drafter
    assert read_checkpoint(tmp_path, read_target_config(target), settings).config.walked_candidates == 4


def test_the_walk_over_all_candidates_is_the_exact_one(tmp_path, target):
    model = save_speculator(tmp_path, target, "dspark", REDUCED)
    edit(tmp_path, dspark_draft_topk=len(REDUCED))
    assert read(tmp_path, target).config.walked_candidates
    check_against(model, target, tmp_path, REDUCED, temperature=2.0)


def outputs_of(target, drafter, device="cpu", **settings):
    engine = Engine.from_pretrained(target, drafter, device, "float32", max_batch=4, max_len=64, **settings)
    return [(output.token_ids, output.step_lengths) for output in engine.generate(PROMPTS, PARAMS)]


VARIANTS = [("vanilla", None, None), ("vanilla", REDUCED, 16), ("gated", None, None), ("rnn", REDUCED, None)]


def random_dspark(target, folder, vocabulary, **heads):
    """Without speculators, which a machine with a GPU may lack."""
    backbone = read(save_drafter(folder, target), target).config
    config = DSparkConfig(**vars(backbone) | {"sample_from_anchor": True}, markov_rank=16, **heads)
    tensors = split_projections(randomized(lambda: DSpark(config), 2).state_dict(), config.shape)
    DSparkCheckpoint(config, tensors, vocabulary).save(folder)


@pytest.mark.parametrize(("kind", "vocabulary", "top_k"), VARIANTS)
def test_chains_and_trees_are_lossless(tmp_path, target, kind, vocabulary, top_k):
    random_dspark(target, tmp_path, vocabulary, markov_head_type=kind, dspark_draft_topk=top_k)
    plain = [tokens for tokens, _ in outputs_of(target, None)]
    for settings in ({"draft": "chain"}, TREE):
        tokens, lengths = zip(*outputs_of(target, tmp_path, **settings))
        assert list(tokens) == plain and max(lengths[-1]) > 1  # at a high temperature, the shared noise decides


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "vocabulary", "top_k"), VARIANTS)
def test_the_graph_drafts_what_the_cpu_does(tmp_path, target, kind, vocabulary, top_k):
    random_dspark(target, tmp_path, vocabulary, markov_head_type=kind, dspark_draft_topk=top_k)
    for settings in ({"draft": "chain"}, TREE):
        assert outputs_of(target, tmp_path, "cuda", **settings) == outputs_of(target, tmp_path, **settings)
