"""FP8 keys and values. In float64, where no last bit tips one to another code, outputs can be compared exactly."""

import json
from dataclasses import replace

import pytest
import torch
from drafters.test_dspark import random_dspark
from ops.cards import CARDS, pretend
from tiny import BranchingDrafter, ScriptedDrafter, save_drafter, save_target
from tiny_eagle3 import random_eagle3
from tiny_hybrid import FULL, LINEAR, save_hybrid

from specdec import Engine, SamplingParams, SpecdecError
from specdec.drafters.methods import read_checkpoint
from specdec.drafters.ngram import NgramDrafter
from specdec.drafters.small_model import ModelDrafter
from specdec.engine.prefixes import TOKENS_WORTH_A_PASS
from specdec.engine.recorder import DraftingRecorder, FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.ops.formats import FP8
from specdec.targets.target import load_target

PROMPTS = [list(range(3, 40)), [9]]
PARAMS = [SamplingParams(12, ignore_eos=True), SamplingParams(12, temperature=20, seed=2, ignore_eos=True)]
SETTINGS = EngineSettings(max_batch=2, max_len=64, page_size=16)


def new_engine(target, drafter=None, **settings):
    return Engine(target, drafter, replace(SETTINGS, **settings))


def decode(engine):
    """The outputs, and the log-probabilities of all their tokens, which show a rounding that flips none."""
    outputs = [engine.add(prompt, params, logprobs=0) for prompt, params in zip(PROMPTS, PARAMS)]
    while engine.busy:
        engine.step()
    return outputs, torch.tensor([token.logprob for output in outputs for token in output.logprobs])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load_target(save_target(tmp_path_factory.mktemp("llama")), "cpu", "float64")


@pytest.mark.parametrize("family", ["qwen3", "hybrid", "gpt_neox"])
def test_a_token_is_rounded_alike_in_a_prompt_a_step_a_chain_and_a_tree(family, tmp_path, monkeypatch):
    monkeypatch.setitem(TOKENS_WORTH_A_PASS, "cpu", 1)
    if family == "hybrid":
        save_hybrid(tmp_path, tokenizer=False, layer_types=[LINEAR, FULL])
    else:
        save_target(tmp_path, family)
    target = load_target(tmp_path, "cpu", "float64")
    plain = new_engine(target, cache_format="fp8")
    answers, expected = decode(plain)
    assert plain._runner.cache.keys[0].dtype == FP8
    assert (decode(new_engine(target))[1] - expected).abs().max() > 1e-3

    engines = [plain, new_engine(target, ScriptedDrafter(answers, [3, 0, 1]), cache_format="fp8", prefill_tokens=7)]
    if not target.config.why_generic:
        engines.append(new_engine(target, BranchingDrafter(answers), cache_format="fp8", draft="tree", tree_nodes=12))
    for engine in engines:
        outputs, logprobs = decode(engine)
        assert [output.token_ids for output in outputs] == [answer.token_ids for answer in answers]
        torch.testing.assert_close(logprobs, expected, atol=1e-5, rtol=0)
        assert outputs[0].cached_tokens == 32 if engine is plain else max(outputs[0].step_lengths) > 1

    read_as_prompt = plain.add(PROMPTS[0] + answers[0].token_ids[:-1], replace(PARAMS[0], max_tokens=1), logprobs=0)
    plain.step()
    assert read_as_prompt.logprobs[0].logprob == pytest.approx(answers[0].logprobs[-1].logprob, abs=1e-5)


@pytest.mark.parametrize("kind", ["dflash2", "dspark", "eagle3", "model"])
def test_the_drafters_format_changes_no_output(llama, kind, tmp_path):
    folder = llama.config.folder
    if kind == "dflash2":
        save_drafter(tmp_path, folder, kind, selector_top_k=16)
    elif kind == "dspark":
        random_dspark(folder, tmp_path, None)
    elif kind == "eagle3":
        random_eagle3(tmp_path, folder)
    _, expected = decode(new_engine(llama))
    for settings in ({}, {"draft": "tree", "tree_nodes": 8}):
        drafter = ModelDrafter(folder) if kind == "model" else read_checkpoint(tmp_path, llama.config).new_drafter()
        engine = new_engine(llama, drafter, drafter_cache_format="fp8", **settings)
        outputs, logprobs = decode(engine)
        assert (engine._runner.cache.entries.dtype, drafter.cache.entries.dtype) == (torch.float64, FP8)
        torch.testing.assert_close(logprobs, expected, atol=1e-5, rtol=0)
        assert max(outputs[1].step_lengths) > 1  # at a high temperature, the shared noise decides


@pytest.mark.parametrize("own", ["bf16", "fp8"])
@pytest.mark.parametrize("drafters", ["bf16", "fp8"])
def test_the_caches_fill_the_memory_that_is_planned(llama, own, drafters, monkeypatch):
    """The recorder allocates from the layout, as a user's drafter does, and keeps the model's type."""
    monkeypatch.setattr("specdec.engine.settings.free_bytes", lambda device: 10**7)
    small, recorder = ModelDrafter(llama.config.folder), FeatureRecorder([0])
    formats = {"cache_format": own, "drafter_cache_format": drafters}
    engine = new_engine(llama, DraftingRecorder(small, recorder), max_batch=1000, **formats)
    caches, pages = [engine._runner.cache.entries, small.cache.entries, recorder.cache], engine._layout.pages
    assert [cache.dtype == FP8 for cache in caches] == [own == "fp8", drafters == "fp8", False]
    assert pages - 1 == 8 * 10**6 // (sum(cache.nbytes for cache in caches) // pages)


def test_what_cannot_be_rounded_is_refused_by_name(llama, device, monkeypatch):
    with pytest.raises(SpecdecError, match="NgramDrafter has no keys and values to round"):
        new_engine(llama, NgramDrafter(), drafter_cache_format="fp8")
    on_kernels = load_target(llama.frontend, device, "float32", "triton")
    pretend(CARDS[86], monkeypatch.setattr)
    for key in ("cache_format", "drafter_cache_format"):
        with pytest.raises(SpecdecError, match=f"^{key}.*nvfp4"):
            Engine.from_pretrained(llama.config.folder, **{key: "nvfp4"})
        with pytest.raises(SpecdecError, match=f"^{key}=fp8 needs a GPU of sm_89 .* is sm_86"):
            new_engine(on_kernels, **{key: "fp8"})
        new_engine(llama, **{key: "fp8"})  # the references need no such instructions


@pytest.mark.parametrize(
    "stored",
    [
        {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}},
        {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
    ],
)
def test_biased_keys_and_a_checkpoints_own_scheme_get_a_warning_each(stored, tmp_path, caplog):
    path = save_target(tmp_path, "qwen2") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": stored}))
    target = load_target(tmp_path, "cpu")
    new_engine(target)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    for _ in range(2):
        new_engine(target, cache_format="fp8")
    assert caplog.text.count("has biases in its keys") == caplog.text.count("has its own scheme for the cache") == 1
