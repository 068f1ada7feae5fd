"""DSpark's loss against `speculators`, and its training against its decoding."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from composing import settings_of
from tiny import save_drafter, save_target
from tiny_dspark import VOCAB_SIZE, save_speculator, their_pass

from specdec import Engine, SamplingParams
from specdec.drafters import vocabulary as vocabularies
from specdec.drafters.dspark import loss as dspark_loss
from specdec.drafters.methods import new_method, read_checkpoint
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.targets.target import load_target
from specdec.training.batches import pack
from specdec.training.examples import Example, HeldExamples
from specdec.training.objective import new_objective
from specdec.training.ranks import Ranks
from specdec.training.trainer import Trainer

CPU, PROMPT = torch.device("cpu"), [5, 9, 2, 40, 7]
SMALL = ["drafter=dspark", "drafter.layers=2", "drafter.target_layer_ids=[1]", "drafter.options.markov_rank=8"]
PAPER = ["train.loss=total_variation", "drafter.options.loss_weight=1.8", "drafter.options.cross_entropy_weight=0.1"]
LOSSES = {'{"ce": 0.1, "tv": 1.8}': PAPER, "kl_div": ["train.loss=kl"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def target(folder):
    return load_target(folder, "cpu")


@pytest.fixture(scope="module")
def example(target):
    return example_of(target, 14)


@pytest.fixture(autouse=True)
def small_softmax(monkeypatch):
    """So that these few tokens are sampled, and the logits come in several chunks."""
    monkeypatch.setattr(vocabularies, "VOCABULARY_MULTIPLE", 1)
    monkeypatch.setattr(vocabularies, "SAMPLED_TOKENS", 8)
    monkeypatch.setattr(dspark_loss, "LOGITS_AT_ONCE", 8 * 5 * VOCAB_SIZE)


def example_of(target, length):
    recorder = FeatureRecorder((1, 2))
    [output] = Engine(target, recorder).generate([PROMPT], SamplingParams(max_tokens=length))
    return Example.create(PROMPT, output.token_ids, recorder.read(output).unflatten(1, (2, -1)), False)


def held(example):
    return HeldExamples([(0, example)], VOCAB_SIZE, example.features.device)


def objective_of(target, example, *overrides, start=None, randomize=False):
    settings = settings_of(*SMALL, *overrides)
    drafter = replace(settings.drafter, block_size=None if start else 5)
    torch.manual_seed(0)
    objective = new_objective(new_method(drafter, target.config, start), target, held(example), settings.train)
    for weight in objective.parameters() if randomize else ():
        weight.data += 0.2 * torch.randn_like(weight)
    return objective


def batch_of(example, objective):
    """Three blocks that end inside the response."""
    return pack([example], np.array([0, 3, 8]), objective.method.block_size, CPU, pad_to=0)


def logits_of(objective, batch):
    """[A, S, the softmax's tokens]"""
    model, softmax = objective.drafter, objective.setup.softmax
    hidden = objective.method.states(model, batch)
    _, states, table = model.markov_head(hidden, batch.blocks[:, :-1], softmax.token_of_column)
    return states @ (softmax.head if table is None else torch.cat([softmax.head, table], dim=1)).T


@pytest.mark.parametrize(
    ("kind", "from_anchor", "reduced", "loss"),
    [
        *((kind, True, False, next(iter(LOSSES))) for kind in ("vanilla", "gated", "rnn")),
        *((kind, False, False, "kl_div") for kind in ("vanilla", "gated", "rnn")),
        ("vanilla", True, True, next(iter(LOSSES))),
    ],
)
def test_logits_losses_and_gradients_equal_those_of_speculators(
    tmp_path, folder, target, example, kind, from_anchor, reduced, loss
):
    vocabulary = sorted({*example.tokens.tolist(), 0, 33}) if reduced else None
    model = save_speculator(
        tmp_path, folder, "dspark", vocabulary, markov_head_type=kind, sample_from_anchor=from_anchor
    )
    keys = [*LOSSES[loss], "train.decay_gamma=4", f"train.vocabulary={'seen' if reduced else 'full'}"]
    start = read_checkpoint(tmp_path, target.config)
    theirs = their_pass(model, folder, example.tokens.tolist(), [len(PROMPT) + at for at in (0, 3, 8)], loss)
    slots = theirs.logits.shape[1]
    expected = theirs.loss * slots / sum(math.exp(-k / 4) for k in range(slots))  # it divides by the count of slots
    expected.backward()

    for codebooks in ("derived", "free"):
        objective = objective_of(target, example, *keys, f"train.codebooks={codebooks}", start=start)
        batch = batch_of(example, objective)
        torch.testing.assert_close(logits_of(objective, batch), theirs.logits, atol=1e-4, rtol=0)
        ours = objective(batch)["loss"]
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    ours.backward()
    for name, weight in objective.drafter.named_parameters():
        if name.startswith(("markov_head", "confidence_head", "norm", "layers.0.mlp.down")):
            gradient = weight.grad[vocabulary] if reduced and "w2" in name else weight.grad
            torch.testing.assert_close(gradient, model.get_parameter(name).grad, atol=1e-4, rtol=0)


@pytest.mark.parametrize("codebooks", ["derived", "free"])
def test_a_sampled_softmax_gives_autograds_gradients(target, example, codebooks):
    keys = [f"train.codebooks={codebooks}", "drafter.options.confidence_head=false", "train.decay_gamma=1e9"]
    objective = objective_of(target, example, *keys, randomize=True)
    batch, softmax, weights = batch_of(example, objective), objective.setup.softmax, list(objective.parameters())
    softmax.sample(3)
    logits, labels = logits_of(objective, batch) + softmax.offsets, softmax.column_of_token[batch.labels]
    expected = torch.autograd.grad(torch.nn.functional.cross_entropy(logits.mT, labels), weights)
    torch.testing.assert_close(torch.autograd.grad(objective(batch)["loss"], weights), expected)
    softmax.keep_to_seen()
    among_seen = torch.nn.functional.cross_entropy(logits[..., : softmax.seen_count].mT, labels)
    torch.testing.assert_close(objective(batch)["loss"], among_seen)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["drafter.options.markov_head_type=gated", "drafter.options.sample_from_anchor=false"],
        ["drafter.options.markov_head_type=rnn", "train.codebooks=free", "drafter.sliding_layers=1"],
    ],
)
def test_training_and_the_engine_give_the_same_logits(target, example, overrides):
    keys = ["train.vocabulary=seen", "drafter.sliding_window=3", *overrides]
    objective, walks = objective_of(target, example, *keys, randomize=True), []
    drafter = objective.checkpoint(torch.float32).new_drafter()
    walk = drafter.walk
    drafter.walk = lambda *arguments: walks.append(walk(*arguments)) or walks[-1]
    Engine(target, drafter).generate([PROMPT], SamplingParams(max_tokens=2))
    (drafts, logits, _), batch = walks[0], batch_of(example, objective)
    batch.blocks[0, 1:] = drafts[0]
    torch.testing.assert_close(logits_of(objective, batch)[0], logits[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("codebooks", ["derived", "free"])
def test_training_goes_on_from_what_a_dflash_computes(tmp_path, folder, target, example, codebooks):
    start = read_checkpoint(save_drafter(tmp_path, folder, target_layer_ids=[1]), target.config)
    before = new_method(settings_of("drafter=dflash", "drafter.block_size=4").drafter, target.config, start)
    before = new_objective(before, target, held(example), settings_of("train.loss=kl").train)
    after = objective_of(target, example, "train.loss=kl", f"train.codebooks={codebooks}", start=start)
    batch = batch_of(example, after)
    torch.testing.assert_close(after(batch)["token_loss"], before(batch)["token_loss"])


def test_what_was_trained_on_from_a_dspark_is_saved(target, example):
    first = objective_of(target, example, "train.vocabulary=full", randomize=True)
    second = objective_of(
        target, example, "train.vocabulary=full", start=first.checkpoint(torch.float32), randomize=True
    )
    third = objective_of(target, example, "train.vocabulary=full", start=second.checkpoint(torch.float32))
    before, trained, saved = (logits_of(objective, batch_of(example, first)) for objective in (first, second, third))
    torch.testing.assert_close(saved, trained, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(saved, before, atol=0.1)


@pytest.mark.parametrize("overrides", [[], ["train.codebooks=free", "drafter.options.markov_head_type=rnn"]])
def test_bf16_follows_float32(folder, target, example, overrides):
    halved = load_target(folder, "cpu", "bfloat16")
    losses = []
    for each in (target, halved):
        objective = objective_of(each, example, "train.loss=kl", *overrides, randomize=True)
        losses.append(objective(batch_of(example, objective))["loss"])
        losses[-1].backward()
        assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in objective.parameters())
    torch.testing.assert_close(*losses, atol=0, rtol=0.03)
    engine = Engine(halved, objective.checkpoint(torch.bfloat16).new_drafter(), EngineSettings(draft="tree"))
    assert len(engine.generate([PROMPT], SamplingParams(max_tokens=6, temperature=1))[0].token_ids) == 6


def test_a_run_trains_evaluates_and_exports(specdec):
    keys = ["drafter=dspark", "drafter.options.markov_rank=8", "train.steps=60", "train.learning_rate=0.02"]
    assert specdec("run", *keys, "train.validate_every=60", "train.validation_prompts=2")[0] == 0
    result = json.loads(Path("out/eval.json").read_text())
    assert result["acceptance_length"] > 1.2 and result["identical"] == result["prompts"]
    assert "validation_markov_head_gain" in Path("out/metrics.jsonl").read_text()
    assert specdec("export", *keys)[0] == 0
    assert json.loads(Path("out/export/flat/export.json").read_text())["measured"]["acceptance_length"] > 1.2
    assert "dspark" in Path("out/export/flat/README.md").read_text()


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("drafter.options.markov_rank=0", "markov_rank is 0"),
        ("drafter.options.markov_rank=wide", "markov_rank"),
        ("drafter.options.markov_head_type=lstm", "lstm"),
        ("drafter.options.sample_from_anchor=2", "sample_from_anchor"),
        ("drafter.options.draft_top_k=65", "up to 64"),
        ("drafter.options.confidence_weight=-1", "0 or more"),
    ],
)
def test_a_wrong_option_is_refused(specdec, key, words):
    status, stderr = specdec("train", "drafter=dspark", key)
    assert status == 2 and words in stderr


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [[], ["train.codebooks=free", "drafter.options.markov_head_type=rnn", *PAPER]])
def test_captured_steps_follow_plain_ones(folder, monkeypatch, overrides):
    monkeypatch.setattr(dspark_loss, "LOGITS_AT_ONCE", 2**28)
    target, curves = load_target(folder, "cuda", "float32"), []
    example = example_of(target, 200)
    for compiled in (False, True):
        keys = ["train.steps=12", "train.tokens=256", "train.anchors=50", "train.loss=kl", f"train.compile={compiled}"]
        objective = objective_of(target, example, *keys, *overrides)
        trainer = Trainer(objective, objective.setup.settings, held(example), 0, Ranks())
        curves.append([float(trainer.take_step()["loss"]) for _ in range(12)])
    plain, captured = curves
    assert captured == pytest.approx(plain, rel=0.01) and plain[-1] < plain[0]
