"""Adapters as peft writes them, against peft's own model with the adapter left unmerged."""

import json
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, save_target
from tiny_hybrid import save_hybrid
from tiny_quantized import save_quantized
from tiny_vision import save_image_target
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specdec import Engine, SamplingParams, SpecdecError
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.storage.hub import fingerprint
from specdec.targets.target import load_target

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = [5, 9, 33, 2, 17, 40, 8, 21]
BASES = {
    "llama": save_target,
    "tied": lambda folder: save_target(folder, "qwen3", tie_word_embeddings=True),
    "gpt2": lambda folder: save_target(folder, "gpt2", tie_word_embeddings=True),
    "idefics3": save_image_target,
    "qwen3_5": lambda folder: save_hybrid(folder, images=True),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: save(tmp_path_factory.mktemp("base")) for name, save in BASES.items()}


def lora(*modules, **options):
    return peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(modules) or "all-linear", **options)


def save_adapter(base, folder, settings, tokens=None, loader=AutoModelForCausalLM):
    """Returns peft's model. Every trained weight has moved."""
    torch.manual_seed(0)
    model = loader.from_pretrained(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, settings).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model


def logits(folder, tokens=TOKENS):
    target = load_target(folder, "cpu", "float32")
    recorder = FeatureRecorder([target.config.layers - 1])
    [output] = Engine(target, recorder, EngineSettings(1, 16)).generate([tokens], SamplingParams(max_tokens=1))
    return target.decoder.lm_head(recorder.read(output))


def assert_same(folder, model, tokens=TOKENS):
    with torch.no_grad():
        torch.testing.assert_close(logits(folder, tokens), model(torch.tensor([tokens])).logits[0], atol=1e-3, rtol=0)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("base", "settings", "tokens"),
    [
        ("llama", lora(task_type="CAUSAL_LM"), None),
        ("llama", lora("q_proj", "down_proj", use_dora=True, use_rslora=True, modules_to_save=["norm"]), None),
        ("llama", lora("v_proj", modules_to_save=["embed_tokens", "lm_head"]), 70),
        ("llama", lora("v_proj", "embed_tokens", "lm_head"), 70),
        ("tied", lora("v_proj"), 70),
        ("tied", lora("v_proj", "embed_tokens"), None),
        ("tied", lora("v_proj", "lm_head"), None),
        ("tied", lora("v_proj", modules_to_save=["lm_head"]), 70),
        ("tied", lora("v_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=True), None),
        ("tied", lora("v_proj", trainable_token_indices=[5, 69]), 70),
        ("gpt2", lora("c_attn", modules_to_save=["wte"]), 70),
        ("llama", peft.IA3Config(), None),
        ("llama", peft.LoHaConfig(r=2, target_modules=["v_proj"]), None),
        ("llama", peft.LoKrConfig(r=2, target_modules=["v_proj"]), None),
        ("llama", peft.AdaLoraConfig(total_step=10, target_modules=["v_proj"]), None),
        ("llama", peft.OFTConfig(oft_block_size=8, target_modules=["v_proj"]), None),
        ("llama", peft.VeraConfig(r=2, target_modules=["v_proj"]), None),
        ("tied", peft.TrainableTokensConfig(token_indices=[5]), None),
    ],
)
def test_an_adapter_alone_is_merged_into_its_base(tmp_path, bases, base, settings, tokens):
    assert_same(tmp_path, save_adapter(bases[base], tmp_path, settings, tokens), [*TOKENS, (tokens or 64) - 1])


@pytest.mark.parametrize("base", ["idefics3", "qwen3_5"])
def test_a_vision_tower_is_adapted_too(tmp_path, bases, base):
    model = save_adapter(bases[base], tmp_path, lora("q_proj", "qkv"), loader=AutoModelForImageTextToText)
    assert_same(tmp_path, model, [15, 19, 33, 20])
    theirs, ours = model.merge_and_unload().model.state_dict(), load_target(tmp_path, "cpu").vision.state_dict()
    names = [name for name in ours if name.endswith(("q_proj.weight", "qkv.weight"))]
    assert names and all(torch.equal(ours[name], theirs[name]) for name in names)


@pytest.mark.parametrize("base", ["llama", "gpt2"])
def test_an_adapter_beside_the_weights_is_merged_once_and_into_those(tmp_path, bases, base):
    model = save_adapter(bases[base], tmp_path, lora())
    shutil.copytree(bases[base], tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "adapter_config.json", base_model_name_or_path="/gone")
    assert_same(tmp_path, model)


def test_quantizing_keeps_the_adapter_with_its_tokenizer(tmp_path, bases):
    settings = lora("v_proj", "down_proj", modules_to_save=["lm_head"])
    byte_tokenizer().save_pretrained(base := shutil.copytree(bases["tied"], tmp_path / "base"))
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    save_adapter(base, adapter := tmp_path / "adapter", settings, 272)
    byte_tokenizer().save_pretrained(adapter)
    save_quantized(adapter, quantized := tmp_path / "quantized", formats=("fp8", "bf16"), activations=False)
    assert (logits(quantized) - logits(adapter)).norm() < 0.1 * logits(adapter).norm()
    assert not AutoModelForCausalLM.from_pretrained(quantized).config.tie_word_embeddings
    for folder in (adapter, quantized):
        frontend = load_target(folder, "cpu").frontend
        assert (
            frontend.eos_token_ids == {258} and frontend.encode([{"role": "user", "content": "a"}]).token_ids[0] == 257
        )


def test_an_adapter_of_the_language_model_alone_is_written_under_the_whole_models_names(tmp_path, bases):
    model = save_adapter(bases["qwen3_5"], tmp_path / "adapter", lora("q_proj", "down_proj"))
    save_quantized(tmp_path / "adapter", tmp_path / "written", formats=("bf16",))
    assert_same(tmp_path / "written", model)
    assert (
        load_file(tmp_path / "written/model.safetensors").keys()
        == load_file(bases["qwen3_5"] / "model.safetensors").keys()
    )


def test_a_fingerprint_sees_the_adapter_and_its_base_but_not_their_place(tmp_path, bases):
    save_adapter(bases["llama"], alone := tmp_path / "alone", lora())
    beside = shutil.copytree(bases["llama"], shutil.copytree(alone, tmp_path / "beside"), dirs_exist_ok=True)
    seen = [fingerprint(bases["llama"]), fingerprint(alone)]
    assert fingerprint(beside) == seen[-1]
    for change in ({"lora_alpha": 7}, {"base_model_name_or_path": str(bases["tied"])}):
        edit(alone / "adapter_config.json", **change)
        seen.append(fingerprint(alone))
    tensors = load_file(path := alone / "adapter_model.safetensors")
    save_file({key: tensor + 1 for key, tensor in tensors.items()}, path)
    assert len({*seen, fingerprint(alone)}) == 5


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, bases):
    save_adapter(bases["llama"], folder := tmp_path_factory.mktemp("adapter"), lora("q_proj", "v_proj"), 70)
    return folder


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": "/gone"}, "adapter of /gone, which is neither"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING, which specdec cannot merge"),
        ({"megatron_config": {"a": 1}}, "with megatron_config"),
        ({"target_modules": ["q_proj"]}, "has surplus tensors, such as .*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "lacks tensors, such as .*k_proj"),
        ({"r": 3}, "peft cannot merge"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, adapter, changes, words):
    edit(shutil.copytree(adapter, tmp_path, dirs_exist_ok=True) / "adapter_config.json", **changes)
    with pytest.raises(SpecdecError, match=words):
        load_target(tmp_path, "cpu")


def test_new_tokens_without_weights_a_pickle_and_a_lack_of_peft_are_refused(tmp_path, adapter, monkeypatch):
    path = shutil.copytree(adapter, tmp_path, dirs_exist_ok=True) / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if "lm_head" not in key}, path)
    with pytest.raises(SpecdecError, match="adds tokens but lacks their weights"):
        load_target(tmp_path, "cpu")
    path.rename(path.with_suffix(".bin"))
    with pytest.raises(SpecdecError, match="pickles are never loaded"):
        load_target(tmp_path, "cpu")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(SpecdecError, match=r"specdec\[adapters\]"):
        load_target(adapter, "cpu")
