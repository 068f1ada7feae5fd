"""What `exact` means if it is left unset."""

import logging
from dataclasses import replace

import pytest
import torch
from tiny import save_target
from tiny_hybrid import save_hybrid

from specdec import Engine, SamplingParams
from specdec.engine import settings
from specdec.engine.settings import EngineSettings
from specdec.evaluation.stored_mode import exact_as_begun
from specdec.ops.table import load_ops
from specdec.quant.recipe import Recipe, apply_recipe
from specdec.storage.journal import Stages
from specdec.targets.target import load_target

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "hidden_size": 128}


@pytest.fixture(autouse=True)
def narrow_targets_count(monkeypatch):
    monkeypatch.setattr("specdec.targets.exact.LEAST_CHEAP_HIDDEN", 128)


@pytest.fixture
def on_hopper(monkeypatch):
    """Loads a target that passes for one on an H100, and cannot run."""
    monkeypatch.setattr("specdec.targets.exact.has_cuda_products", lambda device: True)

    def load(folder, dtype="bfloat16", backend="cuda"):
        target = load_target(folder, "cpu", dtype)
        target.decoder.ops = load_ops(backend)
        return target

    return load


@pytest.fixture
def cheap(on_hopper, tmp_path):
    return on_hopper(save_target(tmp_path / "cheap", "qwen3", **HEADS))


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"page_size": 16}, "page_size is below 64"),
        ({"max_batch": 9}, "max_batch is above 8"),
        ({"draft": "auto"}, "tree"),
        ({"lookup": True}, "tree"),
        ({"draft": "tree"}, "tree"),
        ({"cache_format": "fp8"}, "cache is in fp8"),
    ],
)
def test_settings_that_leave_it_off_are_not_refused(cheap, keys, reason):
    assert EngineSettings().is_exact(cheap) and not EngineSettings(exact=False).is_exact(cheap)
    assert not EngineSettings(**keys).is_exact(cheap) and reason in EngineSettings(**keys).why_not_exact_by_default(
        cheap
    )


def test_targets_that_were_not_measured_to_be_cheap_are_exact_only_on_request(cheap, on_hopper, tmp_path, monkeypatch):
    quantized, folder = on_hopper(cheap.config.folder), cheap.config.folder
    apply_recipe(quantized.decoder, Recipe("nvfp4"), load_ops("reference"))
    for target, reason in (
        (on_hopper(save_hybrid(tmp_path / "hybrid", tokenizer=False)), "hybrid"),
        (on_hopper(save_target(tmp_path / "heads", "qwen3", **HEADS | {"head_dim": 32})), "heads"),
        (on_hopper(save_target(tmp_path / "narrow", "qwen3", **HEADS | {"hidden_size": 64})), "hidden size"),
        (on_hopper(folder, "float32"), "BF16"),
        (quantized, "BF16"),
        (on_hopper(folder, backend="triton"), "CUDA kernel"),
    ):
        assert reason in EngineSettings().why_not_exact_by_default(target)
        assert not EngineSettings().is_exact(target) and EngineSettings(exact=True).is_exact(target)
    monkeypatch.setattr("specdec.targets.exact.has_cuda_products", lambda device: False)
    assert not EngineSettings().is_exact(cheap)


def test_stored_work_goes_on_in_its_own_mode(cheap, target, tmp_path):
    def journal(name):
        return Stages(tmp_path / name, {})

    unset = EngineSettings()
    journal("older").recall("a run", list)
    assert exact_as_begun(unset, cheap, journal("older"), journal("beside")).exact is False and not journal("beside")
    assert exact_as_begun(unset, target, journal("cpu")) is unset and not journal("cpu")
    assert exact_as_begun(unset, cheap, journal("new")) is unset
    journal("new").recall("a run", list)
    assert exact_as_begun(unset, cheap, journal("new")) is unset
    assert exact_as_begun(replace(unset, max_batch=64), cheap, journal("new")).exact is True
    assert exact_as_begun(replace(unset, exact=True), cheap, journal("older")).exact is True


@pytest.mark.gpu
def test_the_log_says_which_mode_runs(tmp_path, caplog):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    target = load_target(save_target(tmp_path, "qwen3", **HEADS), "cuda")
    for keys, words in (({}, "Decoding is exact"), ({"page_size": 16}, "not exact, since page_size is below 64")):
        settings.tell_once.cache_clear()
        with caplog.at_level(logging.INFO):
            engine = Engine(target, None, EngineSettings(max_len=64, graphs=False, **keys))
        assert words in caplog.text and engine._layout.exact == (not keys)
        assert len(engine.generate([[1, 2, 3]], SamplingParams(3, ignore_eos=True))[0].token_ids) == 3
