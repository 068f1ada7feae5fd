"""Our decoder against transformers."""

import json
import logging
import shutil
from random import Random

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file
from tiny import save_target
from tiny_hybrid import save_hybrid
from transformers import AutoModel, AutoModelForCausalLM

from specdec import Drafter, Engine, SamplingParams, SpecdecError
from specdec.storage import hub
from specdec.storage.hub import fingerprint
from specdec.targets.config import read_target_config
from specdec.targets.target import load_target


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | parameters}


SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
VARIANTS = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
    "one kv head": ("llama", {"num_key_value_heads": 1, "head_dim": 8}),
    "no grouping": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 0.1}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "qwen2 sliding": ("qwen2", SLIDING),
    "qwen3 sliding": ("qwen3", SLIDING),
    "unused window": ("qwen2", SLIDING | {"use_sliding_window": False}),
    "linear": ("llama", rope("linear")),
    "dynamic": ("llama", rope("dynamic")),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)),
    "yarn": ("qwen3", rope("yarn", original_max_position_embeddings=128)),
}


class Watcher(Drafter):
    block_size, feature_layers = 1, (2, 0, 1)

    def __init__(self):
        self.features = []

    def propose(self, request):
        return None

    def observe(self, batch, tokens, features):
        self.features.append(features)


def check_against_transformers(folder, source=None, dtype=torch.float32):
    """Chunked prefill over several pages, and then decoding."""
    watcher = Watcher()
    engine = Engine.from_pretrained(folder, watcher, "cpu", dtype, page_size=16, prefill_tokens=13)
    [output] = engine.generate([Random(0).choices(range(64), k=40)], SamplingParams(max_tokens=12))
    model = AutoModelForCausalLM.from_pretrained(source or folder, dtype=dtype)
    with torch.no_grad():
        theirs = model(torch.tensor([output.prompt_token_ids + output.token_ids[:-1]]), output_hidden_states=True)
    features = torch.cat(watcher.features)
    expected = torch.cat([theirs.hidden_states[layer + 1][0] for layer in watcher.feature_layers], dim=1)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)
    logits = engine.target.decoder.lm_head(features[:, :32].contiguous())
    torch.testing.assert_close(logits, theirs.logits[0], atol=1e-4, rtol=0)
    assert output.token_ids == theirs.logits[0, 39:].argmax(dim=-1).tolist()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_features_match(tmp_path, variant):
    family, overrides = VARIANTS[variant]
    check_against_transformers(save_target(tmp_path, family, **overrides))


def test_float64(tmp_path):
    check_against_transformers(save_target(tmp_path, "qwen3"), dtype=torch.float64)


def test_sharded_files(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_target(tmp_path / "whole"))
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    check_against_transformers(tmp_path / "sharded")


def test_the_older_way_to_write_rope(tmp_path):
    source, folder = (save_target(tmp_path / name, **rope("linear")) for name in ("new", "old"))
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    older = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}}
    (folder / "config.json").write_text(json.dumps(config | older))
    check_against_transformers(folder, source)


def test_a_tied_weight_saved_as_the_head(tmp_path):
    source, folder = (save_target(tmp_path / name, tie_word_embeddings=True) for name in ("usual", "renamed"))
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    check_against_transformers(folder, source)


def test_the_weights_are_those_that_transformers_would_choose(tmp_path):
    older = AutoModelForCausalLM.from_pretrained(save_target(tmp_path / "older", seed=1))
    older.save_pretrained(folder := tmp_path / "both", max_shard_size="20KB")
    shutil.copy(save_target(tmp_path / "newer") / "model.safetensors", folder)
    check_against_transformers(folder)
    shutil.copy(tmp_path / "older/model.safetensors", folder / "named.safetensors")
    before = fingerprint(folder)
    edit_config(folder, transformers_weights="named.safetensors")
    check_against_transformers(folder)
    assert fingerprint(folder) != before


def test_shards_of_any_name_tell_models_apart(tmp_path):
    folders = [save_target(tmp_path / str(seed), seed=seed) for seed in range(2)]
    for folder in folders:
        shard = (folder / "model.safetensors").rename(folder / "weights-1.safetensors")
        index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert fingerprint(folders[0]) != fingerprint(folders[1])


def test_tensors_that_transformers_leaves_out_and_a_head_that_it_unties(tmp_path, caplog):
    tensors = load_file(path := save_target(tmp_path, tie_word_embeddings=True) / "model.safetensors")
    more = {"v_head.summary.weight": torch.ones(1, 32), "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(4)}
    save_file(tensors | more | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}, path)
    check_against_transformers(tmp_path)
    assert "not used (1, such as v_head.summary.weight)" in caplog.text


def test_an_image_model_that_was_saved_without_its_head(tmp_path):
    whole = save_hybrid(tmp_path / "whole", images=True, tie_word_embeddings=True)
    AutoModel.from_pretrained(whole).save_pretrained(shutil.copytree(whole, tmp_path / "bare"))
    ours, theirs = (load_target(tmp_path / name, "cpu") for name in ("bare", "whole"))
    for part in ("decoder", "vision"):
        torch.testing.assert_close(getattr(ours, part).state_dict(), getattr(theirs, part).state_dict())


def test_named_templates_and_shards_of_any_name_come_from_the_hub(tmp_path, monkeypatch):
    stored, fetched = save_target(tmp_path / "stored", tokenizer=True), tmp_path / "fetched"
    keys = load_file((stored / "model.safetensors").rename(stored / "part-1.safetensors"))
    index = {"weight_map": dict.fromkeys(keys, "part-1.safetensors")}
    (stored / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("additional_chat_templates/tool_use.jinja", "onnx/config.json"):
        (stored / name).parent.mkdir()
        (stored / name).write_text("tools")

    def download(name, allow_patterns, ignore_patterns, **_):
        names = [str(path.relative_to(stored)) for path in stored.rglob("*.*")]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (fetched / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(stored / name, fetched / name)
        return fetched

    monkeypatch.setattr(hub, "snapshot_download", download)
    frontend = Engine.from_pretrained("someone/model", device="cpu").target.frontend
    assert frontend.template.sources["tool_use"] == "tools" and not (fetched / "onnx").exists()
    assert frontend.config.source.name_or_path == "someone/model"  # by which transformers repairs some tokenizers


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "homemade"}, "remote code is never run"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"is_causal": False}, "reads ahead"),
        ({"hidden_size": "wide"}, "transformers refuses"),
        ({"num_hidden_layers": 4}, "lacks tensors"),
        ({"num_hidden_layers": 2}, "surplus tensors"),
        ({"intermediate_size": 40}, "of shape"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(tmp_path, changes, words):
    edit_config(save_target(tmp_path), **changes)
    with pytest.raises(SpecdecError, match=words):
        Engine.from_pretrained(tmp_path)


def test_damaged_and_missing_weights_are_refused(tmp_path):
    weights = save_target(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(SpecdecError, match="damaged"):
        Engine.from_pretrained(tmp_path)
    weights.unlink()
    with pytest.raises(SpecdecError, match="is missing"):
        Engine.from_pretrained(tmp_path)


def test_dynamic_rope_is_refused_where_it_would_begin_to_scale(tmp_path):
    with pytest.raises(SpecdecError, match="dynamic RoPE"):
        Engine.from_pretrained(save_target(tmp_path, **rope("dynamic")), max_len=513)


def test_a_stray_padding_id_is_not_reported_but_a_stray_eos_is(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    edit_config(save_target(tmp_path), pad_token_id=9001, eos_token_id=9002)
    read_target_config(tmp_path)
    assert "9002" in caplog.text and "9001" not in caplog.text
