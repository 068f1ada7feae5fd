"""Qwen's FP8, with a scale for each square of 128 by 128, against transformers, which expands it on a CPU."""

import pytest
import torch
from exact_runs import Baseline
from quant.test_checkpoints import TOKENS, altered, load, our_logits
from quant.test_kernels import faithful_interpreter  # noqa: F401 - a fixture
from tiny import ScriptedDrafter, save_target
from tiny_hybrid import LINEAR, load_reference
from tiny_mixtures import save_blockwise, save_qwen3_5_moe, save_qwen3_moe

from specdec import Engine, SamplingParams, SpecdecError
from specdec.evaluation.judge import unrounded
from specdec.quant.layers import JoinedLinear, body_layers, quantized_layers
from specdec.targets.target import load_target

WIDE = {"hidden_size": 256, "head_dim": 64}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
FAMILIES = {
    "qwen3": lambda folder: save_target(folder, "qwen3", num_hidden_layers=1, intermediate_size=384, **WIDE),
    "qwen3_moe": lambda folder: save_qwen3_moe(folder, num_hidden_layers=1, **WIDE, **EXPERTS),
    "qwen3_5_moe": lambda folder: save_qwen3_5_moe(folder, images=True, linear_value_head_dim=16, **WIDE, **EXPERTS),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("blockwise")
    return {name: save_blockwise(save(home / f"{name}-original"), home / name) for name, save in FAMILIES.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_stays_in_8_bits_and_has_transformers_logits(folders, family):
    target = load(folders[family])
    layers = quantized_layers(target.decoder)
    assert not body_layers(target.decoder) and all(layer.matrix.codes.itemsize == 1 for layer in layers)
    theirs = load_reference(folders[family])(torch.tensor([TOKENS])).logits[0]
    with unrounded(layers):
        torch.testing.assert_close(our_logits(target), theirs, atol=1e-3, rtol=0)
    assert 0 < ((our_logits(target) - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < 0.15


def test_speculation_gives_its_own_plain_tokens(folders):
    params = SamplingParams(8, ignore_eos=True)
    plain = Engine.from_pretrained(folders["qwen3_moe"], None, "cpu", "float64").generate([TOKENS], params)
    drafted = Engine.from_pretrained(folders["qwen3_moe"], ScriptedDrafter(plain, [3, 1]), "cpu", "float64")
    assert drafted.generate([TOKENS], params)[0].token_ids == plain[0].token_ids


def test_a_mixture_in_fp8_decodes_exactly(tmp_path, device, ordered_products):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_experts": 3, "num_experts_per_tok": 2}
    original = save_qwen3_5_moe(tmp_path / "old", layer_types=[LINEAR], vocab_size=32, tokenizer=False, **sizes)
    target = load_target(save_blockwise(original, tmp_path / "new"), device, "float32", "triton")
    assert isinstance(target.decoder.layers[0].linear_attn.in_proj, JoinedLinear)
    assert Baseline(target, [[3, 1]], [SamplingParams(3)]).in_chains([1], 3, prefill_tokens=1) == 0


EXPERT = "model.layers.0.mlp.experts"
SCALE = f"{EXPERT}.1.up_proj.weight_scale_inv"


def test_stacked_experts_have_stacked_scales(folders, tmp_path):
    def stack(tensors, _):
        for suffix in ("", "_scale_inv"):
            for name, parts in (("gate_up", ["gate", "up"]), ("down", ["down"])):
                apart = [[tensors.pop(f"{EXPERT}.{e}.{part}_proj.weight{suffix}") for part in parts] for e in range(3)]
                tensors[f"{EXPERT}.{name}_proj{suffix}"] = torch.stack([torch.cat(own) for own in apart])

    original = folders["qwen3_moe"]
    assert torch.equal(our_logits(load(altered(original, tmp_path, stack))), our_logits(load(original)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, c: t.pop(SCALE), "lacks .*experts.1.up_proj.weight_scale_inv"),
        (lambda t, c: t.update({SCALE: torch.ones(2, 1)}), r"of shape \[2, 1\]"),
        (lambda t, c: t.update({SCALE: torch.ones(2, 2, dtype=torch.uint8)}), "as floats"),
        (lambda t, c: t[SCALE][0].fill_(torch.inf), "not finite"),
        (lambda t, c: t.update({f"{EXPERT}.1.up_proj.weight": torch.ones(256, 256)}), "experts alike"),
        (lambda t, c: c["quantization_config"].update(weight_block_size=[64, 64]), r"weight_block_size \[64, 64\]"),
        (lambda t, c: c["quantization_config"].update(activation_scheme="static"), "activation_scheme static"),
    ],
)
def test_faults_are_refused(folders, tmp_path, change, message):
    with pytest.raises(SpecdecError, match=message):
        load(altered(folders["qwen3_moe"], tmp_path, change))
