"""Our drafters against the authors' package. With six tokens, random weights are often right."""

import json
from dataclasses import replace
from random import Random

import dflash.model
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import save_drafter, save_target
from transformers import AutoModelForCausalLM

from specdec import Engine, SamplingParams, SpecdecError
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.drafter import DFlashDrafter

CLASSES = {"dflash": dflash.model.DFlashDraftModel, "dflash2": dflash.model.DFlash2DraftModel}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
VARIANTS = {
    "full": {},
    "mixed": MIXED,
    "causal": MIXED | {"is_causal": True, "block_size": 6},
    "narrow both ways": MIXED | {"is_causal": False, "sliding_window": 3, "block_size": 5},
    "scaled": {"input_embedding_scale": 2.0, "output_multiplier": 0.5, "final_logit_softcapping": 1.5},
    "other": {
        "attention_bias": True,
        "target_layer_ids": [1, 0],
        "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
    },
}
PROMPTS = [Random(n).choices(range(6), k=n) for n in (1, 4, 9, 14, 20, 23)]
PARAMS = SamplingParams(max_tokens=30)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), "qwen3", vocab_size=6)


@pytest.fixture(autouse=True)
def cpu_clock(monkeypatch):
    monkeypatch.setattr(dflash.model, "_cuda_time", lambda: 0.0)


def check_against_the_authors(target, folder, kind):
    model, loading = CLASSES[kind].from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    reference, block, their_states = AutoModelForCausalLM.from_pretrained(target), model.block_size, []
    model.register_forward_hook(lambda module, args, states: their_states.append(states[0, 1:]))
    engine = Engine.from_pretrained(target, folder, "cpu", page_size=16, prefill_tokens=16)
    outputs, lengths = engine.generate(PROMPTS, PARAMS), set()
    for prompt, output in zip(PROMPTS, outputs):
        their_states.clear()
        # The package shrinks its last blocks, so it is asked for more.
        theirs = dflash.model.dflash_generate(model, reference, torch.tensor([prompt]), 40, None, return_stats=True)
        assert output.token_ids == theirs.output_ids[0, len(prompt) :].tolist()[:30]
        full = output.step_lengths[:-1]
        assert full == theirs.acceptance_lengths[: len(full)]
        lengths.update(full)
    assert len(lengths) > 1

    our_states = []
    engine._runner.drafter.model.register_forward_hook(lambda module, args, states: our_states.append(states[0]))
    engine.generate(PROMPTS[-1:], PARAMS)
    assert our_states[0].shape == (block - 1, 32)
    torch.testing.assert_close(our_states, their_states[: len(our_states)], atol=2e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", CLASSES)
def test_tokens_steps_and_states_equal_the_authors(tmp_path, target, kind, variant):
    check_against_the_authors(target, save_drafter(tmp_path, target, kind, **VARIANTS[variant]), kind)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", CLASSES)
def test_the_authors_load_what_we_save(tmp_path, target, kind, variant):
    original = save_drafter(tmp_path / "theirs", target, kind, **VARIANTS[variant])
    DFlashCheckpoint.read(original).save(tmp_path / "ours")
    assert not any(name.endswith("codebook.weight") for name in load_file(tmp_path / "ours/model.safetensors"))
    reference = AutoModelForCausalLM.from_pretrained(target)
    states = []
    for folder in (original, tmp_path / "ours"):
        model, loading = CLASSES[kind].from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values())
        seen = []
        model.register_forward_hook(lambda module, args, result, seen=seen: seen.append(result))
        model.spec_generate(reference, torch.tensor(PROMPTS[-1:]), 10, None)
        states.append((seen, model.state_dict(), model.compute_logits(seen[0].clone(), reference.lm_head)))
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


def test_a_reduced_vocabulary_is_saved_and_drafted_from(tmp_path, target):
    checkpoint = DFlashCheckpoint.read(save_drafter(tmp_path / "theirs", target, "dflash2"))
    whole = Engine.from_pretrained(target, DFlashDrafter(checkpoint), "cpu").generate(PROMPTS, PARAMS)
    for vocabulary in ([4, 1], [5, 3, 1, 0, 2, 4]):
        replace(checkpoint, vocabulary=vocabulary).save(tmp_path / "ours")
        outputs = Engine.from_pretrained(target, tmp_path / "ours", "cpu").generate(PROMPTS, PARAMS)
        assert [output.token_ids for output in outputs] == [output.token_ids for output in whole]
        assert {token for output in outputs for token in output.refused_ids} <= {None, *vocabulary}
    assert [output.refused_ids for output in outputs] == [output.refused_ids for output in whole]
    checkpoint.save(tmp_path / "ours")
    assert DFlashCheckpoint.read(tmp_path / "ours").vocabulary is None


def test_a_window_that_is_switched_off_is_not_applied(tmp_path, target):
    path = save_drafter(tmp_path, target) / "config.json"
    unused = {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1, "layer_types": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | unused))
    assert DFlashCheckpoint.read(tmp_path).config.layer_types == ("full_attention",) * 2


def test_keys_at_the_top_level_are_read_too(tmp_path, target):
    folder = save_drafter(tmp_path, target, rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    expected, raw = DFlashCheckpoint.read(folder).config, json.loads((folder / "config.json").read_text())
    raw |= {
        "block_size": raw["dflash_config"].pop("block_size"),
        "rope_theta": raw.pop("rope_parameters")["rope_theta"],
    }
    (folder / "config.json").write_text(json.dumps(raw))
    assert DFlashCheckpoint.read(folder).config == expected


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target_layer_ids": None}, "no target_layer_ids"),
        ({"mask_token_id": None}, "no mask_token_id"),
        ({"target_layer_ids": [1, 1]}, "distinct"),
        ({"target_layer_ids": [0, 3]}, "has 0 to 2"),
        ({"target_layer_ids": [0]}, "fc.weight of shape"),
        ({"target_layer_ids": 1}, "target_layer_ids"),
        ({"mask_token_id": 6}, "outside its vocabulary"),
        ({"block_size": 1}, "2 or more"),
        ({"block_size": "4"}, "block_size"),
        ({"selector_top_k": None}, "is DFlash2"),
        ({"conv_group_size": 5}, "does not divide"),
    ],
)
def test_a_faulty_config_is_refused(tmp_path, target, changes, words):
    path = save_drafter(tmp_path, target, "dflash2") / "config.json"
    raw = json.loads(path.read_text())
    raw["dflash_config"] |= changes
    path.write_text(json.dumps(raw))
    with pytest.raises(SpecdecError, match=words):
        Engine.from_pretrained(target, tmp_path)


def test_weights_that_are_not_finite_are_refused(tmp_path, target):
    path = save_drafter(tmp_path, target) / "model.safetensors"
    save_file({name: tensor / 0 for name, tensor in load_file(path).items()}, path)
    with pytest.raises(SpecdecError, match="not finite"):
        Engine.from_pretrained(target, tmp_path)
