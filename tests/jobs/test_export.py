"""Exports against the two packages that define the layouts, on tiny random weights."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from random import Random

import dflash.model
import pytest
import speculators
import torch
from safetensors.torch import load_file, save_file
from tiny import DFLASH2, SIZES, randomized, save_drafter, save_target
from transformers import AutoModelForCausalLM, Qwen3Config

from specdec import Engine, SamplingParams, SpecdecError
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.targets.config import read_target_config

AUTHORS = {"dflash": dflash.model.DFlashDraftModel, "dflash2": dflash.model.DFlash2DraftModel}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
MASKS = {"full": {}, "mixed": MIXED, "both ways": MIXED | {"is_causal": False}}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}
PROMPT = Random(0).choices(range(256), k=11)


def our_draft(target, folder):
    """The anchor after PROMPT, its block's logits over the drafter's vocabulary, and the drafts."""
    engine, logits, proposals = Engine.from_pretrained(target, folder, "cpu"), [], []
    drafter = engine._runner.drafter
    drafter.model.register_forward_hook(lambda module, args, states: logits.append(drafter.head(states[0])))
    propose = drafter.propose
    drafter.propose = lambda request: proposals.append(propose(request)) or proposals[-1]
    [output] = engine.generate([PROMPT], SamplingParams(max_tokens=2, ignore_eos=True))
    return output.token_ids[0], logits[0], proposals[0].tokens[0]


@torch.no_grad()
def authors_logits(target, folder, kind, anchor):
    model, loading = AUTHORS[kind].from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    reference, seen = AutoModelForCausalLM.from_pretrained(target), []
    model.register_forward_hook(lambda module, args, states: seen.append(reference.lm_head(states[0, 1:])))
    assert model.spec_generate(reference, torch.tensor([PROMPT]), 8, None)[0, len(PROMPT)] == anchor
    return seen[0]


@torch.no_grad()
def speculators_logits(target, model, anchor):
    """From its training pass, on the one anchor that the loss mask allows."""
    ids = torch.tensor([[*PROMPT, anchor, *[0] * 8]])
    states = AutoModelForCausalLM.from_pretrained(target)(ids, output_hidden_states=True).hidden_states
    features = torch.cat([states[layer] for layer in model.config.aux_hidden_state_layer_ids], dim=-1)
    loss_mask = (torch.arange(ids.shape[1]) == len(PROMPT))[None].long()
    _, logits, *_ = model._backbone_forward(features, ids, loss_mask, states[-1], torch.zeros_like(ids), max_anchors=1)
    return logits[0, 1:]


def speculators_load(folder):
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return speculators.SpeculatorModel.from_pretrained(folder, config=config).eval()


def save_speculator(folder, target, kind, vocabulary=None, **arguments):
    layers = Qwen3Config(**SIZES, **MIXED, **ROPE, use_sliding_window=True, num_hidden_layers=2, vocab_size=272)
    arguments = {"draft_vocab_size": len(vocabulary or range(272)), "block_size": 4, "mask_token_id": 271} | arguments
    arguments |= DFLASH2 | {
        "verifier_name_or_path": str(target),
        "target_layer_ids": [1, 2],
        "draft_attn_impl": "eager",
    }
    if vocabulary:
        arguments["d2t"] = torch.tensor(vocabulary) - torch.arange(len(vocabulary))
        arguments["t2d"] = torch.isin(torch.arange(272), torch.tensor(vocabulary))
    model = randomized(lambda: speculators.SpeculatorModel.registry[kind].from_training_args(layers, **arguments), 2)
    model.lm_head.weight.data.fill_(torch.nan)  # so that it is the target's again
    model.load_verifier_weights()
    model.save_pretrained(folder)
    return model


def edit(folder, change):
    path = Path(folder, "config.json")
    raw = json.loads(path.read_text())
    change(raw)
    path.write_text(json.dumps(raw))


@pytest.mark.parametrize(
    ("kind", "masks"), [("dflash", "full"), ("dflash", "both ways"), ("dflash2", "mixed"), ("dflash2", "both ways")]
)
def test_both_packages_load_our_exports_and_give_our_logits(command, small_target, kind, masks):
    save_drafter("mine", small_target, kind, target_layer_ids=[1, 0], **MASKS[masks], **ROPE)
    anchor, ours, drafts = our_draft(small_target, "mine")
    for layout in ("dflash", "speculators"):
        assert command("export", "drafter.path=mine", f"export.layout={layout}", "export.measure=false")[0] == 0
        torch.testing.assert_close(our_draft(small_target, f"out/export/{layout}")[1:], (ours, drafts))
    torch.testing.assert_close(authors_logits(small_target, "out/export/dflash", kind, anchor), ours, atol=1e-4, rtol=0)

    model, written = speculators_load("out/export/speculators"), load_file("out/export/speculators/model.safetensors")
    borrowed = ("embed_tokens.", "lm_head.", "verifier_")
    loaded = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(borrowed)}
    torch.testing.assert_close(loaded, written, atol=0, rtol=0)
    torch.testing.assert_close(speculators_logits(small_target, model, anchor), ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "vocabulary"), [("dflash", None), ("dflash2", None), ("dflash", range(3, 272, 5))])
def test_we_load_what_speculators_saves(tmp_path, small_target, kind, vocabulary):
    model = save_speculator(tmp_path, small_target, kind, vocabulary and list(vocabulary))
    anchor, ours, drafts = our_draft(small_target, tmp_path)
    torch.testing.assert_close(ours, speculators_logits(small_target, model.eval(), anchor), atol=1e-4, rtol=0)
    if vocabulary:
        assert drafts.tolist() == [vocabulary[index] for index in ours.argmax(dim=-1)]
        with pytest.raises(SpecdecError, match="lm_head of its own"):
            Engine.from_pretrained(save_target(tmp_path / "other", tokenizer=True, seed=5), tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"speculators_model_type": "eagle3"}, "'eagle3' speculator"),
        ({"sample_from_anchor": "yes"}, "sample_from_anchor"),
        ({"aux_hidden_state_layer_ids": [0, 1]}, "from 1"),
        ({"aux_hidden_state_layer_ids": None}, "aux_hidden_state_layer_ids"),
        ({"mask_token_id": None}, "no mask_token_id"),
        ({"transformer_layer_config": None}, "no transformer_layer_config"),
    ],
)
def test_other_speculators_are_refused_by_name(tmp_path, small_target, changes, words):
    save_speculator(tmp_path, small_target, "dflash")
    edit(tmp_path, lambda raw: raw.update(changes))
    with pytest.raises(SpecdecError, match=words):
        DFlashCheckpoint.read(tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda raw: raw.pop("num_target_layers"), "num_target_layers"),
        (lambda raw: raw.pop("is_causal"), "is_causal"),
        (lambda raw: raw.pop("use_sliding_window"), "use_sliding_window"),
        (lambda raw: raw.pop("rope_parameters"), "rope_theta"),
        (lambda raw: raw["rope_parameters"].update(partial_rotary_factor=0.25), "partial_rotary_factor"),
        (lambda raw: raw["dflash_config"].pop("block_size"), "block_size"),
        (lambda raw: raw["dflash_config"].update(target_layer_ids=[2, 0]), "out of order"),
        (None, ".weight"),
    ],
)
def test_the_check_finds_each_trap_and_an_export_mends_it(tmp_path, monkeypatch, small_target, change, words):
    monkeypatch.chdir(tmp_path)
    layers = MIXED | {"layer_types": ["sliding_attention"] * 2}
    DFlashCheckpoint.read(save_drafter("theirs", small_target, "dflash2", **layers)).save(Path("mine"))
    if change:
        edit("mine", change)
    else:
        tensors = load_file("mine/model.safetensors").items()
        save_file({k.replace("book", "book.weight"): v.clone() for k, v in tensors}, "mine/model.safetensors")
    checkpoint, target = DFlashCheckpoint.read("mine"), read_target_config(small_target)
    [fault] = checkpoint.faults(Path("mine"), target)
    assert words in fault
    export = checkpoint.export("dflash", target, None)
    checkpoint.write(Path("mended"), export.config, export.tensors)
    assert not list(DFlashCheckpoint.read("mended").faults(Path("mended"), target))


def test_the_check_writes_nothing_and_fails_on_a_fault(command, small_target):
    save_drafter("mine", small_target, target_layer_ids=[2, 0], mask_token_id=258)
    status, _, stderr = command("export", "drafter.path=mine", "export.check=true")
    assert status == 2 and "out of order" in stderr and not Path("out/export").exists()
    assert command("export", "drafter.path=mine", "export.measure=false")[0] == 0
    assert command("export", "drafter.path=out/export/dflash", "export.check=true")[0] == 0
    card = Path("out/export/dflash/README.md").read_text()
    assert all(words in card for words in ("Not measured", "last layer", "mask token, 258"))


def test_the_card_has_the_full_heads_acceptance_on_unseen_prompts(command):
    quick = ["train.steps=40", "train.learning_rate=1e-2", "drafter.layers=1", "drafter.selector_rank=8"]
    assert command("train", *quick, "drafter.block_size=4", "drafter.target_layer_ids=[0,1]")[0] == 0
    replace(DFlashCheckpoint.read("out"), vocabulary=[270]).save(Path("out/drafter"))  # so that the figures differ
    status, stdout, _ = command("export", "engine.draft=tree", "engine.lookup=true")  # which other engines lack
    measured = json.loads(Path("out/export/dflash/export.json").read_text())["measured"]
    assert status == 0 and command("evaluate", "drafter.full_head=true")[0] == 0
    full = json.loads(Path("out/eval.json").read_text())["acceptance_length"]
    assert measured["acceptance_length"] == full > measured["acceptance_length_with_draft_vocabulary"] == 1
    card = Path("out/export/dflash/README.md").read_text()
    assert f"| {full:.2f} (" in card and "2 of prompts.txt that it was not trained on" in card
    assert not Path("out/export/dflash/draft_vocabulary.json").exists()

    vllm, sglang = map(shlex.split, stdout.splitlines()[-2:])
    folder = str(Path("out/export/dflash").absolute())
    assert json.loads(vllm[-1]) == {"method": "dflash", "model": folder, "num_speculative_tokens": 3}
    assert sglang[-3:] == [folder, "--speculative-num-draft-tokens", "4"]


def test_nothing_is_lost_and_nothing_wrong_is_written(command, small_target):
    def fault(*arguments):
        status, _, stderr = command("export", "drafter.path=mine", "export.measure=false", *arguments)
        return stderr if status == 2 else status

    for overrides, words in (({"is_causal": True}, "causal full layers"), ({"output_multiplier": 2}, "multiplier")):
        save_drafter("mine", small_target, **overrides)
        assert words in fault("export.layout=speculators")
    assert "export.layout=dflash or speculators" in fault("export.layout=flat")
    assert fault() == 0 and "overwrite=true" in fault() and fault("overwrite=true") == 0
    Path("out/export/dflash/notes.txt").write_text("mine")
    assert "notes.txt" in fault("overwrite=true")
    edit("mine", lambda raw: raw.update(intermediate_size=40))
    assert "of shape" in fault("out=other")
    assert [path.name for path in Path().glob("*/export/*")] == ["dflash"]
