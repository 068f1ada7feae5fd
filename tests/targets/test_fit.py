"""A target that does not fit is refused before it is loaded."""

import json

import pytest
import torch
from tiny import save_target
from tiny_quantized import save_quantized

from specdec import Engine, SpecdecError
from specdec.bench import shapes
from specdec.layers.linear import Linear
from specdec.targets import fit, target
from specdec.targets.config import read_target_config

GPU, CPU = torch.device("cuda"), torch.device("cpu")


def held_bytes(decoder, packed):
    copies = [layer.weight for layer in decoder.modules() if isinstance(layer, Linear) and layer.packed is not None]
    return sum(weight.nbytes for weight in [*decoder.parameters(), *(copies if packed else ())])


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("gpt2", True)])
def test_the_size_is_what_loading_takes(tmp_path, family, tied):
    config = read_target_config(save_target(tmp_path, family, tie_word_embeddings=tied))
    decoder = target.load_target(tmp_path, "cpu", "float32").decoder
    assert fit.weight_bytes(config, GPU, torch.bfloat16) == pytest.approx(held_bytes(decoder, False) / 2, rel=0.01)
    assert fit.weight_bytes(config, CPU, torch.float32) == pytest.approx(held_bytes(decoder, True), rel=0.01)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_one_line_gives_the_size_and_what_would_help(tmp_path, monkeypatch, family):
    needed = fit.weight_bytes(read_target_config(save_target(tmp_path, family)), CPU, torch.float32)
    monkeypatch.setattr(fit, "free_bytes", lambda _: needed)
    Engine.from_pretrained(tmp_path, device="cpu")

    monkeypatch.setattr(fit, "release_memory", lambda _: None)
    for loader in ("read_weights", "load_generic"):
        monkeypatch.setattr(target, loader, lambda *_: pytest.fail("the loading began"))
    for free in (needed - 1, needed // 5):
        monkeypatch.setattr(fit, "free_bytes", lambda _, free=free: free)
        with pytest.raises(
            SpecdecError, match=r"^.* needs 0\.0 GiB for its weights in float32.*smaller model.*$"
        ) as no:
            Engine.from_pretrained(tmp_path, device="cpu")
        assert ("target.dtype=bfloat16" in str(no.value)) == (free > needed // 2)
        assert ("FP8" in str(no.value)) == (family == "llama")


def test_a_file_that_is_larger_than_memory(tmp_path):
    size = 2**40
    header = json.dumps({"model.norm.weight": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}})
    with (path := save_target(tmp_path) / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + size)  # a hole, which takes no disk
    with pytest.raises(SpecdecError, match=r"needs 2048\.0 GiB for its weights in float32"):
        Engine.from_pretrained(tmp_path, device="cpu")
    path.unlink()


def test_a_benchmarks_shape_is_checked_too(monkeypatch):
    monkeypatch.setattr(shapes, "free_bytes", lambda _: 2**32)
    with pytest.raises(SpecdecError, match=r"needs about 9 GiB of memory, and 4 are free: use a larger GPU"):
        shapes.random_target("qwen3.5-4b", GPU, torch.bfloat16, "reference")


def test_codes_keep_their_size(tmp_path):
    original = save_target(tmp_path / "original")
    save_quantized(original, tmp_path / "rounded", formats=["fp8"])
    sizes = [
        fit.weight_bytes(read_target_config(tmp_path / name), GPU, torch.bfloat16) for name in ("original", "rounded")
    ]
    assert 0.5 < sizes[1] / sizes[0] < 0.65
