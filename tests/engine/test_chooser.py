"""The automatic choice on simulated devices, with simulated acceptance. On a GPU each result is read a step late."""

from collections import Counter
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from specdec.engine.automatic import Automatic, TreePath
from specdec.engine.drafts import CHAIN, NO_DRAFT, tree_of
from specdec.engine.launchers import Launcher
from specdec.engine.runner import Step
from specdec.sampling.sampler import Mode

BLOCK, PADDING = 16, -1
TREES = [tree_of(nodes) for nodes in (8, 16, 32, 64)]
DRAFTS = [NO_DRAFT, TREES[0], CHAIN, *TREES[1:]]
MISSES = {CHAIN: 1.0} | dict(zip(TREES, [0.8, 0.75, 0.55, 0.45]))  # against the chain's
DRAFTERS = {"useless": 1.0, "poor": 0.75, "fair": 0.35, "good": 0.07}  # the chance that a draft of the chain is wrong
# The milliseconds of a step's fixed part, of drafting, of a row's context, and of a token.
DEVICES = {
    "small model": (1, 0.5, 0.015, 0.002),
    "large model": (3, 0.6, 0.012, 0.018),
    "CPU": (60, 10, 1.5, 2.5),
}


def seconds(device, rows, draft, step):
    fixed, drafting, context, token = DEVICES[device]
    drafts, context = draft != NO_DRAFT, context * rows * (1 + step / 300)
    growing = 0.05 * fixed * (draft.kind == "tree")
    return (fixed + drafts * (drafting + context) + growing + context + token * rows * draft.width(BLOCK)) / 1e3


def kept(draft, misses, luck):
    """The tokens of each row. The same luck [rows, BLOCK - 1] holds for every draft, as the same text would."""
    if draft == NO_DRAFT:
        return np.ones(len(luck), dtype=np.int64)
    chances = np.where(misses < 0.8, misses * MISSES[draft], 1 - (1 - misses) / MISSES[draft])
    return 1 + (luck[:, : draft.width(BLOCK) - 1] > chances[:, None]).cumprod(axis=1).sum(axis=1)


class Simulated(Launcher):
    """Its clock runs by `seconds`, and by `capture` for each first use of a bucket and a draft."""

    def __init__(self, device, schedule, seed=0, slow_steps=(), capture=0.0):
        backlog = SimpleNamespace(size=BLOCK, begin=lambda: None)
        state = SimpleNamespace(device=torch.device("cpu"), padding_slot=PADDING)
        drafter = SimpleNamespace(block_size=BLOCK, lacks_scores=False)
        super().__init__(SimpleNamespace(backlog=backlog, state=state, drafter=drafter, checked=drafter), 128)
        self.device, self.pads, self.capture, self.slow_steps = device, device != "CPU", capture, slow_steps
        self.clock, self.disturbed, self.rows_done, self.tokens, self.choices, self.captured = 0.0, 0.0, 0, 0, [], set()

        self.random, misses = Random(seed), np.array([miss for rows, miss in schedule for _ in range(rows)])
        luck = np.random.default_rng(seed).random((len(misses), BLOCK - 1))
        self.kept, self.paths = {draft: kept(draft, misses, luck) for draft in DRAFTS}, {}
        nodes, first, before = 0, 0, 0
        for tree in TREES:  # what a tree keeps beyond a smaller one is in its further nodes
            nodes, first, before = nodes | (1 << self.kept[tree] - before) - 1 << first, tree.nodes, self.kept[tree]
            self.paths[tree] = np.stack([nodes, np.minimum(self.kept[CHAIN], before + 1)], axis=1)

        sizes = np.array([self.bucket(rows) if self.pads else rows for rows, _ in schedule])
        captures = capture * len({self.bucket(rows) for rows, _ in schedule})
        time = {draft: seconds(device, sizes, draft, np.arange(len(sizes))).sum() + captures for draft in DRAFTS}
        self.fixed = {draft: self.kept[draft].sum() / time[draft] for draft in DRAFTS}

    @property
    def auto(self):
        return self.tokens / (self.clock - self.disturbed)

    def is_warm(self, rows, mode, draft):
        return not self.capture or (self.bucket(rows), draft) in self.captured

    def catch_up(self, slots):
        self.clock += DEVICES[self.device][1] / 5e3

    def __call__(self, slots, mode, draft):
        self.clock += 0 if self.is_warm(len(slots), mode, draft) else self.capture
        self.captured.add((self.bucket(len(slots)), draft))
        cost = seconds(self.device, len(slots), draft, len(self.choices)) * self.random.uniform(0.97, 1.03)
        extra = 19 * cost * (len(self.choices) in self.slow_steps)
        self.clock, self.disturbed = self.clock + cost + extra, self.disturbed + extra
        self.choices.append(draft)
        rows = slice(self.rows_done, self.rows_done + len(slots) - slots.count(PADDING))
        self.rows_done, tokens = rows.stop, self.kept[draft][rows].tolist()
        self.tokens += sum(tokens)
        result = torch.from_numpy(np.array(tokens + [0] * slots.count(PADDING))[:, None])
        return Step(result, 0, torch.from_numpy(self.paths[draft][rows]) if draft.kind == "tree" else None)


@pytest.fixture
def simulate(monkeypatch):
    def simulate(device, schedule, *options, **named):
        """A step of the schedule is (rows, miss). Gives the tokens a second of `auto`, and of each `fixed` draft."""
        launch, unread = Simulated(device, schedule, *options, **named), []
        monkeypatch.setattr("specdec.engine.automatic.perf_counter", lambda: launch.clock)
        automatic = Automatic(launch, DRAFTS)
        for rows, _ in schedule:
            unread.append(automatic([SimpleNamespace(slot=0)] * rows, Mode(), paused=[]))
            if len(unread) > launch.pads:
                unread.pop(0).wait()
        return launch

    return simulate


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("device", DEVICES)
def test_a_short_run_is_near_the_best_and_never_far_under_plain_decoding(simulate, device, drafter):
    for rows in (1, 4, 32, 128):
        run = simulate(device, [(rows, DRAFTERS[drafter])] * 300, seed=rows)
        assert run.auto > 0.9 * max(run.fixed.values()) and run.auto > 0.95 * run.fixed[NO_DRAFT], rows


def draining(rows, steps, miss):
    """Two batches of requests, which start in three steps and end one by one."""
    ending = np.linspace(rows, 1, steps // 4, dtype=int).tolist()
    sizes = [rows // 3, 2 * rows // 3, *[rows] * (steps * 3 // 4), *ending]
    return [(size, miss) for size in sizes]


def test_a_drafter_off_its_workload_costs_a_short_job_on_a_cpu_few_steps(simulate):
    run = simulate("CPU", draining(32, 160, 0.9))
    assert run.auto > 0.95 * run.fixed[NO_DRAFT] and run.choices.count(NO_DRAFT) >= len(run.choices) - 5


def test_a_drafter_off_its_workload_costs_a_short_job_on_a_gpu_one_capture(simulate):
    run = simulate("small model", draining(32, 500, 0.9)[2:], capture=0.15)
    assert run.auto > run.fixed[NO_DRAFT]
    assert {(bucket, draft) for bucket, draft in run.captured if draft != NO_DRAFT} == {(32, CHAIN)}


def test_a_long_job_pays_for_the_graphs_that_it_gains_by(simulate):
    run = simulate("small model", [(4, 0.35)] * 20 + [(1, 0.35)] * 3000, capture=0.02)
    assert run.auto > 0.85 * max(run.fixed.values()) > run.fixed[CHAIN]
    assert (1, Counter(run.choices[-1000:]).most_common(1)[0][0]) in {(1, TREES[2]), (1, TREES[3])} & run.captured


def test_it_follows_the_load(simulate):
    choices = simulate("large model", [(1, 0.75)] * 150 + [(128, 0.75)] * 150 + [(1, 0.75)] * 150).choices
    usual = [Counter(choices[start : start + 150]).most_common(1)[0][0] for start in (0, 150, 300)]
    assert [draft.kind for draft in usual] == ["tree", "none", "tree"]


def test_it_follows_acceptance_down_and_up_again(simulate):
    choices = simulate("small model", [(4, 0.07)] * 100 + [(4, 1.0)] * 200 + [(4, 0.07)] * 300).choices
    plain = [choices[start : start + 100].count(NO_DRAFT) for start in (0, 200, 500)]
    assert plain[0] < 5 and plain[1] > 95 and plain[2] < 5


@pytest.mark.parametrize("slow_step", range(0, 12, 2))
def test_one_slow_measurement_is_forgotten(simulate, slow_step):
    run = simulate("small model", [(1, 0.35)] * 2000, slow_steps=[slow_step])
    assert run.auto > 0.85 * max(run.fixed.values())


def test_drafting_resumes_at_a_batch_size_that_was_reached_without_it(simulate):
    choices = simulate("small model", [(64, 1.0)] * 400 + [(32, 1.0)] * 100 + [(32, 0.07)] * 400).choices
    assert choices[300:500].count(NO_DRAFT) > 190 and choices[800:].count(NO_DRAFT) < 5


@pytest.mark.parametrize("rows", [1, 8, 32, 128])
def test_responses_that_begin_easily_do_not_flatter_the_first_draft_tried(simulate, rows):
    for seed in range(4):
        run = simulate("small model", [(rows, miss) for miss in [0.02] * 4 + [0.35] * 296], seed)
        assert run.auto > 0.93 * max(run.fixed.values()), seed


def test_a_tree_as_wide_as_the_chain_is_affordable_at_any_batch_size():
    drafts_for = Automatic(Simulated("CPU", [(1, 0.5)]), DRAFTS).drafts_for
    assert (drafts_for(32), drafts_for(64), drafts_for(512)) == (DRAFTS, DRAFTS[:-1], DRAFTS[:-2])


def test_a_trees_path_shows_what_smaller_trees_and_the_chain_would_have_kept():
    nodes = sum(1 << node for node in (0, 1, 5, 9))
    path, ended = TreePath(4, nodes, chain_kept=2), TreePath(2, nodes, chain_kept=5)
    assert (path.tokens(16), path.tokens(8), path.chain_tokens(3.5)) == (4, 3, 2)
    assert (ended.tokens(16), ended.tokens(8), ended.chain_tokens(3.5)) == (2, 2, 2)
    outlasted = TreePath(2, 1 - 2**63, chain_kept=3)  # the last node is the sign of an int64
    assert (outlasted.tokens(64), outlasted.tokens(32), outlasted.chain_tokens(3.5)) == (2, 1, 5.5)
