"""Exact decoding in BF16, at real head sizes and past several splits. Most of the time goes to compiling."""

from dataclasses import replace
from random import Random

import pytest
import torch
from exact_runs import Baseline
from tiny import BranchingDrafter, save_target
from tiny_hybrid import FULL, LINEAR, ROPE, save_hybrid

from specdec import Engine, SamplingParams
from specdec.engine.settings import EngineSettings
from specdec.ops.attention import exact
from specdec.ops.formats import InputFormat
from specdec.ops.table import choose_ops, exact_ops
from specdec.quant.recipe import Recipe, apply_recipe
from specdec.quant.rounding import round_to_nearest
from specdec.targets.target import load_target

pytestmark = pytest.mark.gpu

# Deep enough for products to be split, and with few distinct shapes, since each is compiled for every size of pass.
SIZES = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 1024, "max_position_embeddings": 4096}
DENSE = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
SMALL_HEADS = DENSE | {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
HYBRID = SIZES | {"layer_types": [LINEAR, FULL], "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
HYBRID |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 128}
HYBRID |= {"linear_value_head_dim": 128, "rope_parameters": ROPE | {"rope_theta": 1e6}}
LENGTHS = [2, 245, 500, 2035]  # the outputs cross splits, and with small heads the last goes where those grow longer
CONTROLS = [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.9}, {"repetition_penalty": 1.3}]


def baseline_of(kind, folder):
    if kind == "hybrid":
        save_hybrid(folder, tokenizer=False, **HYBRID)
    elif kind == "experts":
        save_target(folder, "qwen3_moe", **DENSE, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256)
    else:
        save_target(folder, "qwen3", **(SMALL_HEADS if kind == "small heads" else DENSE))
    target = load_target(folder, "cuda", "bfloat16")
    if kind in ("fp8", "nvfp4"):
        apply_recipe(target.decoder, Recipe(kind), target.decoder.ops)
    prompts = [Random(length).choices(range(1024), k=length) for length in LENGTHS]
    params = [SamplingParams(40, seed=seed, ignore_eos=True, **controls) for seed, controls in enumerate(CONTROLS)]
    return Baseline(target, prompts, params, cache_format="fp8" if kind == "fp8 cache" else "bf16")


@pytest.mark.parametrize("kind", ["dense", "small heads", "hybrid", "experts", "fp8", "nvfp4", "fp8 cache"])
def test_logits_are_the_same_bits_however_they_are_reached(kind, tmp_path):
    baseline, draw = baseline_of(kind, tmp_path), Random(kind)
    for _ in range(2):
        load = {"max_batch": draw.randint(2, 4), "prefill_tokens": draw.randint(50, 900), "skipped": draw.randrange(12)}
        width = draw.randint(2, 32)
        assert baseline.differences(**load) == 0, load
        assert baseline.in_chains([width, *draw.choices(range(width), k=4)], width, **load) == 0, (width, load)
        nodes = draw.randint(8, 32 if kind == "hybrid" else 64)
        assert baseline.in_trees(8, nodes, **load) == 0, (nodes, load)

    settings = EngineSettings(**baseline.settings, max_batch=4, exact=True, draft="tree", tree_nodes=nodes)
    engine = Engine(baseline.target, BranchingDrafter(baseline.outputs), settings)
    replayed = engine.generate(baseline.prompts, baseline.params)
    assert engine.uses_graphs and [o.token_ids for o in replayed] == [o.token_ids for o in baseline.outputs]


def test_the_comparison_fails_if_the_splits_move(tmp_path, monkeypatch):
    baseline = baseline_of("dense", tmp_path)
    assert baseline.differences() == 0
    monkeypatch.setattr(exact, "first_split_keys", lambda dim: 320)
    assert baseline.differences() > 0


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
def test_a_rows_product_is_the_same_among_any_others(backend, format, device):
    torch.manual_seed(0)
    ops, x = exact_ops(choose_ops(backend, device, torch.bfloat16)), torch.randn(4300, 4096, device=device).bfloat16()
    for channels in (4096, 6144):  # with splits and without
        weight = (torch.randn(channels, 4096, device=device) / 64).bfloat16()
        matrix = None if format == "bf16" else round_to_nearest(weight, format)
        with torch.no_grad():
            whole, *parts = (
                ops.linear(rows, weight, None)
                if matrix is None
                else ops.quantized_linear(ops.quantize(rows, InputFormat() if format == "fp8" else None), matrix, None)
                for rows in (x, x[-1:], x[-50:], x[-300:])
            )
        truth = x.float() @ (weight if matrix is None else replace(matrix, dtype=torch.float32).expand()).float().T
        assert (whole - truth).norm() < (0.04 if format == "fp8" else 0.004) * truth.norm()
        assert all(torch.equal(part, whole[-len(part) :]) for part in parts)
