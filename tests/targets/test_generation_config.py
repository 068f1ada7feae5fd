"""A checkpoint's generation config: named when it is ignored, and when applied equal to transformers' generate."""

import json
import shutil
from copy import deepcopy
from dataclasses import asdict, replace
from random import Random

import pytest
import torch
import yaml
from tiny import BranchingDrafter, ScriptedDrafter, save_target
from transformers import AutoModelForCausalLM

from specdec import Engine, SamplingParams, SpecdecError
from specdec.sampling.rules import RuleTables
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend

PROMPTS = [Random(n).choices(range(64), k=n) for n in (1, 6, 19)]
PARAMS = SamplingParams(max_tokens=12)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), num_hidden_layers=1)


@pytest.fixture
def configured(tmp_path, original):
    def configured(**settings):
        shutil.copytree(original, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return tmp_path

    return configured


def engine_of(folder, drafter=None, device="cpu", choice="apply", **settings):
    return Engine.from_pretrained(folder, drafter, device, "float32", 4, 64, generation_config=choice, **settings)


def ours(engine, params=PARAMS):
    return [output.token_ids for output in engine.generate(PROMPTS, params)]


def theirs(folder, **arguments):
    model = AutoModelForCausalLM.from_pretrained(folder)
    prompts = [torch.tensor([prompt]) for prompt in PROMPTS]
    options = {"max_new_tokens": PARAMS.max_tokens} | arguments
    return [model.generate(ids, attention_mask=ids >= 0, **options)[0, ids.shape[1] :].tolist() for ids in prompts]


@pytest.fixture(scope="module")
def plain(original):
    return theirs(original)


# Each is made from the plain outputs, so that it changes them.
SETTINGS = {
    "penalty": lambda a, b, c: {"repetition_penalty": 1.6},
    "suppressed": lambda a, b, c: {"suppress_tokens": [a[0], b[3], 999], "begin_suppress_tokens": [b[0], c[0]]},
    "new tokens": lambda a, b, c: {"eos_token_id": [b[2], c[1]], "min_new_tokens": 3, "min_length": 30},
    "length": lambda a, b, c: {"eos_token_id": [b[2], c[1]], "min_length": 12},
    "words": lambda a, b, c: {
        "eos_token_id": a[9],
        "bad_words_ids": [[a[9]], b[2:4], c[3:6], [*PROMPTS[1][-2:], b[0]]],
    },
    "biases": lambda a, b, c: {
        "sequence_bias": [[[7], 2.0], [[7, 9], 9.0], [[7, 9, 7], -9.0]],
        "repetition_penalty": 2.0,
    },
    "unigrams": lambda a, b, c: {"no_repeat_ngram_size": 1},
    "trigrams": lambda a, b, c: {"no_repeat_ngram_size": 3, "sequence_bias": [[[7], 3.0], [[9], 3.0]]},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_applied_it_gives_what_generate_does_with_chains_and_trees(configured, plain, name):
    folder = configured(**SETTINGS[name](*plain))
    engine, expected = engine_of(folder), theirs(folder)
    answers = engine.generate(PROMPTS, PARAMS)
    assert [answer.token_ids for answer in answers] == expected != ours(engine_of(folder, choice="ignore"))
    assert ours(engine_of(folder, ScriptedDrafter(answers, [3, 1, 0]), draft="chain")) == expected
    assert ours(engine_of(folder, BranchingDrafter(answers), draft="tree", tree_nodes=12)) == expected

    if "repetition_penalty" not in engine.target.frontend.generation.defaults:
        sequence, first = PROMPTS[1] + expected[1], len(PROMPTS[1])
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([sequence])).logits[0, first - 1 : -1]
        tables = RuleTables(engine.target.frontend.generation.rules, 64, logits.device)
        assert tables.along(logits.detach(), sequence, first, first).argmax(dim=1).tolist() == expected[1]


@pytest.mark.gpu
def test_applied_it_gives_the_same_in_cuda_graphs(configured, plain):
    names = ("penalty", "suppressed", "words", "trigrams", "new tokens")
    folder = configured(**{key: value for name in names for key, value in SETTINGS[name](*plain).items()})
    answers, expected = engine_of(folder).generate(PROMPTS, PARAMS), theirs(folder)
    sampled = replace(PARAMS, temperature=1.0, top_k=8, top_p=0.9, seed=0)
    for drafter, draft in ((ScriptedDrafter(answers, [3, 1, 0]), "chain"), (BranchingDrafter(answers), "tree")):
        engine = engine_of(folder, drafter, "cuda", draft=draft, graphs=True)
        assert ours(engine) == expected
        assert ours(engine, sampled) == ours(engine_of(folder), sampled)


def test_what_the_caller_sets_wins_even_at_our_default(configured, plain):
    folder = configured(repetition_penalty=1.6, max_new_tokens=5, do_sample=True, temperature=3.0, top_p=0.9)
    engine = engine_of(folder)
    assert ours(engine, SamplingParams(12, temperature=0.0, repetition_penalty=1.0)) == plain
    greedy = SamplingParams(temperature=0.0, seed=0).for_request(1)
    assert ours(engine, greedy) == theirs(folder, do_sample=False, max_new_tokens=5)
    spelled_out = SamplingParams(5, temperature=3.0, top_p=0.9, top_k=50, repetition_penalty=1.6, seed=1)
    assert engine.target.frontend.generation.fill(SamplingParams(seed=1)) == spelled_out
    assert engine.target.frontend.generation.fill(deepcopy(SamplingParams(seed=1))) == spelled_out
    assert yaml.safe_load(yaml.safe_dump(vars(SamplingParams()))) == asdict(SamplingParams())


def test_ignored_it_is_named_in_one_line(configured, plain, caplog):
    idle = {"temperature": 0.6, "num_beams": 1, "bad_words_ids": [], "use_cache": False}
    folder = configured(repetition_penalty=1.6, suppress_tokens=[plain[0][0]], guidance_scale=2, **idle)
    assert ours(Engine.from_pretrained(folder, device="cpu")) == plain
    [line] = [
        record.getMessage() for record in caplog.records if record.name.startswith("specdec") and record.levelno > 20
    ]
    assert f": repetition_penalty=1.6, suppress_tokens=[{plain[0][0]}], guidance_scale=2. " in line
    assert "target.generation_config=apply" in line


def test_without_the_file_the_settings_are_those_in_config_json(configured):
    folder = configured()
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text()) | {"repetition_penalty": 1.6}
    (folder / "config.json").write_text(json.dumps(config))
    assert ours(engine_of(folder)) == theirs(folder) != ours(engine_of(folder, choice="ignore"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_beams": 4, "forced_eos_token_id": 0}, "sets num_beams and forced_eos_token_id"),
        ({"do_sample": True, "typical_p": 0.5}, "sets typical_p"),
        ({"repetition_penalty": "high"}, "faulty generation config: repetition_penalty"),
        ({"bad_words_ids": [3]}, "bad_words_ids must hold"),
        ({"sequence_bias": [[[64], 1.0]]}, "from 0 to 63"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(configured, settings, words):
    config = read_target_config(configured(**settings))
    with pytest.raises(SpecdecError, match=words):
        Frontend(config, "apply")
    assert not Frontend(config, "ignore").generation.defaults
