from dataclasses import replace

import pytest
import torch
from ops.cases import assert_close

from specdec.layers.mlp import MLP
from specdec.layers.shape import LayerShape
from specdec.ops.table import load_ops
from specdec.quant.recipe import Recipe, apply_recipe


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
@torch.no_grad()
def test_an_mlp_on_the_kernels_has_one_op_for_its_gate(format, device):
    references, kernels, calls = load_ops("reference"), load_ops("triton"), []
    shape = LayerShape(hidden=64, intermediate=48, heads=1, kv_heads=1, head_dim=64, eps=1e-6, mlp_bias=True)
    mlp, x = MLP(shape, references).to(device), torch.randn(5, 64, device=device)
    apply_recipe(mlp, Recipe(format), references)
    expected = mlp(x)
    assert_close(mlp.down_proj(mlp.gate_up_proj(x, product=references.gated_linear)), expected)

    def gated_linear(*arguments, into):
        calls.append(into)
        return kernels.gated_linear(*arguments, into)

    mlp.ops = replace(kernels, gated_linear=gated_linear)
    seen = []
    mlp.gate_up_proj.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))  # as calibration does
    assert_close(mlp(x), expected)
    assert calls == [None] and len(seen) == 1 and seen[0] is x
