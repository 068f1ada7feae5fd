"""Every token after a near-tie is judged too. The target's tokens 0 to 31 and 32 to 63 tie, pair by pair."""

from dataclasses import replace

import pytest
import torch
from tiny import ScriptedDrafter, save_target
from tiny_hybrid import FULL, LINEAR, chat, noise, save_hybrid
from transformers import AutoModelForCausalLM

from specdec import Engine, SamplingParams, SpecdecError
from specdec.data.samples import TextSample
from specdec.engine.settings import EngineSettings
from specdec.evaluation import evaluate as evaluation
from specdec.evaluation.differences import Pair, find_differences
from specdec.evaluation.judge import Judge
from specdec.evaluation.summary import require_lossless
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import load_target

PROMPT, SETTINGS = EncodedPrompt([1, 2, 3]), EngineSettings(max_len=64)
GREEDY = SamplingParams(12)
CONTROLS = [
    {},
    {"repetition_penalty": 1.6, "frequency_penalty": 0.3, "presence_penalty": -0.2},
    {"temperature": 1.5},
    {"temperature": 2.0, "top_k": 2},
    {"temperature": 1.0, "top_p": 0.6, "frequency_penalty": 0.5},
    {"temperature": 3.0, "min_p": 0.6},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def tied(folder, tmp_path_factory):
    model, path = AutoModelForCausalLM.from_pretrained(folder), tmp_path_factory.mktemp("tied")
    model.lm_head.weight.data[32:] = model.lm_head.weight.data[:32]
    model.save_pretrained(path)
    return load_target(path, "cpu")


def decode(target, prompt, params):
    return Engine(target, None, SETTINGS).generate([prompt], params)[0].token_ids


@pytest.fixture(scope="module")
def outputs(tied):
    """Plain decoding's, and a right one that takes the other side of the tie at token 2."""
    plain = decode(tied, PROMPT, GREEDY)
    start = [*plain[:2], plain[2] ^ 32]
    return plain, start + decode(tied, PROMPT.token_ids + start, SamplingParams(9))


def verdicts(target, plain, speculative, params=GREEDY, prompt=PROMPT, settings=SETTINGS):
    found = find_differences(target, settings, [Pair("a", 1, prompt, plain, speculative, params)])
    return [(difference.index, difference.near_tie) for difference in found]


def test_an_output_that_leaves_at_a_tie_must_go_on_as_the_target_would(tied, outputs, monkeypatch):
    monkeypatch.setattr("specdec.evaluation.differences.PLACES_AT_ONCE", 4)
    plain, other = outputs
    assert verdicts(tied, plain, other) == [(2, True)]
    assert verdicts(tied, plain, other[:3] + [0] * 9) == [(2, True), (3, False)]
    for at in range(3, 12):
        assert verdicts(tied, plain, [*other[:at], other[at] ^ 1, *other[at + 1 :]]) == [(2, True), (at, False)]


def test_it_must_also_end_where_it_should(tied, outputs):
    plain, other = outputs
    assert verdicts(tied, plain, other[:7]) == [(2, True), (7, False)]
    assert verdicts(tied, plain, other + other * 9) == [(2, True), (12, False)]
    stopping = replace(GREEDY, stop_token_ids=[other[2]])
    assert verdicts(tied, plain, other[:3], stopping) == [(2, True)]
    assert verdicts(tied, plain, other, stopping) == [(2, True), (3, False)]
    assert verdicts(tied, plain[:7], other[:7], settings=EngineSettings(max_len=10)) == [(2, True)]


@pytest.mark.parametrize("controls", CONTROLS, ids=str)
def test_the_judge_chooses_as_the_engine_does_and_faults_any_other_token(folder, controls):
    target, params = load_target(folder, "cpu"), SamplingParams(30, seed=3, **controls)
    judge, tokens = Judge(target, SETTINGS), decode(target, PROMPT, params)
    logits, bounds = judge.logits(judge.states(PROMPT, tokens)), torch.full((30,), 1e-4)
    for first in (0, 17):
        gaps, choices = judge.gaps(logits[first:], PROMPT.token_ids, tokens, params, bounds[first:])
        assert choices.tolist() == tokens[first:] and gaps.max() == 0
    for other in {*range(64)} - {tokens[-1]}:
        assert judge.gaps(logits[-1:], PROMPT.token_ids, [*tokens[:-1], other], params, bounds[-1:])[0] > 1e-4


def test_rounding_may_carry_a_token_across_the_edge_of_the_nucleus(folder):
    """Token 0 has just over top_p, or just under it, and token 1 is far behind but has the luckier draw."""
    judge, logits = Judge(load_target(folder, "cpu"), SETTINGS), torch.tensor([[0.9, 0.1]]).log()

    def gap(token, top_p, seed):
        return float(judge.gaps(logits, [1], [token], SamplingParams(1, 1, top_p, seed=seed), torch.tensor([0.1]))[0])

    lucky = next(seed for seed in range(99) if gap(0, 1, seed) > 0.5)
    assert [gap(token, top_p, lucky) for top_p in (0.897, 0.903) for token in (0, 1)] == [0] * 4
    assert gap(1, 0.8, lucky) > 0.1 and gap(0, 0.95, lucky) > 0.1


def test_in_16_bits_plain_decodings_gaps_widen_the_bound_of_later_tokens_only_and_only_so_far(folder, monkeypatch):
    target = load_target(folder, "cpu", "bfloat16")
    judge = Judge(target, SETTINGS)

    def ranking(before):
        logits, ranked = judge.logits(judge.states(PROMPT, [*before, 0]))[-1].sort(descending=True)
        return (logits[0] - logits).tolist(), ranked.tolist()

    def ties(plain, speculative, bound):
        monkeypatch.setattr("specdec.evaluation.differences.tie_bound", lambda logit, dtype: bound)
        return [tie for _, tie in verdicts(target, plain, speculative, None)]

    first_gaps, (best, second, *others) = ranking([])
    (plain_gaps, after_best), (gaps, after_second) = ranking([best]), ranking([second])
    gap, speculative = gaps[55], [second, after_second[55]]
    assert first_gaps[1] < gap / 5 and 2 * plain_gaps[45] > 1.1 * gap
    assert ties([best, after_best[0]], speculative, gap / 1.5) == [True, False]
    assert ties([best, after_best[45]], speculative, gap / 1.5) == [True]
    assert ties([best, after_best[45]], speculative, gap / 5) == [True, False]
    assert ties([best, after_best[45]], [others[17], 0], first_gaps[19] / 1.5) == [False]


def test_images_and_stop_strings_count(tmp_path, monkeypatch):
    target = load_target(save_hybrid(tmp_path, images=True, layer_types=[LINEAR, FULL]), "cpu")
    prompt, settings = target.frontend.encode(chat("One:", noise(40, 20))), EngineSettings(max_len=128)
    engine, params = Engine(target, None, settings), SamplingParams(12, temperature=1, seed=0, ignore_eos=True)
    (output,) = engine.generate([prompt], params)
    tokens, judge = output.token_ids, Judge(target, settings)
    logits = judge.logits(judge.states(prompt, tokens))
    assert judge.gaps(logits, prompt.token_ids, tokens, params, torch.zeros(12))[1].tolist() == tokens

    stopping = replace(params, stop=next(letter for letter in output.text[2:] if letter.isascii()))
    stopped = engine.generate([prompt], stopping)[0].token_ids
    monkeypatch.setattr("specdec.evaluation.differences.tie_bound", lambda logit, dtype: 99.0)
    assert verdicts(target, [0], stopped, stopping, prompt, settings) == [(0, True)]
    assert verdicts(target, [0], tokens, stopping, prompt, settings) == [(0, True), (len(stopped), False)]


@pytest.mark.parametrize("faulty", ["Speculative, batch 2", "Speculative, batch 1", "Speculative, batch 1, hinted"])
@pytest.mark.parametrize("params", [GREEDY, replace(GREEDY, temperature=0.01)], ids=["greedy", "sampled"])
def test_a_fault_in_any_run_fails_the_evaluation(tied, monkeypatch, faulty, params):
    def decode_wrongly(engine, prompts, params, label, numbers, right=evaluation.decode):
        outputs = right(engine, prompts, params, label, numbers)
        if label == faulty:
            outputs[0].token_ids[2:] = [outputs[0].token_ids[2] ^ 32] + [0] * 9
        return outputs

    monkeypatch.setattr(evaluation, "decode", decode_wrongly)
    monkeypatch.setattr("specdec.evaluation.differences.tie_bound", lambda logit, dtype: 0.2)  # past the draws' noise
    monkeypatch.setattr("secrets.randbelow", lambda _: 7)
    encoded = [(TextSample.from_prompt(ids, str(ids)), EncodedPrompt(ids, hint=[5])) for ids in ([1, 2, 3], [4])]
    answers, settings = Engine(tied).generate([PROMPT], GREEDY), evaluation.EvaluateSettings(2, [1], 2, False)
    result = evaluation.evaluate(tied, lambda: ScriptedDrafter(answers, [3]), encoded, params, SETTINGS, settings)
    assert not result["lossless"]
    with pytest.raises(SpecdecError, match="leaves plain decoding at token 3, where the logit gap"):
        require_lossless(result)


def test_an_evaluation_that_is_recalled_decodes_nothing(tied):
    encoded, kept = [(TextSample.from_prompt([1], "a"), PROMPT)], {}
    answers, settings = Engine(tied).generate([PROMPT], GREEDY), evaluation.EvaluateSettings(1, [1], 1, False)
    arguments = tied, lambda: ScriptedDrafter(answers, [3]), encoded, SamplingParams(6, 1.0), SETTINGS, settings
    first = evaluation.evaluate(*arguments, lambda name, compute: kept.setdefault(name, compute()))
    assert first["identical"] == 1 and evaluation.evaluate(*arguments, lambda name, _: kept[name]) == first


def test_an_fp8_cache_is_judged_by_its_own_logits_with_room_for_its_rounding(folder):
    target, settings = load_target(folder, "cpu"), replace(SETTINGS, cache_format="fp8")
    plain = Engine(target, None, settings).generate([PROMPT], SamplingParams(40))[0].token_ids
    judge, usual = Judge(target, settings), Judge(target, SETTINGS)
    states = judge.states(PROMPT, plain)
    logits = judge.logits(states)
    assert logits.argmax(1).tolist() == plain
    moved = (logits - usual.logits(usual.states(PROMPT, plain))).std(1).mean()
    assert float(judge.allowances(PROMPT, plain, states).mean()) == pytest.approx(8 * float(moved), rel=0.2)

    best, ranked = logits.sort(descending=True)
    at = int((best[:, 0] - best[:, 1]).argmin())
    near, far = ([*plain[:at], int(token)] for token in ranked[at, [1, 30]])
    assert verdicts(target, plain[: at + 1], near, None, settings=settings) == [(at, True)]
    assert verdicts(target, plain[: at + 1], near, None) == [(at, False)]
    assert verdicts(target, plain[: at + 1], far, None, settings=settings) == [(at, False)]
