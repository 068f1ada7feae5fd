"""Exact decoding on the interpreted kernels, and what is refused. test_exact_gpu.py has real sizes and BF16."""

from dataclasses import replace

import pytest
import torch
from exact_runs import Baseline
from exact_runs import decode as decode_exactly
from tiny import ScriptedDrafter, save_target
from tiny_hybrid import FULL, LINEAR, save_hybrid

from specdec import Engine, SamplingParams, SpecdecError
from specdec.data.encoding import encode_samples
from specdec.data.samples import TextSample
from specdec.engine.prefixes import TOKENS_WORTH_A_PASS
from specdec.engine.settings import EngineSettings
from specdec.evaluation import evaluate as evaluation
from specdec.evaluation.summary import require_lossless
from specdec.ops.table import exact_ops, load_ops
from specdec.targets.exact import exact_target
from specdec.targets.target import load_target


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory, device):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 32, "eos_token_id": None}
    folder = save_hybrid(
        tmp_path_factory.mktemp("hybrid"), tokenizer=False, layer_types=[LINEAR, FULL], **heads | sizes
    )
    return load_target(folder, device, "float32", "triton")


def test_logits_are_the_same_bits_with_any_draft_batch_and_chunks(hybrid, ordered_products):
    prompts, params = [[3, 1, 4], [9]], [SamplingParams(4), SamplingParams(2, temperature=2, seed=1)]
    baseline = Baseline(hybrid, prompts, params)
    usual = Engine(load_target(hybrid.frontend, "cpu")).generate(prompts, params)
    assert [output.token_ids for output in baseline.outputs] == [output.token_ids for output in usual]
    assert baseline.in_chains([1], 3, max_batch=2, prefill_tokens=3, skipped=1) == 0
    assert baseline.in_trees(3, 5, max_batch=2) == 0


def test_logits_are_the_same_bits_after_a_cached_prefix(hybrid, ordered_products, monkeypatch):
    monkeypatch.setitem(TOKENS_WORTH_A_PASS, "cuda", 1)
    prompt, params = [*range(32), *range(32), 5], SamplingParams(1)
    outputs, (first, repeated) = decode_exactly(hybrid, None, [prompt] * 2, [params] * 2, max_len=66)
    assert [output.cached_tokens for output in outputs] == [0, 64] and torch.equal(first, repeated)


def test_the_target_itself_stays_on_its_usual_kernels(hybrid):
    twin, ops = exact_target(hybrid).decoder, hybrid.decoder.ops
    assert twin.lm_head.weight is hybrid.decoder.lm_head.weight
    assert twin.lm_head.multiply.keywords == {"exact": True} and hybrid.decoder.lm_head.multiply is ops.linear
    assert twin.layers[0].mlp.ops is twin.ops is not ops is hybrid.decoder.layers[0].mlp.ops


def test_a_cutoff_does_not_depend_on_whether_a_penalty_widened_the_logits():
    seen = []
    exact_ops(replace(load_ops("triton"), cutoff=seen.append)).cutoff(torch.zeros(1, 8, dtype=torch.bfloat16))
    assert seen[0].dtype == torch.float32


def test_what_cannot_be_exact_is_refused_only_on_request(target, hybrid, tmp_path):
    generic, unknown = load_target(save_target(tmp_path, "gpt_neox"), "cpu"), exact_target(hybrid)
    unknown.decoder.layers[0].mlp = torch.nn.Bilinear(1, 1, 1)
    for refused, settings, words in (
        (target, {}, "backend 'reference'"),
        (generic, {}, "generic target"),
        (unknown, {}, r"layers.0.mlp \(Bilinear\)"),
        (hybrid, {"recurrent_cache": "snapshots"}, "recurrent_cache snapshots"),
        (hybrid, {"page_size": 32}, "page_size of 64"),
    ):
        assert not EngineSettings(**settings).is_exact(refused)
        with pytest.raises(SpecdecError, match=words):
            Engine(refused, None, EngineSettings(exact=True, **settings))
    with pytest.raises(SpecdecError, match="give true, false or null"):
        EngineSettings(exact="yes")


@pytest.mark.parametrize("faulty", [None, "Speculative, batch 2", "batch 1"])
def test_evaluation_allows_no_difference_and_none_between_batch_sizes(target, faulty, monkeypatch):
    """The engines are ordinary ones. At batch 1 the fault is in plain decoding too, so that only the batches differ."""
    prompts, params, decode = [[1, 2, 3], [9, 8]], SamplingParams(5), evaluation.decode

    def decode_wrongly(engine, chosen, params, label, numbers):
        outputs = decode(engine, chosen, params, label, numbers)
        outputs[0].token_ids[3] += bool(faulty and faulty in label)
        return outputs

    monkeypatch.setattr(evaluation, "decode", decode_wrongly)
    monkeypatch.setattr(evaluation, "kept_engine", lambda _, target, new, *rest: Engine(target, new and new()))
    monkeypatch.setattr("specdec.engine.settings.why_inexact", lambda decoder: None)
    answers = Engine(target).generate(prompts, params)
    encoded = list(encode_samples([TextSample.from_prompt(p, str(p)) for p in prompts], target.frontend, 512))
    settings = EngineSettings(exact=True), evaluation.EvaluateSettings(2, [1], 2, transformers=False)
    result = evaluation.evaluate(target, lambda: ScriptedDrafter(answers, [3]), encoded, params, *settings)
    assert result["exact"] and result["lossless"] == (faulty is None)
    if faulty:
        with pytest.raises(SpecdecError, match="at token 3, and exact decoding allows no difference"):
            require_lossless(result)
