"""Generic targets under CUDA graphs."""

import pytest
import torch
from targets.test_generic import save
from tiny import ScriptedDrafter, tokens

from specdec import Engine, SamplingParams, SpecdecError
from specdec.engine.settings import EngineSettings
from specdec.ops.card import card_of
from specdec.targets.target import load_target

pytestmark = pytest.mark.gpu

PROMPTS = [[5, 9, 2, 40, 7], [33, 1, 18]]
PARAMS = SamplingParams(max_tokens=24, temperature=1.0, seed=3)
NAMES = ["mistral", "gpt2", "gemma2", "sinks", "granite", "longrope llama", "partial rotation", "gemma4"]
SHARED_KERNELS = {"gpt2": {"scale_attn_by_inverse_layer_idx": False}}


def decode(target, graphs, drafter=None):
    engine = Engine(target, drafter, EngineSettings(max_batch=2, max_len=64, graphs=graphs))
    return engine.generate(PROMPTS, PARAMS)


@pytest.mark.parametrize("name", NAMES)
def test_graphs_give_the_tokens_of_eager_steps_and_of_the_cpu(tmp_path, name):
    target = load_target(save(tmp_path, name, **SHARED_KERNELS.get(name, {})), "cuda", "float32")
    expected = decode(load_target(tmp_path, "cpu"), False)
    assert tokens(decode(target, False)) == tokens(expected)
    if name == "sinks":  # PyTorch has no kernel for grouped products in float32
        assert "waits for the GPU" in target.decoder.why_no_graphs
        assert tokens(decode(target, None)) == tokens(expected)
    else:
        assert tokens(decode(target, True)) == tokens(expected)
        assert tokens(decode(target, True, ScriptedDrafter(expected, [3, 0, 1]))) == tokens(expected)


@pytest.mark.parametrize("name", ["mistral", "sinks"])
def test_graphs_change_nothing_in_bf16(tmp_path, name):
    target = load_target(save(tmp_path, name), "cuda", "bfloat16")
    if name == "sinks" and not card_of(target.device).is_hopper:
        pytest.skip("grouped products may wait for the GPU on this card")
    assert tokens(decode(target, True)) == tokens(decode(target, False))


def test_a_step_that_cannot_be_captured_harms_nothing(tmp_path):
    target = load_target(save(tmp_path, "mistral"), "cuda", "float32")
    expected = tokens(decode(target, True))
    with target.decoder.body.norm.register_forward_hook(lambda _, __, x: x * bool(x.isfinite().any())):
        with pytest.raises(SpecdecError, match="reads a value on the host"):
            decode(target, True)
        assert tokens(decode(target, None)) == expected
    torch.rand(1, device="cuda")  # a void capture leaves the generator unusable
    assert tokens(decode(load_target(tmp_path, "cuda", "float32"), True)) == expected
