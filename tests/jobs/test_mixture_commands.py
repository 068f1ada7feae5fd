"""The commands on mixtures of experts."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.utils.match import match_name
from quant.test_checkpoints import TOKENS, load, our_logits
from safetensors.torch import load_file
from tiny_mixtures import save_qwen3_5_moe, save_qwen3_moe
from tiny_quantized import save_quantized
from transformers import AutoModelForCausalLM


@pytest.mark.parametrize("save", [save_qwen3_moe, save_qwen3_5_moe])
def test_run_trains_and_evaluates_a_drafter(command, tmp_path, save):
    status, _, stderr = command("run", f"target.path={save(tmp_path / 'mixture')}")
    assert status == 0, stderr
    result = json.loads(Path("out/eval.json").read_text())
    assert result["identical"] == result["prompts"] == 2 and result["acceptance_length"] >= 1


def test_quantize_writes_each_expert_under_its_own_name(command_line, tmp_path):
    original = save_qwen3_5_moe(tmp_path / "mixture")
    keys = ["device=cpu", "data.path=prompts.txt", "out=out", "sampling.max_tokens=16", "data.held_out=2"]
    command = command_line([f"Number {number}" for number in range(8)], keys)
    status, _, stderr = command("quantize", f"target.path={original}", "quant=mixed")
    assert status == 0, stderr
    layers = json.loads(Path("out/quantization.json").read_text())["layers"]
    formats = {layer["kind"]: layer["format"] for layer in layers}
    assert (formats["experts.gate_up_proj"], formats["shared_expert.down_proj"]) == ("nvfp4", "fp8")

    groups = json.loads(Path("out/target/config.json").read_text())["quantization_config"]["config_groups"].values()
    patterns = [pattern for group in groups for pattern in group["targets"]]
    keys = load_file("out/target/model.safetensors")
    experts = [key.removesuffix(".weight_scale") for key in keys if ".experts." in key and key.endswith("weight_scale")]
    assert len(experts) == 2 * 6 * 3 and sum(".experts" in pattern for pattern in patterns) == 2 * 3
    assert all(sum(match_name(name, pattern) for pattern in patterns) == 1 for name in experts)
    ours, theirs = (our_logits(load(folder)) for folder in (Path("out/target"), original))
    assert 0.9 < torch.cosine_similarity(ours, theirs).median() < 1


def test_transformers_reads_our_fp8_experts(tmp_path):
    save_quantized(save_qwen3_moe(tmp_path / "old"), folder := tmp_path / "new", formats=["fp8"], activations=False)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)(torch.tensor([TOKENS])).logits[0]
    assert torch.cosine_similarity(our_logits(load(folder)), theirs.float()).median() > 0.999
