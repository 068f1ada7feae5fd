"""Regeneration with a drafter, and with its loops kept."""

import json

import pytest
import torch
from composing import settings_of
from tiny import save_target
from transformers import AutoModelForCausalLM

from specdec import Drafter, Proposal, SamplingParams
from specdec.data.encoding import encode_samples
from specdec.data.samples import TextSample
from specdec.engine.settings import EngineSettings
from specdec.jobs.examples import answer_prompts, response_file
from specdec.jobs.training_job import TrainingJob
from specdec.targets.target import load_target
from specdec.training import regenerate as regeneration

SAMPLES = [TextSample.from_prompt([3 + n] * (2 + 5 * n), f"p{n}") for n in range(5)]


class Knowing(Drafter):
    """It knows the sequences, and gets every seventh token wrong. It notes the features of each first token."""

    block_size, feature_layers = 5, (2, 1)

    def __init__(self, sequences):
        self.sequences, self.steps, self.first = {tokens[0]: tokens + [0] * 5 for tokens in sequences}, 0, {}

    def observe(self, batch, tokens, features):
        self.first |= {int(tokens[at]): features[at].clone() for at in (batch.indices == 0).nonzero()[:, 0]}

    def propose(self, request):
        self.steps += 1
        rows = zip(request.tokens[request.batch.slots, 0].tolist(), request.batch.starts.tolist())
        guesses = [[self.sequences[first][at] * (at % 7 > 0) for at in range(a + 1, a + 5)] for first, a in rows]
        return Proposal(torch.tensor(guesses))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return load_target(save_target(tmp_path_factory.mktemp("target")), "cpu")


@pytest.fixture(scope="module")
def states_of(target):
    model = AutoModelForCausalLM.from_pretrained(target.config.folder)

    def states(example, layers):
        hidden = model(torch.tensor(example.tokens[None, :-1]), output_hidden_states=True).hidden_states
        return torch.stack([hidden[layer + 1][0] for layer in layers], 1)

    return states


def answer(target, temperature=0.0, overlap=False, draft="chain", **options):
    engine, kept = EngineSettings(max_batch=2, prefill_tokens=16, page_size=16, overlap=overlap, draft=draft), []
    params = SamplingParams(30, temperature=temperature, seed=0, ignore_eos=True)
    prompts = encode_samples(SAMPLES, target.frontend, 512)
    examples = regeneration.regenerate(target, engine, prompts, 5, params, {}, kept.append, [0, 2], **options)
    return examples, {response.id: response for response in kept}


@pytest.mark.parametrize(("temperature", "overlap", "draft"), [(0.0, False, "auto"), (1.0, True, "chain")])
def test_a_drafter_changes_neither_responses_nor_features(target, states_of, temperature, overlap, draft):
    plain, responses = answer(target, temperature)
    drafter = Knowing([example.tokens.tolist() for example in plain.values()])
    drafted, same = answer(target, temperature, overlap, draft, drafter=drafter)
    assert same == responses and drafted.keys() == plain.keys() and 0 < drafter.steps < 45  # plain decoding takes 87
    for example in drafted.values():
        torch.testing.assert_close(example.features, states_of(example, [0, 2]), atol=1e-4, rtol=0)
        seen = drafter.first[example.tokens[0]]
        torch.testing.assert_close(seen, states_of(example, [2, 1])[0].flatten(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("drafts", [False, True])
def test_a_stopped_loop_keeps_its_own_features_though_its_cache_goes_to_the_next(
    target, states_of, monkeypatch, drafts
):
    whole, _ = answer(target)
    monkeypatch.setattr(regeneration, "TOKENS_BETWEEN_LOOP_CHECKS", 12)
    monkeypatch.setattr(regeneration, "is_loop", lambda tokens, page: len(tokens) >= 12)
    drafter = Knowing([example.tokens.tolist() for example in whole.values()]) if drafts else None
    examples, responses = answer(target, overlap=True, drafter=drafter, keep_loops=True)
    assert len(examples) == 5 and {response.finish_reason for response in responses.values()} == {"loop"}
    for id, example in examples.items():
        assert 12 <= len(responses[id].token_ids) <= (16 if drafts else 12)
        assert example.tokens.tolist() == whole[id].tokens[: len(example.tokens)].tolist()
        torch.testing.assert_close(example.features, states_of(example, [0, 2]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("method", "device"), [("eagle3", "cpu"), ("dspark", "cpu"), pytest.param("dflash2", "cuda", marks=pytest.mark.gpu)]
)
def test_a_drafter_that_is_trained_on_the_way_leaves_the_same_examples(target, states_of, tmp_path, method, device):
    rows = (json.dumps({"prompt": [3 + n] * (2 + 5 * n)}) for n in range(7))
    (tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    keys = [f"target.path={target.config.folder}", f"data.path={tmp_path}/prompts.jsonl", f"out={tmp_path}"]
    keys += [f"drafter={method}", f"device={device}", "data.held_out=1", "sampling.max_tokens=20"]
    keys += ["train.dtype=float32", "train.compile=false", "train.anchors=32", "train.learning_rate=1e-2"]
    keys += ["regenerate.draft_after=3", "regenerate.drafter_steps=5", "regenerate.max_batch=2"]
    job = TrainingJob(settings_of(*keys, "drafter.target_layer_ids=[0,1,2]"))
    examples = answer_prompts(job, response_file(job), [0, 1, 2])[1]
    model = AutoModelForCausalLM.from_pretrained(target.config.folder)
    assert len(examples) == 6
    for example in examples.values():
        greedy = model(torch.tensor(example.tokens[None, :-1])).logits[0].argmax(-1)
        assert greedy[example.prompt_length - 1 :].tolist() == example.tokens[example.prompt_length :].tolist()
        torch.testing.assert_close(example.features.cpu(), states_of(example, [0, 1, 2]), atol=1e-3, rtol=0)
