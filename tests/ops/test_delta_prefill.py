import pytest
import torch
from ops.cases import on_gpu
from ops.delta_cases import delta_inputs, relative_error, rows_batch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule
from triton.runtime import Autotuner

from specdec.ops.delta import DeltaShape
from specdec.ops.delta_prefill import kernel, reference


def test_reference_matches_transformers():
    shape = DeltaShape(2, 2, 8, 12)
    inputs, states = delta_inputs(shape, 150, torch.float32, likeness=1.0), torch.randn(1, 2, 8, 12)
    terms = (x[None] for x in (*inputs.heads(), *inputs.gates()))
    expected = torch_recurrent_gated_delta_rule(
        *terms, initial_state=states, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    for actual, wanted in zip(reference.delta_prefill(inputs, states, rows_batch([0], [0], [150])), expected):
        assert relative_error(actual, wanted.view_as(actual)) < 1e-5


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(DeltaShape(1, 2, 16, 24), torch.float32), on_gpu(DeltaShape(16, 32, 128, 128), torch.bfloat16)],
)
def test_fla_matches_the_reference_and_does_not_autotune(shape, dtype, device, monkeypatch, fla_loop_counters):
    monkeypatch.setattr(Autotuner, "_bench", lambda tuner, *_, **__: pytest.fail(f"{tuner.base_fn} was autotuned"))
    inputs, batch = delta_inputs(shape, 70, dtype, device), rows_batch([2, 0, 1], [0, 0, 0], [0, 1, 69], device)
    states = torch.randn(3, shape.value_heads, shape.key_dim, shape.value_dim, device=device)
    for actual, wanted in zip(
        kernel.delta_prefill(inputs, states, batch), reference.delta_prefill(inputs, states, batch)
    ):
        assert actual.dtype == wanted.dtype
        assert relative_error(actual, wanted) < (1e-2 if device.type == "cuda" else 1e-4)
