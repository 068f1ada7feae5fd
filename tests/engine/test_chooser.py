"""The automatic choice against simulated costs and acceptance, with each result read a step late."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from specdec.engine.automatic import affordable, kept_by_draft
from specdec.engine.chooser import Chooser, Relative
from specdec.engine.drafts import CHAIN, NO_DRAFT, width_of

BLOCK, DRAFTS = 16, [NO_DRAFT, 8, CHAIN, 16, 32, 64]
MISSES = {8: 0.8, CHAIN: 1.0, 16: 0.75, 32: 0.55, 64: 0.45}  # against the chain's
DRAFTERS = {"useless": 1.0, "poor": 0.75, "fair": 0.35, "good": 0.07}  # the chance that a draft of the chain is wrong
# The time of a step's fixed part, of drafting, of a row's context, and of a token.
CARDS = {"small model": (1, 0.5, 0.015, 0.002), "large model": (1, 0.2, 0.004, 0.006), "CPU": (1, 0.3, 0.02, 0.08)}


def seconds(card, rows, draft, step):
    fixed, drafting, context, token = CARDS[card]
    drafts, context = draft != NO_DRAFT, context * rows * (1 + step / 300)
    return fixed + drafts * (drafting + context) + 0.05 * (draft > 1) + context + token * rows * width_of(draft, BLOCK)


def kept(draft, miss, luck):
    """The mean tokens a row. The same luck [rows, BLOCK - 1] holds for every draft, as the same text would."""
    if draft == NO_DRAFT or miss == 1:
        return 1
    return 1 + (luck[:, : width_of(draft, BLOCK) - 1] > miss * MISSES[draft]).cumprod(axis=1).sum() / len(luck)


def simulate(card, schedule, seed=0, slow_steps=()):
    """The automatic choice's tokens a second, each fixed choice's, and what was chosen. A step is (rows, miss)."""
    chooser, random, unread, choices = Chooser(DRAFTS, BLOCK), np.random.default_rng(seed), None, []
    tokens, time = Counter(), Counter()
    for step, (rows, miss) in enumerate(schedule):
        choices.append(draft := chooser.choose(rows, affordable(DRAFTS, rows, BLOCK)))
        if unread:
            chooser.record(*unread)
        luck = random.random((rows, BLOCK - 1))
        means = {other: kept(other, miss, luck) for other in DRAFTS}
        for name, other in [("auto", draft), *zip(DRAFTS, DRAFTS)]:
            tokens[name] += rows * means[other]
            time[name] += seconds(card, rows, other, step)
        told = {d: means[d] for d in DRAFTS[1:] if d == draft or 1 < d < draft or (d == CHAIN and draft >= BLOCK)}
        measured = seconds(card, rows, draft, step) * random.uniform(0.97, 1.03) * (20 if step in slow_steps else 1)
        unread = rows, draft, measured, told
    rates = {name: tokens[name] / time[name] for name in tokens}
    return rates.pop("auto"), rates, choices


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("card", ["small model", "large model"])
def test_a_short_run_is_near_the_best_and_never_far_under_plain_decoding(card, drafter):
    for rows in (1, 4, 32, 128):
        auto, fixed, _ = simulate(card, [(rows, DRAFTERS[drafter])] * 300, seed=rows)
        assert auto > 0.9 * max(fixed.values()) and auto > 0.95 * fixed[NO_DRAFT], rows


def test_it_follows_the_load():
    _, _, choices = simulate("large model", [(1, 0.75)] * 150 + [(128, 0.75)] * 150 + [(1, 0.75)] * 150)
    usual = [Counter(choices[start : start + 150]).most_common(1)[0][0] for start in (0, 150, 300)]
    assert usual[0] > 1 and usual[1] == NO_DRAFT and usual[2] > 1


def test_it_follows_acceptance_down_and_up_again():
    _, _, choices = simulate("small model", [(4, 0.07)] * 100 + [(4, 1.0)] * 200 + [(4, 0.07)] * 300)
    plain = [choices[start : start + 100].count(NO_DRAFT) for start in (0, 200, 500)]
    assert plain[0] < 5 and plain[1] > 95 and plain[2] < 5


@pytest.mark.parametrize("slow_step", range(0, 12, 3))
def test_one_slow_measurement_is_forgotten(slow_step):
    auto, fixed, _ = simulate("small model", [(1, 0.35)] * 2000, slow_steps=[slow_step])
    assert auto > 0.85 * max(fixed.values())


def test_figures_stay_true_however_far_their_level_drifts():
    figures, random = Relative(), Random(0)
    for _ in range(120_000):  # noisy figures of drafts that take turns pull the level one way
        figures.fade(0.75)
        figures.add({random.choice([CHAIN, 32]): 32.0 if random.random() < 0.1 else 1.0}, 1, 0.75)
    assert 0.01 < figures[CHAIN] < 1000


def test_drafting_resumes_at_a_batch_size_that_was_reached_without_it():
    _, _, choices = simulate("small model", [(64, 1.0)] * 400 + [(32, 1.0)] * 100 + [(32, 0.07)] * 400)
    assert choices[300:500].count(NO_DRAFT) > 190 and choices[800:].count(NO_DRAFT) < 5


@pytest.mark.parametrize("rows", [1, 8, 32, 128])
def test_responses_that_begin_easily_do_not_flatter_the_first_draft_tried(rows):
    schedule = [(rows, miss) for miss in [0.02] * 4 + [0.35] * 296]
    for seed in range(4):
        auto, fixed, _ = simulate("small model", schedule, seed)
        assert auto > 0.93 * max(fixed.values()), seed


def test_a_tree_as_wide_as_the_chain_is_affordable_at_any_batch_size():
    assert affordable(DRAFTS, 32, BLOCK) == DRAFTS
    assert affordable(DRAFTS, 64, BLOCK) == DRAFTS[:-1]
    assert affordable(DRAFTS, 512, BLOCK) == [NO_DRAFT, 8, CHAIN, 16]


def test_a_trees_result_tells_of_smaller_trees_and_of_a_chain_that_is_no_wider():
    def row(nodes, chain):
        return [len(nodes), sum(1 << node for node in nodes), chain]

    rows = [row([0, 1, 5, 9], 2), row([0, 1], 3), [0, 1, 1]]  # the second chain outlasts its tree; the last has ended
    assert kept_by_draft(rows, 16, DRAFTS, BLOCK) == {16: 3, 8: 2.5, CHAIN: 2.5}
    assert kept_by_draft(rows, 16, DRAFTS, 32) == {16: 3, 8: 2.5}
