"""Quantized targets and drafters in the engine."""

from dataclasses import replace

import pytest
import torch
from tiny import ScriptedDrafter, save_drafter, save_target
from tiny_hybrid import chat, noise, save_hybrid
from tiny_quantized import save_quantized
from tiny_vision import save_image_target

from specdec import Engine, SamplingParams, SpecdecError
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.evaluation.differences import Pair, find_differences, tie_bound
from specdec.evaluation.transcripts import Transcripts, remembering_images
from specdec.layers.linear import Linear
from specdec.quant.layers import Execution, describe, quantized_layers
from specdec.quant.recipe import Recipe, apply_recipe
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import load_target

PARAMS = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
PROMPTS = [[5, 9, 33, 2], [17]]
FAMILIES = {"llama": save_target, "idefics3": save_image_target, "qwen3_5": lambda path: save_hybrid(path, images=True)}


def tokens_of(engine, prompts=PROMPTS):
    return [output.token_ids for output in engine.generate(prompts, PARAMS)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_and_calibration_see_the_quantized_targets_plain_decoding(tmp_path, family):
    save_quantized(FAMILIES[family](tmp_path / "old"), tmp_path / "new", head="nvfp4")
    target = load_target(tmp_path / "new", "cpu", "float64", execution=Execution(fp4_activations=True))
    prompts = PROMPTS if family == "llama" else [*PROMPTS, chat("Read", noise(40, 24))]
    prompts, settings = [target.frontend.encode(prompt) for prompt in prompts], EngineSettings(max_len=256)
    passes = []
    if target.vision is not None:
        read = target.vision.forward
        target.vision.forward = lambda tiles: passes.append(tiles) or read(tiles)
    with remembering_images(target):
        plain = Engine(target, None, settings).generate(prompts, PARAMS)
        once, expected = len(passes), [output.token_ids for output in plain]
        assert tokens_of(Engine(target, ScriptedDrafter(plain, [3, 0, 1, 2]), settings), prompts) == expected
        states = Transcripts(target, list(zip(prompts, expected))).final_states()
    assert target.decoder.lm_head(states).argmax(1).view(len(prompts), -1).tolist() == expected
    assert len(passes) == once and (once > 0) == (family != "llama")


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_fusion_leaves_no_rounding_pass_and_changes_nothing(tmp_path, kind):
    save_quantized(save_hybrid(tmp_path / "old"), tmp_path / "new", ("fp8", "nvfp4", "nvfp4"))
    drafter, found = save_drafter(tmp_path / "drafter", tmp_path / "old", kind), {}
    for fused in (False, True):
        settings = {"fuse_quantization": fused, "fp4_activations": True, "drafter_format": "fp8"}
        engine, passes = Engine.from_pretrained(tmp_path / "new", drafter, "cpu", max_len=64, **settings), []
        for layer in quantized_layers(engine.target.decoder) + quantized_layers(engine._runner.drafter.model):
            counted = lambda x, into, plain=layer.ops.quantize, passes=passes: passes.append(into) or plain(x, into)  # noqa: E731
            layer.ops = replace(layer.ops, quantize=counted)
        found[fused] = [(output.token_ids, output.refused_ids) for output in engine.generate(PROMPTS, PARAMS)]
        assert bool(passes) != fused
    assert found[True] == found[False]


@pytest.mark.parametrize(("body", "head"), [("fp8", "bf16"), ("nvfp4", "fp8"), ("bf16", "nvfp4")])
def test_a_quantized_drafter_drafts_alike_and_cannot_change_the_output(tmp_path, original, body, head):
    drafter, logits = save_drafter(tmp_path, original, "dflash2"), []
    for formats in ({}, {"drafter_format": body, "drafter_head_format": head}):
        engine = Engine.from_pretrained(original, drafter, "cpu", "float64", max_len=64, **formats)
        own, seen = engine._runner.drafter, []
        own.head.register_forward_hook(lambda _, x, out, seen=seen: seen.append(out))
        assert tokens_of(engine) == tokens_of(Engine(engine.target))
        logits.append(next(out for out in seen if len(out) == 3 * len(PROMPTS)))
    assert 0 < (logits[0] - logits[1]).norm() < 0.5 * logits[0].norm()  # unrelated ones would give 1.4
    assert len(quantized_layers(own.model)) == (0 if body == "bf16" else 8)
    assert isinstance(own.head, Linear) == (head == "bf16") and describe(engine.target.decoder) is None


def test_only_trained_drafters_take_a_format(original):
    with pytest.raises(SpecdecError, match="ScriptedDrafter cannot be quantized"):
        plain = Engine.from_pretrained(original, device="cpu").generate(PROMPTS, PARAMS)
        Engine.from_pretrained(original, ScriptedDrafter(plain, [1]), "cpu", drafter_format="fp8")
    with pytest.raises(SpecdecError, match="drafter_format is 'int4'"):
        Engine.from_pretrained(original, drafter_format="int4")


def test_a_recipe_applies_in_memory(original):
    decoder = load_target(original, "cpu").decoder
    with pytest.raises(SpecdecError, match="names such as"):
        apply_recipe(decoder, Recipe(bf16=["q_proj"]), decoder.ops)
    apply_recipe(decoder, Recipe("fp8", bf16=["layers.0.*"], nvfp4=["*.mlp.*"], head="fp8"), decoder.ops)
    assert describe(decoder) == "5 FP8 layers with FP8 activations; 4 NVFP4 layers, weights only"
    with pytest.raises(SpecdecError, match="quantized already"):
        apply_recipe(decoder, Recipe(), decoder.ops)


@pytest.mark.parametrize("activations", [False, True])
def test_near_ties_are_judged_by_the_quantized_head(tmp_path, original, activations):
    save_quantized(original, tmp_path, ["fp8"], "fp8", activations)
    target, settings, recorder = load_target(tmp_path, "cpu"), EngineSettings(max_len=64), FeatureRecorder([2])
    (output,) = Engine(target, recorder, settings).generate(PROMPTS[:1], SamplingParams(max_tokens=1))
    logits = target.decoder.lm_head.weight @ recorder.read(output)[-1]
    best, worst = int(logits.argmax()), int(logits.argmin())
    (found,) = find_differences(target, settings, [Pair("a", 1, EncodedPrompt(PROMPTS[0]), [best], [worst])])
    assert found.logit_gap == pytest.approx(float(logits[best] - logits[worst]), rel=1e-5) and not found.near_tie
    assert (found.bound > 2 * tie_bound(float(logits.abs().max()), torch.float32)) == activations
    assert all((layer.rounding is not None) == activations for layer in quantized_layers(target.decoder))


def test_what_rounded_activations_make_of_bf16_noise_counts_as_near_ties(tmp_path):
    save_quantized(save_hybrid(tmp_path / "old"), tmp_path / "new", ["fp8", "nvfp4"], "fp8")
    target = load_target(tmp_path / "new", "cpu", "bfloat16", execution=Execution(fp4_activations=True))
    prompts, settings = [[token, 9, 33, token + 1] for token in range(24)], EngineSettings(24, 64)
    plain = Engine(target, None, settings).generate(prompts, PARAMS)
    drafted = tokens_of(Engine(target, ScriptedDrafter(plain, [3, 1]), settings), prompts)
    pairs = [Pair("", 1, EncodedPrompt(p), old.token_ids, new) for p, old, new in zip(prompts, plain, drafted)]
    differences = find_differences(target, settings, pairs)
    assert differences and all(found.near_tie for found in differences)


@pytest.mark.gpu
@pytest.mark.parametrize("fp4_activations", [False, True])
@pytest.mark.parametrize("save", [save_target, save_hybrid])
def test_graphs_replay_the_eager_quantized_step(tmp_path, save, fp4_activations):
    save_quantized(save(tmp_path / "old"), tmp_path / "new", ("fp8", "nvfp4", "fp8"), "fp8")
    drafter = save_drafter(tmp_path / "drafter", tmp_path / "old", "dflash2")
    settings = {"fp4_activations": fp4_activations, "drafter_format": "fp8", "drafter_head_format": "nvfp4"}
    eager, graphs = (
        Engine.from_pretrained(tmp_path / "new", drafter, max_batch=1, max_len=64, graphs=own, **settings)
        for own in (False, True)
    )
    assert tokens_of(graphs) == tokens_of(eager)
    rows = zip(PROMPTS, tokens_of(Engine(eager.target, None, EngineSettings(1, 64))), tokens_of(graphs))
    pairs = [Pair("", 1, EncodedPrompt(prompt), plain, drafted) for prompt, plain, drafted in rows]
    assert all(found.near_tie for found in find_differences(eager.target, EngineSettings(1, 64), pairs))
