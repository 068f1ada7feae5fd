"""Mixtures of experts against transformers, in float32. Acceptance is forced by a script."""

import shutil
from dataclasses import replace
from functools import cache, partial
from random import Random
from types import SimpleNamespace

import peft
import pytest
import torch
from bench.test_decoding import BEST, CPU, standard
from quant.test_checkpoints import altered, our_logits
from safetensors.torch import load_file
from targets.test_adapters import assert_same, save_adapter
from tiny import BranchingDrafter, ScriptedDrafter, save_drafter
from tiny_hybrid import chat, load_reference, noise, reference_answer
from tiny_mixtures import save_qwen3_5_moe, save_qwen3_moe

from specdec import Engine, SamplingParams, SpecdecError
from specdec.bench.decoding import Workload
from specdec.bench.profile import least_bytes, woken_experts
from specdec.bench.shapes import drafter_config, shape_folder
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.evaluation.judge import Judge, ties_reversed
from specdec.jobs.budget import count_idle_weights
from specdec.layers.mixture import mixtures_of
from specdec.ops.table import load_ops
from specdec.targets.config import read_target_config
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import empty_decoder, load_target

TEXTS = [Random(n).choices(range(256), k=n) for n in (1, 21)]
LENGTH = 34
PARAMS = SamplingParams(LENGTH, ignore_eos=True)
UNUSUAL = {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 6}
MODELS = {
    "qwen3": save_qwen3_moe,
    "qwen3.5": partial(save_qwen3_5_moe, images=True),
    "qwen3.5 text": save_qwen3_5_moe,
    "partly dense": partial(save_qwen3_moe, num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1], **UNUSUAL),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(name):
        folder = MODELS[name](tmp_path_factory.mktemp("mixture"))
        prompts = [*TEXTS, chat("Two:", noise(17, 61), noise(40, 20))] if name == "qwen3.5" else TEXTS
        theirs, target = load_reference(folder), load_target(folder, "cpu", "float32")
        answers = [reference_answer(theirs, prompt, LENGTH) for prompt in prompts]
        return SimpleNamespace(folder=folder, theirs=theirs, target=target, prompts=prompts, answers=answers)

    return model


@pytest.fixture(params=["qwen3", "qwen3.5"])
def model(request, models):
    return models(request.param)


def decode(model, drafter, **settings):
    engine = Engine(model.target, drafter, EngineSettings(max_batch=3, max_len=128, prefill_tokens=16, **settings))
    outputs = engine.generate(model.prompts, PARAMS)
    assert [output.token_ids for output in outputs] == [answer.token_ids for answer in model.answers]
    return outputs


@pytest.mark.parametrize("name", MODELS)
def test_plain_decoding_has_transformers_tokens_and_features(models, name):
    model = models(name)
    assert model.target.config.why_generic is None
    recorder = FeatureRecorder(range(model.target.config.layers))
    for output, answer in zip(decode(model, recorder), model.answers, strict=True):
        torch.testing.assert_close(recorder.read(output), answer.features, atol=2e-4, rtol=1e-3)


def test_every_kept_length(model):
    for kept in range(1, 17):
        outputs = decode(model, ScriptedDrafter(model.answers, [kept - 1], 16))
        assert all(set(output.step_lengths[:-1]) == {kept} for output in outputs)


def test_trees(model):
    outputs = decode(model, BranchingDrafter(model.answers), draft="tree", tree_nodes=16)
    assert len({length for output in outputs for length in output.step_lengths}) > 3


def test_experts_may_be_stored_apart_or_stacked(model, tmp_path):
    model.theirs.save_pretrained(tmp_path, save_original_format=False)
    apart, stacked = (" ".join(load_file(folder / "model.safetensors")) for folder in (model.folder, tmp_path))
    assert "experts.5.up_proj.weight" in apart and "experts.gate_up_proj" in stacked
    assert torch.equal(our_logits(load_target(tmp_path, "cpu", "float32")), our_logits(model.target))


def test_a_fine_tune_that_was_saved_with_its_prefix_thrice(models, tmp_path):
    def nest(tensors, _):
        for key in list(tensors):
            nested = key.replace("language_model.", "language_model." * 3).replace("visual.", "language_model.visual.")
            tensors[nested] = tensors.pop(key)

    model = models("qwen3.5")
    assert torch.equal(our_logits(load_target(altered(model.folder, tmp_path, nest), "cpu")), our_logits(model.target))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, c: t.pop("model.layers.1.mlp.experts.4.up_proj.weight"), "lacks .*experts.4.up_proj"),
        (lambda t, c: c.update(moe_intermediate_size=8), r"of shape \[16, 32\]"),
        (lambda t, c: c.update(num_experts_per_tok=7), "7 of 6 experts"),
    ],
)
def test_a_damaged_checkpoint_is_refused(models, tmp_path, change, message):
    with pytest.raises(SpecdecError, match=message):
        load_target(altered(models("qwen3").folder, tmp_path, change), "cpu")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_the_experts_is_merged(models, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    assert_same(tmp_path, save_adapter(models("qwen3").folder, tmp_path, settings))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off; test_mixtures_gpu.py runs the kernels")
def test_the_triton_kernels_compute_a_layer(models, interpreter_loop_bounds):
    model, x = models("qwen3.5 text"), torch.randn(5, 32)
    ours = load_target(model.folder, "cpu", "float32", "triton").decoder.layers[0].mlp
    torch.testing.assert_close(ours(x), model.theirs.model.layers[0].mlp(x[None])[0])


@pytest.mark.parametrize(("seconds_per_expert", "drafts"), [(0, True), (1, False)])
def test_the_automatic_choice_sees_what_a_window_wakes(tmp_path, monkeypatch, seconds_per_expert, drafts):
    """A step of the chain keeps two tokens. That pays only if its window's further experts cost nothing."""
    target = load_target(save_qwen3_moe(tmp_path, num_experts=16, num_experts_per_tok=1, num_hidden_layers=1), "cpu")
    params, clock = SamplingParams(80, temperature=9, seed=0, ignore_eos=True), [0.0]
    plain = Engine(target).generate(TEXTS[:1], params)

    def charge(_, given):
        clock[0] += 1 + seconds_per_expert * int(given[1].counts.count_nonzero())

    mixtures_of(target.decoder)[0].experts.register_forward_pre_hook(charge)
    monkeypatch.setattr("specdec.engine.automatic.perf_counter", lambda: clock[0])
    engine = Engine(target, ScriptedDrafter(plain, [1], 16), EngineSettings(max_batch=1, max_len=128, draft="auto"))
    (output,) = engine.generate(TEXTS[:1], params)
    assert output.token_ids == plain[0].token_ids
    assert (output.step_lengths.count(2) > output.step_lengths.count(1)) == drafts


def test_the_judge_allows_for_experts_that_tie_in_16_bits_only(tmp_path):
    folder, prompt, tokens = save_qwen3_moe(tmp_path, num_experts=32), EncodedPrompt(TEXTS[0]), TEXTS[1]
    for dtype in ("float32", "bfloat16"):
        judge = Judge(load_target(folder, "cpu", dtype), EngineSettings(max_len=64))
        assert judge.allowances(prompt, tokens, judge.states(prompt, tokens)).any() == (dtype == "bfloat16")

    mixture, logits = (
        mixtures_of(judge.target.decoder)[0],
        torch.tensor([[4, 3, 2, 2, 0], [4, 3, 2, 1.9, 0]]).bfloat16(),
    )
    mixture.gate = torch.nn.Identity()
    with ties_reversed([mixture]):
        assert mixture.gate(logits).topk(3).indices.tolist() == [[0, 1, 3], [0, 1, 2]]


@pytest.mark.parametrize(("shape", "total", "active"), [("qwen3-30b-a3b", 30.5, 3.35), ("qwen3.5-35b-a3b", 34.7, 3.45)])
def test_the_shipped_shapes_have_the_published_sizes(shape, total, active):
    config = read_target_config(shape_folder(shape))
    decoder = empty_decoder(config, load_ops("reference"), torch.device("meta"), torch.bfloat16)
    weights = sum(weight.numel() for weight in decoder.parameters())
    assert (weights / 1e9, (weights - count_idle_weights(config)) / 1e9) == pytest.approx((total, active), rel=0.005)
    drafter_config(shape).check_fits(config)


def test_the_byte_floor_counts_the_experts_that_a_step_wakes(tmp_path):
    folder = save_qwen3_moe(tmp_path / "shape", num_experts=64, num_experts_per_tok=2)
    shutil.copy(save_drafter(tmp_path, folder, "dflash2", block_size=8) / "config.json", folder / "drafter.json")
    torch.manual_seed(0)
    drafted, plain = (Workload(standard(str(folder)), replace(BEST, drafter=d), CPU) for d in ("dflash2", "none"))
    assert woken_experts(plain, 1) == 2 and 10 < woken_experts(drafted, 1) <= 16
    with plain.decoding(1):
        expert = 3 * 16 * 32 + 4 * (2 * 16 + 32)  # in FP8, with a scale for each row
        assert least_bytes(plain, [20], woken=12) - least_bytes(plain, [20], woken=2) == 2 * 10 * expert
