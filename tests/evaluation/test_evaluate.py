from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny import BranchingDrafter, ScriptedDrafter, save_target
from transformers import AutoModelForCausalLM

from specdec import Engine, SamplingParams, SpecdecError
from specdec.data.encoding import encode_samples
from specdec.data.samples import TextSample
from specdec.engine.settings import EngineSettings
from specdec.evaluation.acceptance import measure_acceptance
from specdec.evaluation.differences import Difference, Pair, find_differences, tie_bound
from specdec.evaluation.evaluate import EvaluateSettings, evaluate
from specdec.evaluation.summary import require_lossless, timing_doubt
from specdec.evaluation.timed_prompts import typical_prompts
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import load_target

PROMPTS = [[1, 2, 3], [9, 8], [5, 5, 7, 1]]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return load_target(save_target(tmp_path_factory.mktemp("target")), "cpu")


def scripted_result(target, params, drafter_class=ScriptedDrafter, hinted=0):
    """Forced acceptance: steps of 4 and 1 tokens in turn."""
    answers = Engine(target).generate(PROMPTS, SamplingParams(params.max_tokens))
    encoded = list(encode_samples([TextSample.from_prompt(p, str(p)) for p in PROMPTS], target.frontend, 512))
    for (_, prompt), answer in zip(encoded[:hinted], answers):
        prompt.hint = answer.token_ids
    settings = EvaluateSettings(3, [1, 2], 2, transformers=False)
    return evaluate(target, lambda: drafter_class(answers, [3, 0]), encoded, params, EngineSettings(), settings)


def test_acceptance_is_pooled_over_steps():
    acceptance = measure_acceptance([[4], [1, 1, 2]], block_size=4)
    assert (acceptance.length, acceptance.by_position) == (2, [0.5, 0.25, 0.25])
    assert acceptance.interval == (4 / 3, 4)


def test_a_scripted_drafter_is_measured_exactly(target):
    result = scripted_result(target, SamplingParams(11))
    assert (result["acceptance_length"], result["acceptance_by_position"]) == (2.5, [0.5] * 3)
    assert (result["prompts"], result["identical"], result["differences"]) == (3, 3, [])
    assert result["hints"] is None
    assert [(speed["batch_size"], speed["prompts"]) for speed in result["speeds"]] == [(1, 2), (2, 3)]


def test_few_prompts_do_not_make_an_evaluation_exact(target, monkeypatch):
    """Its journal has no mark of that, and may hold outputs of the usual kernels."""
    monkeypatch.setattr("specdec.engine.settings.why_inexact", lambda decoder: None)
    monkeypatch.setattr("specdec.engine.settings.why_costly", lambda target: None)
    monkeypatch.setattr("specdec.engine.settings.MOST_CHEAP_EXACT_REQUESTS", len(PROMPTS))
    assert EngineSettings(max_batch=len(PROMPTS)).is_exact(target)
    assert scripted_result(target, SamplingParams(11))["exact"] is False


def test_the_timed_prompts_are_typical_and_come_from_all_over_the_data():
    random = np.random.default_rng(0)
    lines = random.permutation(80)  # a set is shuffled, and its file is sorted by topic in tens
    names = [f"a.jsonl:{line + 1}" for line in lines]
    steps = {number: [random.integers(1, 9)] * random.integers(5, 100) for number in range(80)}
    whole = np.concatenate(list(steps.values())).mean()
    timed = typical_prompts(steps, names, 8, whole)
    assert sorted(lines[timed] // 10) == list(range(8))
    assert np.concatenate([steps[number] for number in timed]).mean() == pytest.approx(whole, rel=0.01)
    assert typical_prompts({5: [1], 2: [], 9: [3]}, names, 8, whole) == [2, 5, 9]


def test_untypical_timed_prompts_are_pointed_out(target):
    result = scripted_result(target, SamplingParams(11))
    assert timing_doubt(result) is None
    assert "2.50 tokens a step, and all 2.00" in timing_doubt(result | {"acceptance_length": 2})
    assert timing_doubt(result | {"acceptance_length": 2, "draft": "auto"}) is None


def test_hints_are_measured_apart(target):
    result = scripted_result(target, SamplingParams(11), hinted=2)
    hints = result["hints"]
    assert result["acceptance_length"] == result["speeds"][0]["acceptance_length"] == 2.5 and result["lossless"]
    assert hints["prompts"] == 2 and hints["acceptance_length"] == 30 / (3 + 3 + 4)
    assert hints["speeds"][0]["acceptance_length"] == 10 / 3


def test_sampling_is_measured_as_asked_and_checked(target):
    result = scripted_result(target, SamplingParams(11, temperature=5, seed=0))
    assert result["acceptance_length"] < 1.5 and result["identical"] == 3


def test_loops_are_reported_apart(target, monkeypatch):
    first = Engine(target).generate(PROMPTS[:1], SamplingParams(11))[0].token_ids
    monkeypatch.setattr("specdec.evaluation.evaluate.is_loop", lambda tokens, page: tokens == first and not page)
    result = scripted_result(target, SamplingParams(11))
    assert result["loops"] == 1 and [output["loop"] for output in result["outputs"]] == [True, False, False]
    assert result["speeds"][1]["prompts"] == 2


def test_a_lossy_engine_fails(target, monkeypatch):
    monkeypatch.setattr("specdec.engine.runner.isolated", lambda drafter, state: drafter)

    class Vandal(ScriptedDrafter):
        def propose(self, request):
            request.tokens[request.batch.slots, request.batch.starts] = (request.anchors + 1) % 64
            return super().propose(request)

    result = scripted_result(target, SamplingParams(11), Vandal)
    assert (result["identical"], result["lossless"]) == (0, False)
    with pytest.raises(SpecdecError, match="no near-tie"):
        require_lossless(result)


@pytest.mark.parametrize(
    "dtype, gap, words, advises",
    [
        ("bfloat16", 0.85504, "gap 0.855 is no near-tie: the bound is 0.5", True),
        ("bfloat16", 9.0, "gap 9 is no near-tie", False),
        ("float32", 0.85504, "gap 0.855 is no near-tie", False),
        ("bfloat16", None, "cannot write that token", False),
    ],
)
def test_a_wider_gap_fails_and_points_to_exact_mode_only_where_rounding_may_explain_it(dtype, gap, words, advises):
    found = asdict(Difference("a.pdf:99", 32, 243, 6550, 3534, gap, 0.5))
    with pytest.raises(SpecdecError, match=words) as error:
        require_lossless({"differences": [found], "dtype": dtype})
    assert ("engine.exact=true" in str(error.value)) == advises


def test_the_gap_is_that_of_transformers_logits(target):
    logits = AutoModelForCausalLM.from_pretrained(target.config.folder)(torch.tensor([[1, 2, 7]])).logits[0, -1]
    prompt = EncodedPrompt([1, 2])
    pairs = [
        Pair("same", 1, prompt, [7], [7]),
        Pair("other", 1, prompt, [7, 3, 1], [7, 4]),
        Pair("cut", 1, prompt, [7, 3], [7]),
    ]
    other, cut = find_differences(target, EngineSettings(), pairs)
    assert (other.index, other.logit_gap) == (1, pytest.approx((logits[3] - logits[4]).abs().item(), abs=1e-4))
    assert (cut.speculative_token, cut.near_tie) == (None, False)


def test_a_gap_past_the_bound_in_16_bits_is_judged_by_float32s_logits(target, monkeypatch):
    logits = AutoModelForCausalLM.from_pretrained(target.config.folder)(torch.tensor([[1, 2, 7]])).logits[0, -1]
    best, second, worst = logits.argsort(descending=True)[[0, 1, -1]].tolist()
    narrow = load_target(target.config.folder, "cpu", "bfloat16")
    narrow.decoder.norm.weight.mul_(4)  # stands for a pass whose rounding widens every gap
    gap = (logits[best] - logits[second]).item()
    monkeypatch.setattr("specdec.evaluation.differences.tie_bound", lambda logit, dtype: 1.5 * gap)
    pairs = [Pair("", 1, EncodedPrompt([1, 2, 7]), [best], [other]) for other in (second, worst)]
    close, far = find_differences(narrow, EngineSettings(), pairs)
    assert (close.logit_gap, close.near_tie, far.near_tie) == (pytest.approx(gap, abs=1e-4), True, False)


@pytest.mark.parametrize("logit", [0.75, 1.0, 15.5, 16.0, 40.0])
def test_the_bound_is_four_bf16_steps(logit):
    value = torch.tensor(logit, dtype=torch.bfloat16)
    assert tie_bound(logit, torch.bfloat16) == 4 * float(value.nextafter(value * 2) - value)


@pytest.mark.parametrize(("draft", "drafts"), [("tree", 63), ("auto", 7)])
def test_acceptance_is_the_trees_and_under_the_automatic_choice_the_chains(target, draft, drafts):
    params, prompt = SamplingParams(20), [1, 2, 7]
    answers = Engine(target).generate([prompt], params)
    encoded, settings = (
        [(SimpleNamespace(name="a"), target.frontend.encode(prompt))],
        EvaluateSettings(1, [1], 1, False),
    )
    chain, result = (
        evaluate(target, lambda: BranchingDrafter(answers), encoded, params, EngineSettings(draft=name), settings)
        for name in ("chain", draft)
    )
    assert (result["draft"], result["drafts_per_step"], result["identical"]) == (draft, drafts, 1)
    assert (result["acceptance_length"] > chain["acceptance_length"]) == (draft == "tree")
    assert sum(result["acceptance_by_position"]) == pytest.approx(result["acceptance_length"] - 1)
