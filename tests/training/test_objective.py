from dataclasses import replace

import numpy as np
import pytest
import torch
from composing import settings_of
from tiny import save_target

from specdec import Engine, SamplingParams
from specdec.drafters.dflash.attention import TILE, key_ranges, sees, tiled_mask
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.drafters.methods import new_method
from specdec.drafters.trainable import PAST_THE_END
from specdec.engine.recorder import FeatureRecorder
from specdec.targets.target import load_target
from specdec.training.batches import pack, pick_anchors, training_batches
from specdec.training.checkpoints import TrainingState
from specdec.training.examples import Example, HeldExamples
from specdec.training.objective import new_objective
from specdec.training.ranks import Ranks
from specdec.training.trainer import Trainer

CPU = torch.device("cpu")
SMALL = ["drafter.block_size=4", "drafter.layers=2", "drafter.target_layer_ids=[0,2]", "drafter.selector_rank=8"]
SLIDING = ["drafter.sliding_layers=1", "drafter.sliding_window=3"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), vocab_size=200)


def examples_of(target, lengths, fp8=False, layers=(0, 2)):
    recorder = FeatureRecorder(layers)
    engine, examples = Engine(target, recorder), []
    for index, length in enumerate(lengths):
        (output,) = engine.generate([list(range(index, index + 5 + index))], SamplingParams(max_tokens=length))
        features = recorder.read(output).unflatten(1, (2, -1))
        examples.append(Example.create(output.prompt_token_ids, output.token_ids, features, fp8))
    return examples


def held(examples, vocab_size=200):
    return HeldExamples(enumerate(examples), vocab_size, examples[0].features.device)


def objective_of(target, examples, settings, start=None):
    return new_objective(new_method(settings.drafter, target.config, start), target, examples, settings.train)


def states_of(objective, batch):
    return objective.method.states(objective.drafter, batch)


def random_objective(target, examples, *overrides, kind=None):
    """A new drafter ignores its context, so its weights are drawn again."""
    settings = settings_of(*([f"drafter={kind}"] if kind else SMALL), *overrides)
    torch.manual_seed(0)
    objective = objective_of(target, held(examples), settings)
    with torch.no_grad():
        for weight in objective.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return objective


@pytest.mark.parametrize(
    "overrides", [["drafter=dflash"], [], SLIDING, ["train.vocabulary=full", "train.codebooks=free"]]
)
def test_training_and_the_engine_give_the_same_scores(folder, overrides):
    target = load_target(folder, "cpu")
    examples = examples_of(target, [9, 12])
    objective, proposals = random_objective(target, examples, *overrides), {}

    class Watched(DFlashDrafter):
        def propose(self, request):
            proposals[int(request.batch.starts)] = super().propose(request)
            return proposals[int(request.batch.starts)]

    example = examples[1]
    engine = Engine(target, Watched(objective.checkpoint(torch.float32)))
    engine.generate([example.tokens[: example.prompt_length].tolist()], SamplingParams(max_tokens=12))

    batch = pack(examples, np.arange(8 + 11), 4, CPU, pad_to=64)
    states = states_of(objective.requires_grad_(False), batch)[8:].detach()
    assert len(proposals) >= 3
    for anchor, proposal in proposals.items():
        hidden, candidates = states[anchor - example.prompt_length], proposal.candidates[0]
        scores = (hidden @ target.decoder.lm_head.weight.T).gather(1, candidates)
        if objective.drafter.candidate_selector is not None:
            previous = torch.cat([torch.tensor([example.tokens[anchor]]), proposal.tokens[0, :-1]])
            scores = scores + objective.drafter.candidate_selector(hidden, previous, candidates)
        torch.testing.assert_close(proposal.scores[0], scores, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "codebooks"), [("dflash", "free"), ("dflash2", "derived"), ("dflash2", "free")])
def test_training_goes_on_from_what_a_drafter_computes(folder, kind, codebooks):
    target = load_target(folder, "cpu")
    examples, settings = examples_of(target, [9, 12]), settings_of("drafter.block_size=4", "drafter.layers=7")
    first = random_objective(target, examples, f"drafter={kind}", "train.vocabulary=full")
    settings.train.vocabulary, settings.train.codebooks = "full", codebooks
    second = objective_of(target, held(examples[:1]), settings, first.checkpoint(torch.float32))
    batch = pack(examples, np.arange(19), 4, CPU, pad_to=0)
    before, after = first(batch), second(batch)
    assert second.drafter.config.is_dflash2 and len(second.drafter.layers) == 2
    for name in before.keys() - {"loss"}:
        torch.testing.assert_close(after[name], before[name])


@pytest.mark.parametrize("overrides", [[], SLIDING])
def test_a_block_sees_only_features_before_its_anchor(folder, overrides):
    target = load_target(folder, "cpu")
    examples = examples_of(target, [9, 12, 7])
    objective = random_objective(target, examples, *overrides)
    batch = pack(examples, np.array([0, 10, 12, 15, 20]), 4, CPU, pad_to=0)
    begin, end = int(batch.begins[2]), int(batch.begins[2] + batch.anchors[2])

    def states_keeping(first, last):
        features, blocks = torch.randn_like(batch.features), torch.randint_like(batch.blocks, 200)
        features[first:last], blocks[2, 0] = batch.features[first:last], batch.blocks[2, 0]
        return states_of(objective, replace(batch, features=features, blocks=blocks))[2]

    torch.testing.assert_close(states_keeping(begin, end), states_of(objective, batch)[2])
    assert not torch.allclose(states_keeping(begin, end - 1), states_of(objective, batch)[2], atol=1e-3)


@pytest.mark.parametrize("weights", ["decay", "dpace"])
def test_responses_of_any_length_share_a_batch(folder, weights):
    target = load_target(folder, "cpu")
    examples = examples_of(target, [1, 2, 200, 1], fp8=True)
    objective = random_objective(target, examples, f"train.slot_weights={weights}")
    batch = pack(examples, np.array([0, 1, 100, 199]), 4, CPU, pad_to=256)
    assert (batch.blocks == PAST_THE_END).sum(dim=1).tolist() == [2, 0, 0, 2]
    objective(batch)["loss"].backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in objective.parameters())


def test_fp8_features_keep_three_bits_whatever_their_size():
    features = torch.randn(6, 2, 32) * torch.tensor([1e-3, 3e4])[:, None]
    example = Example.create([1] * 4, [2] * 3, features, fp8=True)
    assert example.features.nbytes == features.numel()
    assert ((example.features.float() * example.scales - features).abs() <= features.abs() / 16 + example.scales).all()


def numbered_examples(seed, count):
    """A token names its example and its index, and its feature repeats that."""
    random, examples = np.random.default_rng(seed), []
    for number in range(count):
        prompt, response = random.integers(1, 300), random.integers(2, 60)
        tokens = (1000 * number + np.arange(prompt + response)).tolist()
        examples.append(
            Example.create(tokens[:prompt], tokens[prompt:], torch.tensor(tokens[:-1])[:, None, None], False)
        )
    return examples


@pytest.mark.parametrize("seed", range(3))
def test_blocks_hold_the_response_and_point_at_their_own_context(seed):
    examples = numbered_examples(seed, 20)
    batches, again = (training_batches(held(examples, 20000), 700, 30, 5, seed, CPU) for _ in range(2))
    for _ in range(10):
        batch = next(batches)
        assert batch.blocks.shape == (30, 5) and len(batch.features) <= 768
        assert torch.equal(batch.blocks, next(again).blocks)
        assert torch.equal(batch.features[batch.begins + batch.anchors, 0, 0], batch.blocks[:, 0])
        assert torch.equal(batch.features[:, 0, 0] % 1000, batch.positions)
        assert torch.equal(batch.features[:, 0, 0], batch.tokens) and torch.equal(batch.tokens + 1, batch.next_tokens)
        for block in batch.blocks.tolist():
            example, anchor = examples[block[0] // 1000], block[0] % 1000
            assert example.prompt_length <= anchor < len(example.tokens) - 1
            assert block == [*example.tokens[anchor:], *[PAST_THE_END] * 5][:5]


@pytest.mark.parametrize(("causal", "window", "size"), [(False, None, 16), (True, 150, 5), (False, 2, 7)])
def test_tiles_cover_the_mask_exactly(causal, window, size):
    batch = next(training_batches(held(numbered_examples(0, 20), 20000), 1500, 70, size, 0, CPU))
    ranges, keys = key_ranges(batch, causal, window), len(batch.positions) + 70 * size
    dense = sees(ranges)(None, None, torch.arange(70 * size)[:, None], torch.arange(keys))
    mask = tiled_mask(ranges, keys)

    def listed(prefix, side):
        counts, indices = (getattr(mask, f"{prefix}{side}_{name}")[0, 0] for name in ("num_blocks", "indices"))
        tiles = torch.zeros_like(indices).scatter(
            1, indices.long(), (torch.arange(indices.shape[1]) < counts[:, None]).int()
        )
        tiles = tiles.bool() if side == "kv" else tiles.bool().T
        return tiles.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1)[: 70 * size, :keys]

    for side in ("kv", "q"):
        partly, whole = listed("", side), listed("full_", side)
        assert torch.equal(whole | (partly & dense), dense) and not (whole & partly).any()


@pytest.mark.gpu
def test_compiled_gradients_equal_plain_ones(folder):
    target = load_target(folder, "cuda", "float32")
    examples = examples_of(target, [200, 90, 150])
    objective = random_objective(target, examples)
    batch = next(training_batches(held(examples), 512, 50, 4, 0, target.device))
    plain = torch.autograd.grad(objective(batch)["loss"], list(objective.parameters()))
    objective.method.compile(objective.drafter)
    compiled = torch.autograd.grad(objective(batch)["loss"], list(objective.parameters()))
    torch.testing.assert_close(compiled, plain, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("layers", ["[0,2]", "[2,0]", "[0]"])
def test_the_teacher_is_the_state_that_chose_each_token(folder, layers):
    target, settings = (
        load_target(folder, "cpu"),
        settings_of(*SMALL, f"drafter.target_layer_ids={layers}", "train.loss=kl"),
    )
    read = settings.train.layers_to_read(new_method(settings.drafter, target.config))
    examples = examples_of(target, [9, 12], layers=read)
    objective = objective_of(target, held(examples), settings)
    batch = pack(examples, np.arange(19), 4, CPU, pad_to=0)
    labels, greedy = (
        batch.blocks[:, 1:].flatten(),
        target.decoder.lm_head(objective.method.target_states(batch).flatten(0, 1)).argmax(-1),
    )
    assert torch.equal(greedy[labels != PAST_THE_END], labels[labels != PAST_THE_END])
    assert objective(batch)["loss"] > 0


def test_the_selectors_weight_scales_its_loss_alone(folder):
    target = load_target(folder, "cpu")
    examples = examples_of(target, [9, 12])
    figures = random_objective(target, examples, "train.selector_weight=0.25")(pack(examples, np.arange(19), 4, CPU, 0))
    assert figures["selector_loss"] > 0
    torch.testing.assert_close(figures["loss"], figures["token_loss"] + 0.25 * figures["selector_loss"])


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_the_feature_loss_is_of_the_features_that_chose_each_label(folder, kind):
    target = load_target(folder, "cpu")
    examples = examples_of(target, [9, 12], fp8=True)
    sizes = ["drafter.block_size=4", "drafter.layers=3", "drafter.target_layer_ids=[0,2]"]
    objective = random_objective(target, examples, *sizes, "train.feature_loss=0.5", kind=kind)
    model, outputs = objective.drafter, []
    for layer in model.layers:
        layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(sum(output)))
    batch = pack(examples, np.arange(19), 4, CPU, pad_to=0)
    figures = objective(batch)

    distances, blocks = [], [(e, anchor) for e in examples for anchor in range(e.prompt_length, len(e.features))]
    for head, states in zip(objective.feature_loss.heads, (outputs[2], outputs[0]), strict=True):
        for block, (example, anchor) in zip(states.unflatten(0, (19, -1))[:, -3:], blocks, strict=True):
            features = example.features.float() * example.scales * objective.setup.channel_scales
            for state, wanted in zip(block, features[anchor:], strict=False):  # a response's end has no features
                predicted = head(state / state.square().mean().sqrt()).view_as(wanted)
                distances += [1 - a @ b / (a.norm() * b.norm()) for a, b in zip(predicted, wanted, strict=True)]
    torch.testing.assert_close(figures["feature_loss"], torch.stack(distances).mean())
    torch.testing.assert_close(figures["loss"], objective.method.loss(model, batch)["loss"] + figures["feature_loss"])
    (reaching,) = torch.autograd.grad(figures["feature_loss"], model.layers[0].mlp.down_proj.weight)
    assert reaching.abs().sum() > 0
    without = random_objective(target, examples, *sizes, kind=kind)
    assert objective.checkpoint(torch.float32).tensors.keys() == without.checkpoint(torch.float32).tensors.keys()


@pytest.mark.parametrize(("offered", "anchors"), [(100, 7), (64, 64), (5, 12), (1, 3)])
def test_even_anchors_are_evenly_spaced_and_favour_no_place(offered, anchors):
    random = np.random.default_rng(0)
    picks = np.stack([pick_anchors(offered, anchors, True, random) for _ in range(4000)])
    assert set(np.diff(picks).flat) <= {offered // anchors, -(-offered // anchors)}
    assert np.bincount(picks.flat) / 4000 == pytest.approx([anchors / offered] * offered, rel=0.2)


def test_recomputed_layers_keep_less_and_give_the_same_gradients(folder):
    target = load_target(folder, "cpu")
    examples = examples_of(target, [9, 12])
    objective, batch = random_objective(target, examples), pack(examples, np.arange(19), 4, CPU, pad_to=0)

    def kept_and_gradients():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            loss = objective(batch)["loss"]
        return sum(sizes), torch.autograd.grad(loss, list(objective.parameters()))

    plain = kept_and_gradients()
    objective.recompute_parts()
    recomputed = kept_and_gradients()
    assert recomputed[0] < plain[0] / 2
    torch.testing.assert_close(recomputed[1], plain[1])


def test_four_accumulated_batches_equal_one_of_all_four_whatever_their_lengths(folder):
    target = load_target(folder, "cpu")
    examples = examples_of(target, [2, 3, 30, 5])
    keys = "train.accumulation=4", "train.anchors=6", "train.clip=1e9", "train.sample_after=0"
    objective = random_objective(target, examples, *keys)
    trainer, parameters = (
        Trainer(objective, objective.setup.settings, held(examples), 0, Ranks()),
        list(objective.parameters()),
    )
    picks = [np.array(each) for each in ([0], [0, 1], [0, 3, 9, 20, 28], [2, 3])]
    trainer.lanes = {lane: iter([pack([examples[lane]], picks[lane], 4, CPU, 0)]) for lane in range(4)}
    together = np.concatenate([each + before for each, before in zip(picks, [0, 1, 3, 32])])
    loss = objective(pack(examples, together, 4, CPU, 0))["loss"]
    expected, accumulated = torch.autograd.grad(loss, parameters), []
    trainer.update.optimizers[0].register_step_pre_hook(lambda *_: accumulated.extend(p.grad for p in parameters))
    torch.testing.assert_close(trainer.take_step()["loss"], loss.detach())
    torch.testing.assert_close(tuple(accumulated), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["train.feature_loss=8", "train.fp8_features=true"],
        ["train.loss=kl", "train.codebooks=free", "train.activation_checkpointing=true"],
    ],
)
def test_captured_steps_follow_plain_ones(folder, overrides):
    target = load_target(folder, "cuda", "float32")
    examples, curves = held(examples_of(target, [200, 90, 150], "train.fp8_features=true" in overrides)), []
    for compiled in (False, True):
        sizes = ["train.steps=12", "train.tokens=512", "train.anchors=50"]
        settings = settings_of(*SMALL, *sizes, *overrides, f"train.compile={compiled}")
        torch.manual_seed(0)
        trainer = Trainer(objective_of(target, examples, settings), settings.train, examples, 0, Ranks())
        curves.append([float(trainer.take_step()["token_loss"]) for _ in range(12)])
    plain, captured = curves
    assert captured == pytest.approx(plain, rel=0.01) and plain[-1] < plain[0]


@pytest.mark.gpu
def test_captured_steps_resume_with_the_same_dropout(folder):
    target = load_target(folder, "cuda", "float32")
    examples = held(examples_of(target, [200, 90, 150]))
    settings = settings_of(
        *SMALL, "train.steps=12", "train.tokens=512", "train.anchors=50", "train.feature_dropout=0.5"
    )

    def new_trainer(resumed=None):
        torch.manual_seed(0)
        return Trainer(
            objective_of(target, examples, settings),
            settings.train,
            examples,
            0,
            Ranks(),
            resumed,
        )

    first = new_trainer()
    for _ in range(6):
        first.take_step()
    second = new_trainer(TrainingState(6, 0.0, first.update.state(True)))
    alone, resumed = ([float(trainer.take_step()["loss"]) for _ in range(6)] for trainer in (first, second))
    assert resumed == pytest.approx(alone, rel=1e-4)
