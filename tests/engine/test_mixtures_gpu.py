"""The experts' kernels at Qwen3-30B-A3B's sizes, and a tiny mixture inside CUDA graphs."""

import pytest
import torch
from ops.expert_cases import KERNELS, REFERENCES, assert_same_routing, in_format, worst_error
from tiny import ScriptedDrafter
from tiny_hybrid import load_reference, reference_answer
from tiny_mixtures import save_qwen3_moe

from specdec import Engine, SamplingParams
from specdec.ops.table import load_ops

pytestmark = pytest.mark.gpu

EXPERTS, K, HIDDEN, INNER = 128, 8, 2048, 768


def normal(*shape, scale=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, scale)


@pytest.mark.parametrize(
    ("format", "gated"), [("plain", True), ("plain", False), ("fp8", True), ("tiled", False), ("nvfp4_weights", True)]
)
def test_a_token_has_the_references_result_and_the_same_bits_in_any_batch(format, gated):
    torch.manual_seed(0)
    (rows, depth), per_token = (2 * INNER, HIDDEN) if gated else (HIDDEN, INNER), 1 if gated else K
    x, weight = in_format(normal(700 * per_token, depth), normal(EXPERTS * rows, depth, scale=depth**-0.5), format)
    logits = normal(700, EXPERTS) + normal(EXPERTS)  # some experts are far busier than others
    routing = KERNELS.route(logits, K, True)
    assert_same_routing(routing, REFERENCES.route(logits, K, True))
    whole = KERNELS.expert_linear(x, weight, routing, gated)
    assert worst_error(whole, REFERENCES.expert_linear(x, weight, routing, gated)) < 0.02
    for tokens in (1, 16, 128):
        part = KERNELS.expert_linear(x[: tokens * per_token], weight, KERNELS.route(logits[:tokens], K, True), gated)
        assert torch.equal(part, whole[: tokens * K])


def test_mixing_with_a_shared_expert():
    given = normal(16 * K, HIDDEN), torch.rand(16, K, device="cuda"), *normal(2, 16, HIDDEN), normal(1, HIDDEN) / 32
    assert worst_error(KERNELS.mix_experts(*given), REFERENCES.mix_experts(*given)) < 0.005


def test_a_dense_product_with_tile_scales_takes_a_kernel_that_applies_them():
    x, weight = in_format(normal(16, HIDDEN), normal(5120, HIDDEN), "tiled")
    assert worst_error(*(ops.quantized_linear(x, weight, None) for ops in (load_ops("cuda"), REFERENCES))) < 0.01


@pytest.mark.parametrize(("rows", "channels"), [(1, EXPERTS), (16, 2 * EXPERTS), (16, 64)])
def test_the_narrow_products_of_routers_and_of_a_and_b(rows, channels):
    x, weight = normal(rows, HIDDEN), normal(channels, HIDDEN)
    with torch.no_grad():
        assert worst_error(load_ops("cuda").linear(x, weight, None), x.float() @ weight.float().T) < 0.005


def test_graphs_give_transformers_tokens(tmp_path):
    prompts, model = [[7], list(range(9)), list(range(30))], load_reference(save_qwen3_moe(tmp_path))  # one row pads
    answers = [reference_answer(model, prompt, 24) for prompt in prompts]
    drafter = ScriptedDrafter(answers, [3, 0, 1, 2])
    engine = Engine.from_pretrained(tmp_path, drafter, "cuda", "float32", max_batch=4, max_len=64)
    outputs = engine.generate(prompts, SamplingParams(24, ignore_eos=True))
    assert engine.uses_graphs and [output.token_ids for output in outputs] == [answer.token_ids for answer in answers]
