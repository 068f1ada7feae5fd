"""Checkpoints against transformers and compressed-tensors, both ways, and every way to get a scale wrong."""

import json
import shutil

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from tiny import save_target
from tiny_hybrid import save_hybrid
from tiny_quantized import save_quantized
from tiny_vision import save_image_target
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specdec import SpecdecError
from specdec.evaluation.transcripts import Transcripts
from specdec.layers.fusion import split_projections
from specdec.quant.layers import Execution, JoinedLinear, QuantizedLinear
from specdec.quant.rounding import round_to_nearest
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import load_target

TOKENS = [5, 9, 33, 2, 17, 40, 8, 21]
FAMILIES = {
    "qwen2": lambda folder: save_target(folder, "qwen2", tie_word_embeddings=True),
    "idefics3": save_image_target,
    "qwen3_5": lambda folder: save_hybrid(folder, images=True),
    "qwen3_5_text": save_hybrid,
}


def load(folder):
    return load_target(folder, "cpu", "float32", execution=Execution(fp4_activations=True))


def our_logits(target):
    states = Transcripts(target, [(EncodedPrompt(TOKENS[:1]), [*TOKENS[1:], 0])]).final_states()
    return target.decoder.lm_head(states)


def our_weights(target):
    layers = {name: m for name, m in target.decoder.named_modules() if isinstance(m, QuantizedLinear)}
    return split_projections({f"{name}.weight": layer.weight for name, layer in layers.items()}, target.config.shape)


def load_theirs(folder, images=False):
    loader = AutoModelForImageTextToText if images else AutoModelForCausalLM
    model, info = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    # As its first forward pass would. With dequantize=True, 5.27 takes the first scheme for every layer.
    model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)  # its own refuses, as if it were still compressed


def assert_same_weights(target, model):
    theirs = model.get_decoder().state_dict() | {"lm_head.weight": model.lm_head.weight}
    ours = our_weights(target)
    assert ours
    for name, weight in ours.items():  # the package expands NVFP4 to BF16
        assert torch.equal(weight, theirs[name]) or torch.equal(weight.bfloat16().float(), theirs[name]), name


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_gets_our_weights_and_so_do_we(tmp_path, family):
    written = save_quantized(FAMILIES[family](tmp_path / "old"), tmp_path / "new", head="fp8")
    target = load(tmp_path / "new")
    for name, layer in written.items():
        read = target.decoder.get_submodule(name)
        assert torch.equal(read.weight, layer.matrix.expand()) and read.matrix.codes.itemsize == 1
        assert read.rounding.scale == layer.inputs.scale
    images = family in ("idefics3", "qwen3_5")
    assert (target.vision is not None) == images
    assert_same_weights(target, load_theirs(tmp_path / "new", images))


def save_with_the_package(original, folder, presets, ignore=("lm_head",), compress=True):
    """Each projection has its own global scale, and `up_proj` is eight times `gate_proj`."""
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32).requires_grad_(False)
    for layer in model.model.layers:
        layer.mlp.gate_proj.weight /= layer.mlp.gate_proj.weight.abs().max()
        layer.mlp.up_proj.weight *= 8 / layer.mlp.up_proj.weight.abs().max()
        layer.mlp.down_proj.weight /= 16
        layer.mlp.down_proj.weight[3] = 0
    groups = {preset: preset_name_to_scheme(preset, targets) for preset, targets in presets.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    weights = {}
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weights[name.removeprefix("model.")], overall = layer.weight.clone(), None
            size = {"tensor_group": 16, "channel": layer.in_features, "tensor": layer.weight.numel()}
            groups = layer.weight.view(*layer.weight_scale.shape, size[scheme.weights.strategy])
            if scheme.weights.num_bits == 4:
                overall = layer.weight_global_scale.copy_(generate_gparam(layer.weight.min(), layer.weight.max()))
            layer.weight_scale.copy_(calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, overall)[0])
            for key, value in (("input_global_scale", 20.0), ("input_scale", 1.0)):
                if hasattr(layer, key):
                    getattr(layer, key).fill_(value)
    compressor = ModelCompressor.from_pretrained_model(model)
    if compress:
        compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return weights


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize(
    ("presets", "error"),
    [
        ({"FP8_DYNAMIC": ["Linear"]}, 1e-4),
        ({"FP8": ["Linear"]}, 0.2),  # we round its activations per token
        ({"NVFP4A16": ["re:.*mlp.*"], "FP8_DYNAMIC": ["re:.*self_attn.*"]}, 0.08),
        ({"NVFP4": ["re:.*layers.2.mlp.*"]}, 0.03),
    ],
)
def test_we_load_and_run_what_the_package_wrote(tmp_path, original, presets, error):
    weights = save_with_the_package(original, tmp_path, presets)
    target, model = load(tmp_path), load_theirs(tmp_path)
    assert_same_weights(target, model)
    ours = our_weights(target)
    assert ours.keys() == {f"{name}.weight" for name in weights}
    if "FP8" not in presets and "FP8_DYNAMIC" not in presets:
        for name, weight in weights.items():
            torch.testing.assert_close(round_to_nearest(weight, "nvfp4").expand(), ours[f"{name}.weight"])
    theirs = model(torch.tensor([TOKENS])).logits[0]
    assert (our_logits(target) - theirs).norm() < error * theirs.norm()


def test_fused_projections_may_differ_in_format(tmp_path):
    ignore = ["lm_head", "re:.*in_proj_[ab]$", "re:.*k_proj$"]
    save_with_the_package(save_hybrid(tmp_path / "old"), tmp_path / "new", {"NVFP4A16": ["Linear"]}, ignore)
    target = load(tmp_path / "new")
    assert isinstance(target.decoder.layers[0].linear_attn.in_proj, JoinedLinear)
    theirs = load_theirs(tmp_path / "new")(torch.tensor([TOKENS])).logits[0]
    assert (our_logits(target) - theirs).norm() < 0.02 * theirs.norm()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, original):
    """Layer 0 has qkv_proj in FP8, o_proj in NVFP4 and gate_up_proj as it was."""
    save_quantized(original, folder := tmp_path_factory.mktemp("mixed"))
    return folder


def altered(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors, config = load_file(source / "model.safetensors"), json.loads((source / "config.json").read_text())
    change(tensors, config)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("own_file", [False, True])
def test_modelopt_names_and_inverts_the_scales(tmp_path, mixed, own_file):
    def as_modelopt(tensors, config):
        layers = {}
        for key in list(tensors):
            layer, _, field = key.rpartition(".")
            if field == "weight_packed":
                layers[layer] = {"quant_algo": "NVFP4", "group_size": 16}
                tensors[f"{layer}.weight"] = tensors.pop(key)
                tensors[f"{layer}.weight_scale_2"] = 1 / tensors.pop(f"{layer}.weight_global_scale")[0]
                tensors[f"{layer}.input_scale"] = 1 / tensors.pop(f"{layer}.input_global_scale")[0]
            elif field == "weight" and tensors[key].itemsize == 1:
                layers[layer] = {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
                tensors[f"{layer}.weight_scale"] = tensors[f"{layer}.weight_scale"].flatten()
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
        own = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        config["quantization_config"] = None if own_file else own | {"quant_method": "modelopt"}
        if own_file:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": own}))

    assert torch.equal(our_logits(load(altered(mixed, tmp_path, as_modelopt))), our_logits(load(mixed)))


@pytest.mark.parametrize(
    "change",
    [
        lambda t, c: c["quantization_config"].update(quantization_status="frozen"),
        lambda t, c: c["quantization_config"].update(sparsity_config={"format": "dense", "sparsity_structure": "2:4"}),
        lambda t, c: c.update(compression_config=c.pop("quantization_config")),
        lambda t, c: t.update({f"{Q}.weight_zero_point": torch.zeros(64, 1)}),
    ],
    ids=["frozen", "dense", "older key", "zero points"],
)
def test_other_ways_to_store_the_same_weights(tmp_path, mixed, change):
    assert torch.equal(our_logits(load(altered(mixed, tmp_path, change))), our_logits(load(mixed)))


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8"])
def test_frozen_weights_that_were_saved_unrounded_are_rounded_as_the_package_does(tmp_path, original, preset):
    save_with_the_package(original, tmp_path / "compressed", {preset: ["Linear"]})
    save_with_the_package(original, tmp_path / "saved", {preset: ["Linear"]}, compress=False)

    def freeze(tensors, config):
        assert tensors[f"{Q}.weight"].dtype == torch.float32
        config["quantization_config"].update(quantization_status="frozen")

    assert_same_weights(
        load(altered(tmp_path / "saved", tmp_path / "frozen", freeze)), load_theirs(tmp_path / "compressed")
    )


def test_a_model_that_is_only_sparse_is_not_quantized(tmp_path, original):
    own = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}
    target = load(altered(original, tmp_path, lambda t, c: c.update(quantization_config=own)))
    assert target.config.quantization is None and torch.equal(our_logits(target), our_logits(load(original)))


Q, OUT, UP = (f"model.layers.0.{name}_proj" for name in ("self_attn.q", "self_attn.o", "mlp.up"))


def first_weights(config):
    return config["quantization_config"]["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, c: t.pop(f"{Q}.weight_scale"), "lacks .*q_proj.weight_scale"),
        (lambda t, c: t.pop(f"{OUT}.weight_global_scale"), "lacks .*weight_global_scale"),
        (lambda t, c: t.pop(f"{OUT}.input_global_scale"), "lacks .*input_global_scale"),
        (lambda t, c: t.update({f"{UP}.weight_scale": torch.ones(48, 1)}), "surplus .*up_proj.weight_scale"),
        (lambda t, c: t.update({f"{Q}.input_scale": torch.ones(1)}), "surplus .*input_scale"),
        (lambda t, c: t.update({f"{Q}.weight_scale": torch.ones(2, 2)}), r"of shape \[2, 2\]"),
        (lambda t, c: t[f"{Q}.weight_scale"][0].fill_(torch.nan), "not finite"),
        (lambda t, c: t[f"{OUT}.weight_global_scale"].zero_(), "of 0"),
        (lambda t, c: t.update({f"{Q}.weight": t[f"{Q}.weight"].float()}), "surplus .*q_proj.weight_scale"),
        (lambda t, c: c["quantization_config"]["config_groups"].pop("group_0"), "must describe"),
        (lambda t, c: first_weights(c).update(strategy="block"), "float8 by block"),
        (lambda t, c: first_weights(c).update(type="int"), "int8"),
        (lambda t, c: first_weights(c).pop("num_bits"), "damaged"),
        (lambda t, c: c["quantization_config"].update(transform_config={"a": 1}), "transform_config"),
        (lambda t, c: c["quantization_config"].update(sparsity_config={"format": "sparse-bitmask"}), "sparse-bitmask"),
        (lambda t, c: c["quantization_config"].update(quantization_status="initialized"), "calibrate it"),
        (lambda t, c: t.update({f"{Q}.weight_zero_point": torch.ones(64, 1)}), "zero_point that is not 0"),
    ],
)
def test_faulty_scales_are_refused(tmp_path, mixed, change, message):
    with pytest.raises(SpecdecError, match=message):
        load(altered(mixed, tmp_path, change))


def test_codes_are_never_taken_for_weights(tmp_path, original):
    def cast(tensors, _):
        tensors[f"{Q}.weight"] = tensors[f"{Q}.weight"].to(torch.float8_e4m3fn)

    with pytest.raises(SpecdecError, match="how to scale"):
        load(altered(original, tmp_path, cast))
