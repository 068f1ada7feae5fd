"""Runs the settings of cards with less shared memory on whichever GPU there is.

Triton also writes the code that it would for that card, which a later one can run.
"""

from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
import triton
from engine.test_hybrid_gpu import TOLERANCE, Probe
from ops.cards import CARDS, pretend
from ops.cases import assert_close, paged_inputs
from ops.delta_cases import random_trees
from ops.test_linear_kernel import assert_near, case
from ops.test_replay_verify import QWEN, check
from tiny import save_target
from tiny_hybrid import FULL, LINEAR, ROPE, save_hybrid
from triton.language import target_info

from specdec import Engine, SamplingParams
from specdec.drafters.dflash.attention import BlockAttention, sees, tiled_mask
from specdec.engine.recorder import FeatureRecorder
from specdec.layers.attention import Attention
from specdec.layers.shape import LayerShape
from specdec.ops.batch import lineage
from specdec.ops.card import card_of
from specdec.ops.formats import InputFormat
from specdec.ops.linear import cuda as product
from specdec.ops.replay_verify import cuda as verify
from specdec.ops.table import load_ops

pytestmark = pytest.mark.gpu

BF16, REFERENCES = torch.bfloat16, load_ops("reference")


@pytest.fixture
def launched(capability, device, monkeypatch):
    """Takes the GPU for that card, and gives the names of the Triton kernels that then run."""
    card, names, run = CARDS[capability], set(), triton.JITFunction.run
    code = min(capability, 89)  # sm_120 multiplies as sm_89 does
    real = card_of(device)
    if real.capability < min(capability, 90) or real.shared_bytes < card.shared_bytes:
        pytest.skip("this GPU lacks what that card has")

    def run_within_limits(function, *args, **kwargs):
        compiled = run(function, *args, **kwargs, arch=f"sm{code}")
        assert compiled.metadata.shared <= card.shared_bytes
        assert compiled.metadata.launch_pdl <= ("griddepcontrol" in compiled.asm["ptx"]) <= card.launches_early
        names.add(compiled.name)
        return compiled

    def current_target():
        return SimpleNamespace(backend="cuda", arch=capability)

    current_target.__triton_builtin__ = True
    monkeypatch.setattr(target_info, "current_target", current_target)
    monkeypatch.setattr(triton.JITFunction, "run", run_within_limits)
    monkeypatch.setattr(product, "serves", product.serves.__wrapped__)  # these two remember the real card
    monkeypatch.setattr(verify, "load", cache(verify.load.__wrapped__))
    pretend(card, monkeypatch.setattr)
    return names


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"),
    [(32, 8, 128, BF16), (16, 4, 256, BF16), (12, 2, 96, torch.float16), (9, 3, 64, BF16), (4, 1, 256, torch.float32)],
)
@pytest.mark.parametrize("capability", [80, 86, 89, 120])
def test_attention_matches_the_reference(heads, kv_heads, dim, dtype, launched, device):
    plain, block, prefill = [(1500, 1), (63, 1)], [(1500, 16), (50, 16)], [(0, 300), (700, 77), (0, 1)]
    for rows in plain, block, prefill:
        inputs = paged_inputs(rows, heads, kv_heads, dim, 64, dtype, device)
        for mask in (True, None), (False, 21):
            assert_close(load_ops("triton").attention(*inputs, *mask), REFERENCES.attention(*inputs, *mask))

    *inputs, batch = paged_inputs([(700, 32), (50, 32)], heads, kv_heads, dim, 64, dtype, device)
    batch.ancestors = random_trees(2, 32).to(device)
    batch.indices = (batch.starts[:, None] + lineage(batch.ancestors).sum(2) - 1).flatten()
    assert_close(*(ops.attention(*inputs, batch, True, None) for ops in (load_ops("triton"), REFERENCES)))
    assert {"attention_kernel", "combine_kernel"} <= launched


@pytest.mark.parametrize("operands", ["fp8", "nvfp4"])
@pytest.mark.parametrize("capability", [89])
def test_quantized_products_go_without_hoppers_kernel(operands, launched, device):
    for rows in 15, 64, 1000:
        arguments, _, exact = case(operands, rows, 960, 2560, device)
        assert_near(load_ops("cuda").quantized_linear(*arguments), exact)
        assert "quantized_linear_kernel" in launched
        launched.clear()


@pytest.mark.parametrize("capability", [89])
def test_activations_are_rounded_to_the_references_codes(launched, device):
    x = torch.randn(64, 2560, dtype=BF16, device=device)
    for into in InputFormat(), InputFormat(torch.tensor([0.01], device=device)):
        assert torch.equal(load_ops("triton").quantize(x, into).unscaled(), REFERENCES.quantize(x, into).unscaled())
    assert "quantize_kernel" in launched


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("capability", [86])
def test_hybrids_verify_without_early_launch(backend, launched, device):
    for counts in [17], [0, 16, 17, 32]:  # the CUDA kernel has a variant for few blocks
        check(load_ops(backend).replay_verify, QWEN, 16, 16, counts, BF16, device)
    assert ("replay_verify_kernel" in launched) == (backend == "triton")


@pytest.mark.parametrize(("capability", "dim"), [(86, 128), (86, 256), (80, 256)])
def test_training_attends_as_with_dense_masks(capability, dim, device, monkeypatch):
    pretend(CARDS[capability], monkeypatch.setattr)
    with device:
        layer = Attention(LayerShape(64, 64, 4, 2, dim, 1e-6, qk_norm=False), 0, False, None, REFERENCES).to(BF16)
        torch.nn.init.normal_(layer.qkv_proj.weight, std=1 / 8)
        context, rotation = torch.randn(384, 64, dtype=BF16), torch.rand(640, dim)
        inputs = [torch.randn(256, heads, dim, dtype=BF16, requires_grad=True) for heads in (4, 2, 2)]
        queries, keys, slope = torch.arange(256), torch.arange(640), torch.randn(256, 4 * dim, dtype=BF16)
    block = queries // 16 * 16
    ranges = torch.stack([0 * block, 130 + block, 384 + block, 400 + block]).int()
    dense = [(queries, keys, sees(ranges)(None, None, queries[:, None], keys))]

    def results(mask, wrap):
        out = wrap(BlockAttention.__call__)(BlockAttention(context, rotation, {(False, None): mask}), layer, *inputs)
        return out, *torch.autograd.grad(out, inputs, slope)

    compiled = results(tiled_mask(ranges, 640), partial(torch.compile, dynamic=False, fullgraph=True))
    for actual, expected in zip(compiled, results(dense, lambda call: call)):
        assert (actual - expected).float().norm() < 0.03 * expected.float().norm()


def save_dense(folder):
    return save_target(folder, "qwen3", head_dim=128, num_attention_heads=8)


def save_qwen35(folder):
    rope = ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    sizes = {"head_dim": 256, "num_attention_heads": 8, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return save_hybrid(folder, tokenizer=False, layer_types=[LINEAR, FULL, LINEAR], rope_parameters=rope, **sizes)


@pytest.mark.parametrize(("capability", "save"), [(89, save_dense), (86, save_qwen35)])
def test_an_engine_decodes_as_the_references_do(save, launched, device, tmp_path):
    """As in engine/test_hybrid_gpu.py, the seed alone picks the tokens, and the target's states are compared."""
    folder, sizes = save(tmp_path), {"max_batch": 2, "max_len": 256, "draft": "chain"}
    prompts = [[7], [token % 64 for token in range(150)]]
    params = [SamplingParams(40, temperature=1e5, seed=seed, ignore_eos=True) for seed in range(2)]
    recorder = FeatureRecorder(Probe.feature_layers)
    answers = Engine.from_pretrained(folder, recorder, "cpu", "float32", **sizes).generate(prompts, params)
    probe = Probe(answers, [15, 0, 3, 8], 16)
    outputs = Engine.from_pretrained(folder, probe, device, "bfloat16", **sizes).generate(prompts, params)
    for output, answer in zip(outputs, answers):
        features, wanted = probe.recorder.read(output).float().cpu(), recorder.read(answer)
        assert output.token_ids == answer.token_ids and max(output.step_lengths) == 16
        assert ((features - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < TOLERANCE
    assert "attention_kernel" in launched
