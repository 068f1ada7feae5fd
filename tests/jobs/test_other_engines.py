"""What vLLM and SGLang make of an export, by the rules in their source, and what we make of their keys."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import save_drafter, save_target
from tiny_vision import save_image_target
from transformers import AutoConfig

from specdec import SpecdecError
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.config import DFlashConfig
from specdec.drafters.dflash.speculators import to_authors_json, to_speculators_json
from specdec.drafters.layer_config import FULL, SLIDING
from specdec.export.launch_lines import launch_lines
from specdec.targets.config import read_target_config

WINDOWED = {"sliding_window": 64, "use_sliding_window": True}


@pytest.fixture(scope="module")
def plain(small_target, tmp_path_factory):
    """A checkpoint of two full layers."""
    return DFlashCheckpoint.read(save_drafter(tmp_path_factory.mktemp("plain"), small_target, target_layer_ids=[0, 1]))


def raw_config(plain, nested=(), **top):
    raw = json.loads(json.dumps(plain.config.to_json()))
    del raw["is_causal"]
    return raw | top | {"dflash_config": raw["dflash_config"] | dict(nested)}


def masks(config):
    return [config.mask_of(layer) for layer in range(2)]


def faults(folder, plain, raw):
    plain.save(folder)
    (folder / "config.json").write_text(json.dumps(raw))
    return " ".join(DFlashCheckpoint.read(folder).faults(folder, None))


def launches(plain, config, target, layout):
    export = replace(plain, config=config).export(layout, target, None)
    return launch_lines(export, config.block_size - 1, target, "T", "D")


@pytest.mark.parametrize("is_causal", [None, False, True])
@pytest.mark.parametrize("kinds", [(FULL, FULL), (SLIDING, FULL), (SLIDING, SLIDING)])
def test_every_reader_gets_the_masks_that_were_trained(plain, small_target, tmp_path, kinds, is_causal):
    config = replace(plain.config, layer_types=kinds, is_causal=is_causal, sliding_window=64)
    trained, raw, target = [causal for causal, _ in masks(config)], config.to_json(), read_target_config(small_target)
    for override in (raw.get("is_causal"), raw["dflash_config"].get("causal")):  # as SGLang and vLLM 0.26 read it
        assert [kind == SLIDING if override is None else override for kind in kinds] == trained
    if is_causal and FULL in kinds:  # which the other layout refuses
        return
    raw = json.loads(json.dumps(to_speculators_json(config, target)))
    assert masks(DFlashConfig.from_json(to_authors_json(raw, "it"), "it")) == masks(config)
    in_vllm = [not raw["sliding_window_non_causal"]] * 2
    notes, lines = launches(plain, config, target, "speculators")
    if len(set(trained)) == 1:
        assert in_vllm == trained and lines == ["vllm serve D"] and not faults(tmp_path, plain, raw)
        if FULL in kinds and SLIDING not in kinds:
            assert "wrong mask" in faults(tmp_path, plain, raw | {"sliding_window_non_causal": False})
    else:
        assert not lines and "one mask" in notes[0]


@pytest.mark.parametrize(
    ("nested", "top", "expected"),
    [
        ({"causal": True}, {}, [(True, None)] * 2),
        ({"causal": False}, {"layer_types": [SLIDING, FULL], **WINDOWED}, [(False, 64), (False, None)]),
        ({"use_swa": True, "swa_window_size": 8}, {}, [(False, 8)] * 2),
        ({"use_swa": True, "causal": True}, {"layer_types": None, **WINDOWED}, [(True, 64)] * 2),
        ({"use_swa": True, "swa_window_size": 8}, {"layer_types": [SLIDING, FULL]}, [(True, 8), (False, None)]),
        ({"swa_window_size": 8}, {"layer_types": [SLIDING] * 2, **WINDOWED}, [(True, 8)] * 2),
    ],
)
def test_vllms_keys_for_masks_are_honoured_and_survive(plain, tmp_path, nested, top, expected):
    raw = raw_config(plain, nested, **top)
    config = DFlashConfig.from_json(raw, "it")
    assert masks(config) == masks(DFlashConfig.from_json(json.loads(json.dumps(config.to_json())), "it")) == expected
    assert "engines may differ" in faults(tmp_path, plain, raw) and not faults(tmp_path, plain, config.to_json())


@pytest.mark.parametrize(
    ("key", "value", "neutral"),
    [
        ("sample_from_anchor", "yes", False),
        ("attention_value_scale", 0.6, 1.0),
        ("is_neox_style", False, True),
        ("rope_is_neox_style", False, True),
        ("use_gemma_norm", True, False),
        ("logit_scale", 2, 1),
        ("shift_label", True, None),
        ("target_hidden_size", 64, 32),
        ("eagle_aux_hidden_state_layer_ids", [0, 1], [1, 2]),
        ("rope_dim", 8, 16),
        ("use_swa", True, False),
        ("swa_window_size", 0, 8),
        ("causal", "no", False),
    ],
)
def test_what_changes_the_maths_otherwise_is_refused_by_name(plain, key, value, neutral):
    for place in (lambda keys: raw_config(plain, keys), lambda keys: raw_config(plain, **keys)):
        with pytest.raises(SpecdecError, match=key):
            DFlashConfig.from_json(place({key: value}), "it")
        assert masks(DFlashConfig.from_json(place({key: neutral}), "it")) == masks(plain.config)


def test_masks_that_differ_and_a_trained_mask_embedding_are_refused(plain, tmp_path):
    with pytest.raises(SpecdecError, match="is_causal and a causal that differ"):
        DFlashConfig.from_json(raw_config(plain, {"causal": True}, is_causal=False), "it")
    plain.save(tmp_path)
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(SpecdecError, match=r"mask_embedding\.pt"):
        DFlashCheckpoint.read(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "vllm", "sglang", "words"),
    [
        ("llama", {}, "own", True, None),
        (
            "qwen3",
            {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 4},
            "own",
            True,
            "0.26 has no DFlash2",
        ),
        ("qwen2", {}, "own", False, "hidden states of qwen2"),
        ("idefics3", {}, "transformers", False, "is for 0.35"),
        ("olmo2", {}, "transformers", False, "is for 0.35"),
        ("gemma2", {}, None, False, "would scale"),
        ("gpt_neox", {}, None, False, "does not find"),
        ("llama", {"input_embedding_scale": 2.0}, None, False, "input_embedding_scale"),
        ("llama", {"target_layer_ids": (0, 2)}, "own", False, "last layer"),
    ],
)
def test_only_lines_that_can_work_are_given(plain, small_target, family, changes, vllm, sglang, words):
    target = replace(read_target_config(small_target), source=AutoConfig.for_model(family))
    notes, lines = launches(plain, replace(plain.config, **changes), target, "dflash")
    found = {line[0]: line for line in map(shlex.split, lines)}
    assert ("vllm" in found, "python" in found) == (vllm is not None, sglang)
    assert ("--model-impl transformers" in " ".join(lines)) == (vllm == "transformers")
    assert words in " ".join(notes) if words else not notes


def test_the_terminal_and_the_card_agree_on_a_document_parser(command):
    save_drafter("mine", parser := save_image_target("parser"))
    status, stdout, _ = command("export", f"target.path={parser}", "drafter.path=mine", "export.measure=false")
    for text in (stdout, Path("out/export/dflash/README.md").read_text()):
        assert status == 0 and "vllm serve parser --model-impl transformers --speculative-config" in text
        assert "No line for SGLang" in text and "launch_server" not in text


def test_an_export_has_the_targets_type_and_keeps_unknown_keys(command, plain):
    path = save_target(Path("target"), tokenizer=True) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "bfloat16"}))
    replace(plain, config=replace(plain.config, unknown={"num_anchors": 512})).save(Path("mine"))
    keys = ["target.path=target", "drafter.path=mine", "export.measure=false"]
    status, _, stderr = command("export", *keys, "export.check=true")
    assert status == 2 and "float32 and the target's bfloat16" in stderr and "num_anchors" in stderr
    assert command("export", *keys)[0] == 0
    raw = json.loads(Path("out/export/dflash/config.json").read_text())
    assert raw["dtype"] == "bfloat16" and raw["dflash_config"]["num_anchors"] == 512
    expected = {name: tensor.bfloat16() for name, tensor in plain.tensors.items()}
    torch.testing.assert_close(load_file("out/export/dflash/model.safetensors"), expected, atol=0, rtol=0)
    assert command("export", *keys, "export.layout=speculators")[0] == 0
    assert "no place for num_anchors" in Path("out/export/speculators/README.md").read_text()


def test_a_target_with_an_adapter_gets_no_line(plain, small_target):
    target = replace(read_target_config(small_target), adapter=Path("adapter"))
    notes, lines = launches(plain, plain.config, target, "dflash")
    assert not lines and "Merge it" in notes[0]
