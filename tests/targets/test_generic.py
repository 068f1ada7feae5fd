"""Families that we have no decoder for, against transformers' eager attention."""

import gc
import json
import logging
import weakref
from dataclasses import replace
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import SIZES, ScriptedDrafter, randomized, save_drafter, save_target
from tiny_hybrid import chat, noise
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Gemma3Config, Mistral3Config
from transformers.models.mistral import modeling_mistral as mistral

from specdec import Engine, SamplingParams, SpecdecError
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.targets import fit, generic, generic_swaps
from specdec.targets.families import generic as generic_family
from specdec.targets.generic_loading import try_steps
from specdec.targets.target import load_target

MIXED = {"sliding_window": 14, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LONGROPE |= {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 12}
SHARING = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64, "num_kv_shared_layers": 1}
SHARING |= {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
# Windows are longer than the trial at loading, so that only the mask can have told of them.
FAMILIES = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gemma3": ("gemma3_text", MIXED | {"query_pre_attn_scalar": 7, "final_logit_softcapping": 1.5}),
    "gemma2": ("gemma2", MIXED | {"query_pre_attn_scalar": 7, "attn_logit_softcapping": 2.0}),
    "gemma4": ("gemma4_text", MIXED | SHARING),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "mistral": ("mistral", {"sliding_window": 14}),
    "sinks": ("gpt_oss", MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "latent": ("deepseek_v3", LATENT | {"num_key_value_heads": 4}),
    "granite": ("granite", {"embedding_multiplier": 3.0, "attention_multiplier": 0.5, "logits_scaling": 4.0}),
    "partial rotation": ("phi3", {"partial_rotary_factor": 0.5}),
    "neighbours rotate": ("cohere", {}),
    "biased head": ("phi", {}),
    "gelu llama": ("llama", {"hidden_act": "gelu"}),
    "longrope llama": ("llama", {"rope_parameters": LONGROPE}),
}
PROMPTS = [Random(n).choices(range(64), k=n) for n in (30, 1, 17)]
SAMPLED = SamplingParams(max_tokens=12, temperature=1.0, seed=3)


def save(folder, name, **more):
    family, overrides = FAMILIES[name]
    return save_target(folder, family, **{"pad_token_id": None} | overrides | more)


def engine_of(target, drafter=None, **settings):
    return Engine(target, drafter, EngineSettings(page_size=16, prefill_tokens=13, **settings))


@pytest.mark.parametrize("name", FAMILIES)
def test_features_logits_and_tokens_match(tmp_path, name):
    target, recorder = load_target(save(tmp_path, name), "cpu"), FeatureRecorder([2, 0, 1])
    model, plain = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"), []
    for _, output in engine_of(target, recorder).stream(PROMPTS, SamplingParams(max_tokens=12)):
        if output.finish_reason is None:
            continue
        with torch.no_grad():
            theirs = model(torch.tensor([output.prompt_token_ids + output.token_ids[:-1]]), output_hidden_states=True)
        features, decoder = recorder.read(output), target.decoder
        expected = torch.cat([theirs.hidden_states[layer + 1][0] for layer in (2, 0, 1)], dim=1)
        torch.testing.assert_close(features, expected, atol=2e-4, rtol=1e-4)
        logits = decoder.finish_logits(decoder.lm_head(features[:, :32].contiguous()))
        torch.testing.assert_close(logits, theirs.logits[0], atol=2e-4, rtol=1e-4)
        assert output.token_ids == theirs.logits[0, -12:].argmax(dim=-1).tolist()
        plain.append(output)
    assert len(plain) == len(PROMPTS)

    answers = engine_of(target).generate(PROMPTS, SAMPLED)
    drafted = engine_of(target, ScriptedDrafter(answers, [3, 0, 1, 2])).generate(PROMPTS, SAMPLED)
    assert [output.token_ids for output in drafted] == [output.token_ids for output in answers]
    assert drafted[0].step_lengths == [4, 1, 2, 3, 1]  # forced acceptance
    assert why_no_graphs(target.decoder) is None
    assert bool(swapped(target.decoder)) == (name != "gpt2")  # which has no module of the kinds that are swapped


def why_no_graphs(decoder):
    """As on a GPU, whose attention does not read the device as the reference does."""
    decoder.ops = replace(decoder.ops, attention=lambda q, *_, **__: q.flatten(1))
    try_steps(decoder)
    return decoder.why_no_graphs


def swapped(decoder):
    return {type(module).__name__ for module in decoder.modules() if "forward" in vars(module)}


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("specdec"), "propagate", True)
    caplog.set_level(logging.INFO, "specdec")
    return caplog


def test_a_step_that_needs_the_host_gets_no_graphs(tmp_path, logged):
    decoder = load_target(save(tmp_path, "mistral"), "cpu").decoder
    for words, fault in [
        ("reads a value", lambda x: bool(x.sum() > 0)),
        ("reads a value", lambda x: x.tolist()),
        ("reads a value", lambda x: x.numpy()),
        ("shape depends on values", lambda x: x[x > 0]),
        ("shape depends on values", lambda x: torch.where(x > 0)),
        ("from the host's numbers", lambda x: x.new_tensor([2.0])),
        ("copies between devices", lambda x: x.to("meta")),
        ("reads a value", lambda x: x.shape[1] > 1 and x.max().item()),
    ]:
        with decoder.body.norm.register_forward_pre_hook(lambda _, given, fault=fault: (fault(*given), given)[1]):
            reason = why_no_graphs(decoder)
        assert words in reason and "(test_generic.py, line" in reason and not decoder.graph_safe
        assert f"without CUDA graphs, since {reason}" in logged.messages[-1]
    assert why_no_graphs(decoder) is None and decoder.graph_safe


def test_gemma_3_with_its_vision_tower_gets_graphs(tmp_path):
    """All but its smallest sizes are published so."""
    text = SIZES | {"num_hidden_layers": 2, "vocab_size": 64}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(text_config=text, vision_config=vision, image_token_index=63)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert why_no_graphs(load_target(tmp_path, "cpu").decoder) is None


def assert_greedy(target, model):
    [output] = engine_of(target).generate(PROMPTS[:1], SamplingParams(max_tokens=12))
    logits = model(input_ids=torch.tensor([PROMPTS[0] + output.token_ids[:-1]]), use_cache=False).logits
    assert output.token_ids == logits[0, -12:].argmax(dim=-1).tolist()


def test_a_model_behind_a_vision_tower_serves_for_text(tmp_path):
    """Mistral Small 3 has no class of a causal language model."""
    text = SIZES | {"model_type": "mistral", "num_hidden_layers": 2, "vocab_size": 64, "eos_token_id": None}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = randomized(lambda: AutoModelForImageTextToText.from_config(config), seed=0)
    model.save_pretrained(tmp_path)
    assert_greedy(target := load_target(tmp_path, "cpu"), model)
    with pytest.raises(SpecdecError, match="'mistral3' model, specdec runs only the language model"):
        target.frontend.encode(chat(noise(9, 9)))
    assert why_no_graphs(target.decoder) is None


def test_gpt_oss_loads_from_mxfp4(tmp_path):
    path = save(tmp_path, "sinks", intermediate_size=32) / "model.safetensors"
    model, tensors = AutoModelForCausalLM.from_pretrained(tmp_path), load_file(path)
    sizes, draws = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), torch.Generator().manual_seed(0)
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, depth, channels = tensors.pop(key).shape
        codes = torch.randint(16, (experts, channels, depth // 32, 32), generator=draws)
        powers = torch.randint(-6, -2, codes.shape[:-1], generator=draws)
        values = torch.cat([sizes, -sizes])[codes] * 2.0 ** powers[..., None]
        model.get_parameter(key).data = values.flatten(2).mT.contiguous()
        tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{key}_scales"] = (127 + powers).byte()
    save_file(tensors, path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))

    assert_greedy(target := load_target(tmp_path, "cpu"), model)
    assert {weight.dtype for weight in target.decoder.parameters()} == {torch.float32}
    assert fit.weight_bytes(target.config, torch.device("cuda"), torch.bfloat16) == 2 * model.num_parameters()


def test_a_fault_at_another_size_is_found_before_the_capture(tmp_path):
    target = load_target(save(tmp_path, "mistral"), "cpu")
    target.decoder.body.norm.register_forward_hook(lambda _, __, x: x if x.shape[1] != 3 else x * x.max().item())
    assert why_no_graphs(target.decoder) is None
    with pytest.raises(SpecdecError, match=r"reads a value.*engine\.graphs=false"), target.decoder.rehearsal():
        engine_of(target).generate([[1, 2, 3]], SamplingParams(max_tokens=1))
    assert not target.decoder.graph_safe


def test_only_what_agrees_is_swapped(tmp_path, monkeypatch):
    def kinds(name):
        return swapped(load_target(save(tmp_path / name, name), "cpu", "bfloat16").decoder)

    assert kinds("gemma3") == {"Linear", "Gemma3RMSNorm", "Gemma3Attention"}
    assert kinds("neighbours rotate") == {"Linear"}
    plain = mistral.MistralRMSNorm.forward
    monkeypatch.setattr(mistral.MistralRMSNorm, "forward", lambda norm, x: plain(norm, x.clamp(-999, 999)))
    assert kinds("mistral") == {"Linear", "MistralAttention"}  # the trial's states are too small to show that


def test_swaps_that_fail_the_trial_are_taken_back(tmp_path, monkeypatch, logged):
    monkeypatch.setattr(generic_swaps, "multiply", lambda ops, weight, bias, x: 1.1 * x @ weight.T)
    assert not swapped(load_target(save(tmp_path, "mistral"), "cpu").decoder)
    assert "keeps transformers' slower ops" in logged.text


def test_swaps_do_not_keep_a_dropped_layer_alive(tmp_path):
    layers = load_target(save(tmp_path, "mistral"), "cpu").decoder.body.layers
    attention = weakref.ref(layers[0].self_attn)
    gc.collect()
    del layers[0].self_attn
    assert attention() is None


def test_the_engine_samples_from_the_finished_logits(tmp_path):
    """Granite divides its logits, as a temperature would."""
    scaled, plain = (save(tmp_path / str(scale), "granite", logits_scaling=scale) for scale in (4.0, 1.0))
    outputs = [
        Engine.from_pretrained(folder).generate(PROMPTS[:1], SamplingParams(20, temperature=temperature, seed=0))[0]
        for folder, temperature in ((scaled, 0.25), (plain, 1.0), (plain, 0.25))
    ]
    assert outputs[0].token_ids == outputs[1].token_ids != outputs[2].token_ids


@pytest.mark.parametrize(("name", "dtype"), [("mixtral", torch.bfloat16), ("mixtral", torch.float64)])
def test_the_trial_leaves_the_weights_as_they_were(tmp_path, name, dtype):
    target = load_target(save(tmp_path, name), "cpu", dtype)
    assert {weight.dtype for weight in target.decoder.parameters()} == {dtype}
    assert len(engine_of(target).generate(PROMPTS, SAMPLED)[0].token_ids) == 12


def test_the_triton_op_serves_too(tmp_path, device, interpreter_loop_bounds):
    folder, params = save(tmp_path, "gemma3", sliding_window=2), SamplingParams(max_tokens=2)
    targets = [load_target(folder, device, "float32", backend) for backend in ("reference", "triton")]
    engines = [engine_of(target, max_len=8) for target in targets]
    ours, theirs = (engine.generate([[3, 9, 4]], params)[0].token_ids for engine in engines)
    assert ours == theirs and not engines[1].uses_graphs


@pytest.mark.parametrize(("name", "more"), [("gpt2", {"max_position_embeddings": 64}), ("longrope llama", {})])
def test_a_window_may_reach_past_the_last_position(tmp_path, name, more):
    target = load_target(save(tmp_path, name, **more), "cpu")
    prompts = [Random(n).choices(range(64), k=n) for n in (5, 60, 62, 63)]
    answers = engine_of(target).generate(prompts, SAMPLED)
    drafted = engine_of(target, ScriptedDrafter(answers, [1], block_size=8)).generate(prompts, SAMPLED)
    assert [output.token_ids for output in drafted] == [output.token_ids for output in answers]
    assert [len(output.token_ids) for output in answers] == [12, 4, 2, 1]
    with pytest.raises(SpecdecError, match="past the 64 positions"):
        engine_of(target, max_len=65)
    with pytest.raises(SpecdecError, match="no CUDA graphs"):
        engine_of(target, graphs=True)


def test_a_dflash_drafter_steps_as_with_the_authors(tmp_path, monkeypatch):
    """They too give the drafter the raw embeddings, which Gemma scales for itself."""
    import dflash.model

    monkeypatch.setattr(dflash.model, "_cuda_time", lambda: 0.0)
    target = save(tmp_path / "target", "gemma3", vocab_size=6)
    drafter, prompt = save_drafter(tmp_path / "drafter", target), [0, 3, 1, 5, 2]
    [ours] = Engine.from_pretrained(target, drafter, "cpu").generate([prompt], SamplingParams(max_tokens=30))
    models = dflash.model.DFlashDraftModel.from_pretrained(drafter), AutoModelForCausalLM.from_pretrained(target)
    theirs = dflash.model.dflash_generate(*models, torch.tensor([prompt]), 40, None, return_stats=True)
    assert ours.token_ids == theirs.output_ids[0, 5:35].tolist()
    assert ours.step_lengths[:-1] == theirs.acceptance_lengths[: len(ours.step_lengths) - 1]


def test_a_new_drafter_starts_from_the_true_gain_of_the_last_norm(tmp_path):
    for name, key, offset in (("gemma3", "model.norm.weight", 1), ("gpt2", "transformer.ln_f.weight", 0)):
        stored = load_file(save(tmp_path / name, name) / "model.safetensors")[key]
        gain = load_target(tmp_path / name, "cpu").decoder.norm.weight.data
        torch.testing.assert_close(gain, stored + offset, atol=1e-4, rtol=0)


def test_a_hybrids_class_with_attention_in_every_layer_is_decoded(tmp_path):
    granite_4 = {"layer_types": ["full_attention"] * 3, "num_local_experts": 0, "mamba_n_heads": 4, "head_dim": 8}
    target = load_target(save_target(tmp_path, "granitemoehybrid", pad_token_id=None, **granite_4), "cpu")
    assert_greedy(target, AutoModelForCausalLM.from_pretrained(tmp_path))
    assert why_no_graphs(target.decoder) is None


def test_leaving_the_fast_path_is_logged(tmp_path, logged):
    assert load_target(save_target(tmp_path / "usual"), "cpu").decoder.graph_safe
    assert "transformers' layers" not in logged.text
    load_target(save(tmp_path / "gelu", "gelu llama"), "cpu")
    assert "lacks the activation 'gelu'" in logged.text


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("mamba", "'mamba' model"),
        ("qwen3_next", "linear_attention layers"),
        ("granitemoehybrid", "linear_attention layers"),
        ("recurrent_gemma", "cannot be rolled back|linear_attention layers"),
        ("llama4_text", "chunked_attention layers"),
        ("t5", "not supported"),
        ("bart", "not supported"),
    ],
)
def test_a_family_is_refused_before_its_weights_are_read(tmp_path, family, words):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(SpecdecError, match=words):
        Engine.from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "overrides", "words"),
    [
        ("bloom", {}, "attention interface"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "paged cache"),
        ("lfm2", {"layer_types": ["conv", "full_attention", "full_attention"]}, "mixes tokens"),
        ("cohere", {"logit_scale": 1.01}, "logits come from more"),
    ],
)
def test_the_trial_refuses_what_no_name_told_of(tmp_path, monkeypatch, family, overrides, words, dtype):
    monkeypatch.setattr(generic_family, "ATTENTION_KINDS", {"conv", *generic_family.ATTENTION_KINDS})
    monkeypatch.setattr(generic, "LOGIT_SCALES", {})
    with pytest.raises(SpecdecError, match=f"'{family}' model .*{words}"):
        Engine.from_pretrained(save_target(tmp_path, family, **overrides), device="cpu", dtype=dtype)


def test_missing_and_damaged_weights_are_refused(tmp_path):
    path = save(tmp_path, "mistral") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for broken in (tensors | {"model.norm.weight": torch.ones(3)}, dict(list(tensors.items())[1:])):
        save_file(broken, path)
        with pytest.raises(SpecdecError, match="lacks tensors or has them in another shape"):
            Engine.from_pretrained(tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SpecdecError, match="is damaged"):
        Engine.from_pretrained(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(SpecdecError, match="as safetensors"):
        Engine.from_pretrained(tmp_path)


def test_gpt2_itself():
    engine = Engine.from_pretrained("openai-community/gpt2", device="cpu", max_batch=2, max_len=64)
    model = AutoModelForCausalLM.from_pretrained(engine.target.config.folder)
    for output in engine.generate(["The capital of France is", "def main():"], SamplingParams(max_tokens=8)):
        with torch.no_grad():
            logits = model(torch.tensor([output.prompt_token_ids + output.token_ids[:-1]])).logits
        assert output.token_ids == logits[0, -8:].argmax(dim=-1).tolist()
