import json

import numpy as np
import pytest
import torch
from composing import settings_of
from tiny import save_target
from tiny_eagle3 import Oracle, save_eagle3

from specdec import Engine, SamplingParams
from specdec.drafters.methods import new_method, read_checkpoint
from specdec.engine.recorder import FeatureRecorder
from specdec.targets.config import read_target_config
from specdec.targets.target import load_target
from specdec.training.batches import pack
from specdec.training.examples import Example, HeldExamples
from specdec.training.objective import new_objective
from specdec.training.ranks import Ranks
from specdec.training.trainer import Trainer

SMALL = ["drafter=eagle3", "drafter.block_size=4", "drafter.target_layer_ids=[1,0]", "train.loss=kl"]
NEW = {
    "3.1": [],
    "3": ["drafter.options.fc_norm=false", "drafter.options.norm_output=false", "train.vocabulary=full"],
    "deep qwen3": ["drafter.layers=2", "drafter.options.fc_norm=false"]
    + [f"drafter.options.{flag}=true" for flag in ("norm_before_fc", "norm_before_residual", "qk_norm")],
}
SLIDING = ["drafter.layers=2", "drafter.sliding_layers=1", "drafter.sliding_window=2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), vocab_size=200)


def examples_of(target, lengths=(9, 12)):
    """Prompts are of one token: speculators also counts rounds that begin in a prompt and end in its response."""
    recorder = FeatureRecorder([1, 0, 2])
    engine, examples = Engine(target, recorder), []
    for index, length in enumerate(lengths):
        (output,) = engine.generate([[index]], SamplingParams(max_tokens=length, temperature=1, seed=0))
        features = recorder.read(output).unflatten(1, (3, -1))
        examples.append(Example.create(output.prompt_token_ids, output.token_ids, features, False))
    return examples


def every_anchor(examples, pad_to=0):
    anchors = sum(len(example.features) - example.prompt_length for example in examples)
    return pack(examples, np.arange(anchors), 4, examples[0].features.device, pad_to)


def objective_of(target, examples, *overrides, start=None, noise=0.2):
    """A new drafter ignores its context, so its weights get noise."""
    settings, held = settings_of(*SMALL, *overrides), HeldExamples(enumerate(examples), 200, target.device)
    torch.manual_seed(0)
    objective = new_objective(new_method(settings.drafter, target.config, start), target, held, settings.train)
    with torch.no_grad():
        for weight in objective.parameters():
            weight += noise * torch.randn_like(weight)
    return objective, settings.train, held


def check_against(oracle, objective, examples):
    batch, method = every_anchor(examples, pad_to=40), objective.method
    states = method.states(objective.drafter, batch)
    losses, head = method.token_losses(states, batch).losses * batch.valid, oracle.model.lm_head.weight
    total = weight = 0
    for example, (_, blocks) in zip(examples, batch.spans):
        logits, metrics = oracle.unroll(example.tokens.tolist(), 3, example.prompt_length)
        theirs, valid = logits[:, example.prompt_length - 1 : -1].transpose(0, 1), batch.valid[blocks]
        torch.testing.assert_close((states[blocks] @ head.T)[valid], theirs[valid], atol=2e-4, rtol=0)
        means = torch.stack([metrics[f"loss_{index}_sum"] for index in range(3)])
        torch.testing.assert_close(losses[blocks].sum(0) / valid.sum(0), means, atol=1e-4, rtol=0)
        counts = valid.sum(0) * torch.exp(-torch.arange(3) / 2)
        total, weight = total + counts @ means, weight + counts.sum()
    torch.testing.assert_close(objective(batch)["loss"], total / weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", NEW)
def test_speculators_loads_a_new_drafter_and_gets_our_logits_and_losses(tmp_path, folder, variant):
    target = load_target(folder, "cpu")
    examples = examples_of(target)
    objective, *_ = objective_of(target, examples, "train.decay_gamma=2", *NEW[variant])
    objective.setup.softmax.keep_to_seen()
    checkpoint = objective.checkpoint(torch.float32)
    assert (checkpoint.vocabulary is None) == (variant == "3")
    export = checkpoint.export("speculators", target.config, lambda: target)
    checkpoint.write(tmp_path, export.config, export.tensors)
    check_against(Oracle(tmp_path, folder), objective, examples)


@pytest.mark.parametrize("loss", ["kl", "cross_entropy"])
def test_training_goes_on_from_a_published_drafter_with_its_own_head(tmp_path, folder, loss):
    target, vocabulary = load_target(folder, "cpu"), list(range(1, 200, 2))
    published = save_eagle3(tmp_path, folder, vocabulary=vocabulary, own=["embed_tokens", "lm_head"])
    examples, start = examples_of(target), read_checkpoint(published, target.config)
    objective, *_ = objective_of(target, examples, "train.decay_gamma=2", f"train.loss={loss}", start=start, noise=0)
    if loss == "kl":
        check_against(Oracle(published, folder), objective, examples)
    else:
        batch = every_anchor(examples)
        losses = objective.method.token_losses(objective.method.states(objective.drafter, batch), batch).losses
        assert torch.equal(losses > 0, batch.labels % 2 == 1)
    again = objective.checkpoint(torch.float32)
    torch.testing.assert_close(again.stored_tensors(), start.stored_tensors())


@pytest.mark.parametrize("overrides", [[], SLIDING])
def test_training_and_the_engine_give_the_same_states(folder, overrides):
    target = load_target(folder, "cpu")
    examples = examples_of(target)
    objective, *_ = objective_of(target, examples, *overrides)
    batch, example, drafter = every_anchor(examples), examples[1], objective.checkpoint(torch.float32).new_drafter()
    engine, states = Engine(target, drafter), []
    drafter.model.register_forward_hook(lambda module, args, results: states.append(results[0][0]))
    drafter.embedding = SwappedLookup(drafter.embedding)
    propose, anchors = drafter.propose, []

    def along_the_true_tokens(request):
        anchors.append(int(request.batch.starts))
        drafter.embedding.tokens = np.pad(example.tokens, (0, 3))[anchors[-1] :][:3].tolist()
        return propose(request)

    drafter.propose = along_the_true_tokens
    [output] = engine.generate(
        [example.tokens[: example.prompt_length].tolist()], SamplingParams(12, temperature=1, seed=0)
    )
    assert sum(token is not None for token in output.refused_ids) > 2
    blocks = [batch.spans[1][1].start + anchor - example.prompt_length for anchor in anchors]
    trained, valid = objective.method.states(objective.drafter, batch)[blocks], batch.valid[blocks]
    torch.testing.assert_close(torch.stack(states).view_as(trained)[valid], trained[valid], atol=2e-4, rtol=0)


class SwappedLookup:
    """An embedding table that gives the rows of `tokens` first, whatever it is asked for."""

    def __init__(self, table):
        self.table, self.tokens = table, []

    def __getitem__(self, asked):
        return self.table[[self.tokens.pop(0)] if self.tokens else asked]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_computing_layers_again_keeps_the_gradients(folder, dtype):
    target = load_target(folder, "cpu", dtype)
    examples = examples_of(target)
    objective, *_ = objective_of(target, examples, *NEW["deep qwen3"])
    plain = torch.autograd.grad(objective(every_anchor(examples))["loss"], list(objective.parameters()))
    assert all(gradient.abs().sum() > 0 for gradient in plain)
    objective.recompute_parts()
    again = torch.autograd.grad(objective(every_anchor(examples))["loss"], list(objective.parameters()))
    torch.testing.assert_close(again, plain)


def test_a_run_trains_evaluates_and_exports(specdec, tmp_path, tiny_target):
    keys = ["drafter=eagle3", "drafter.layers=1", "train.steps=30", "train.learning_rate=1e-2", "train.log_every=30"]
    assert specdec("run", *keys)[0] == 0
    assert json.loads((tmp_path / "out/eval.json").read_text())["acceptance_length"] > 1.2
    assert specdec("export", "drafter.path=out", "drafter.block_size=7", "export.measure=false")[0] == 0
    exported = read_checkpoint(tmp_path / "out/export/flat", read_target_config(tiny_target))
    assert exported.block_size == 7 and exported.stored_tensors().keys() >= {"lm_head.weight", "d2t", "t2d"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_captured_steps_follow_plain_ones(folder, dtype):
    target, curves = load_target(folder, "cuda", dtype), []
    examples, sizes = examples_of(target, [200, 90, 150]), ["train.steps=12", "train.tokens=512", "train.anchors=64"]
    for captured in (False, True):
        trainer = Trainer(*objective_of(target, examples, *sizes, f"train.compile={captured}", noise=0), 0, Ranks())
        curves.append([float(trainer.take_step()["loss"]) for _ in range(12)])
    assert curves[1] == pytest.approx(curves[0], rel=0.02) and curves[0][-1] < curves[0][0]
