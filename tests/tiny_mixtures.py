"""Tiny mixtures of experts as transformers writes them, and checkpoints in the layout of Qwen's FP8 releases."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from tiny import save_target
from tiny_hybrid import FULL, LINEAR, save_hybrid

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
BLOCKWISE = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def save_qwen3_moe(folder, **overrides):
    usual = {"num_hidden_layers": 2, "norm_topk_prob": True}
    return save_target(folder, "qwen3_moe", tokenizer=True, **EXPERTS | usual | overrides)


def save_qwen3_5_moe(folder, **overrides):
    usual = {"layer_types": [LINEAR, FULL], "intermediate_size": None, "shared_expert_intermediate_size": 32}
    return save_hybrid(folder, family="qwen3_5_moe", **EXPERTS | usual | overrides)


def save_blockwise(original, folder):
    """Every projection but a Gated DeltaNet's a and b. No two squares have the same scale."""
    shutil.copytree(original, folder)
    tensors, draws = load_file(original / "model.safetensors"), torch.Generator().manual_seed(0)
    for key in [key for key in tensors if re.search(r"layers\..*_proj(_qkv|_z)?\.weight$", key)]:
        weight = tensors[key]
        squares = [-(-size // 128) for size in weight.shape]
        scales = (weight.abs().max() / 448 * (1 + 7 * torch.rand(squares, generator=draws))).bfloat16()
        spread = torch.kron(scales.float(), torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
        tensors[key], tensors[f"{key}_scale_inv"] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn), scales
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": BLOCKWISE}))
    return folder
