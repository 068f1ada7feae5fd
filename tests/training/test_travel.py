"""A drafter keeps its acceptance with the full head, and when training goes on from it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from runs import curve, weights

from specdec.drafters import vocabulary
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.losses import HeadDivergence, HeadLoss
from specdec.drafters.vocabulary import Softmax
from specdec.jobs import training_job
from specdec.jobs.training_job import with_defaults
from specdec.ops.table import load_ops

BRIEF = ["train.steps=1", "data.max_train=2"]


@pytest.fixture
def few_samples(monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLED_TOKENS", 32)


def test_one_round_of_samples_adds_up_to_the_full_softmax(few_samples):
    torch.manual_seed(0)
    head, hidden, seen = torch.randn(148, 8).double(), torch.randn(5, 8).double(), list(range(3, 143, 7))
    softmax, totals = Softmax(head, seen, samples=True), []
    for step in range(4):
        softmax.sample(step)
        assert torch.equal(softmax.head, head[softmax.token_of_column])
        totals.append((hidden @ softmax.head.T + softmax.offsets).exp().sum(-1))
    torch.testing.assert_close(torch.stack(totals).mean(0), (hidden @ head.T).exp().sum(-1))


def test_offsets_move_the_losses_and_not_the_candidates():
    torch.manual_seed(0)
    hidden, teacher, head = (torch.randn(rows, 8).double() for rows in (6, 6, 20))
    labels, offsets, ops = torch.randint(20, (6,)), torch.rand(20).double() * 3, load_ops("reference")
    log_q, p = (hidden @ head.T + offsets).log_softmax(-1), (teacher @ head.T + offsets).softmax(-1)
    best = (hidden @ head.T).topk(3)
    expected = F.nll_loss(log_q, labels, reduction="none"), *best
    torch.testing.assert_close(HeadLoss.apply(hidden, head, labels, 3, ops, offsets), expected)
    expected = F.kl_div(log_q, p, reduction="none").sum(-1), *best
    torch.testing.assert_close(HeadDivergence.apply(hidden, teacher, head, labels, "kl", 3, ops, offsets)[:3], expected)


@pytest.mark.parametrize(("samples", "outscored"), [(False, True), (True, False)])
def test_tokens_outside_the_data_win_only_if_never_sampled(few_samples, samples, outscored):
    torch.manual_seed(0)
    head, labels = torch.randn(400, 64), torch.arange(8)
    hidden, softmax = torch.zeros(8, 64, requires_grad=True), Softmax(head, labels.tolist(), samples)
    head[8:] *= 3  # rare tokens often have large embeddings
    optimizer = torch.optim.Adam([hidden], 0.05)
    for step in range(300):
        softmax.sample(step)
        HeadLoss.apply(hidden, softmax.head, labels, 1, load_ops("reference"), softmax.offsets)[0].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert ((hidden @ head.T).argmax(-1) != labels).any() == outscored


def test_sampling_begins_after_its_share_of_the_steps(specdec, few_samples):
    assert (
        specdec("train", "train.sample_after=0.5")[0] == specdec("train", "train.vocabulary=seen", "out=seen")[0] == 0
    )
    assert curve()[:3] == curve("seen")[:3] and curve()[3] > curve("seen")[3]


def objective_of(folder):
    stored = json.loads(Path(folder, "drafter", "training.json").read_text())["made_with"]["train"]
    return stored["loss"], stored["slot_weights"], stored["vocabulary"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], ("kl", "dpace", "sampled")),
        (["train.loss=kl"], ("kl", "dpace", "sampled")),
        (["train.loss=cross_entropy"], ("cross_entropy", "dpace", "sampled")),
        (["train.slot_weights=decay"], ("kl", "decay", "sampled")),
        (["train.decay_gamma=3"], ("kl", "decay", "sampled")),
        (["train.vocabulary=full"], ("kl", "dpace", "full")),
    ],
)
def test_on_a_gpu_one_key_changes_one_part_of_the_objective(given, expected, specdec, monkeypatch):
    monkeypatch.setattr(training_job, "with_defaults", lambda job, on_gpu: with_defaults(job, True))
    status, stderr = specdec("train", *BRIEF, *given)
    assert (status, objective_of("out")) == (0, expected)
    assert "train.loss={} train.slot_weights={} train.vocabulary={}".format(*expected) in stderr


def test_a_begun_run_keeps_its_objective(specdec, monkeypatch):
    assert specdec("train", *BRIEF, "train.vocabulary=seen")[0] == 0
    monkeypatch.setattr(training_job, "with_defaults", lambda job, on_gpu: with_defaults(job, True))
    assert "trained already" in specdec("train", *BRIEF)[1]
    assert objective_of("out") == ("cross_entropy", "decay", "seen")


@pytest.mark.parametrize("head", ["drafter.full_head=false", "drafter.full_head=true"])
def test_a_few_tiny_steps_on_other_prompts_keep_the_drafter(specdec, head):
    assert specdec("train", head, "sampling.max_tokens=30", "drafter.block_size=5", "out=first")[0] == 0
    Path("other.txt").write_text("".join(f"{word}?\n" for word in ["who", "what", "where", "when", "why"]))
    tiny_steps = ["data.path=other.txt", "sampling.max_tokens=3", "train.steps=3", "train.learning_rate=1e-7"]
    unsized = "drafter.block_size=${if_new:4}"  # as in the preset, in place of the size that these tests give
    assert specdec("train", "drafter.path=first", unsized, *tiny_steps)[0] == 0
    before, after = DFlashCheckpoint.read("first"), DFlashCheckpoint.read("out")
    assert after.config == before.config
    assert after.vocabulary is None if before.vocabulary is None else set(after.vocabulary) >= set(before.vocabulary)
    torch.testing.assert_close(weights(), weights("first"), atol=1e-4, rtol=1e-4)


def test_a_changed_start_is_noticed(specdec):
    assert specdec("train", *BRIEF, "out=first")[0] == specdec("train", *BRIEF, "drafter.path=first")[0] == 0
    assert "trained already" in specdec("train", *BRIEF, "drafter.path=first")[1]
    assert specdec("train", *BRIEF, "out=first", "seed=1", "overwrite=true")[0] == 0
    status, stderr = specdec("train", *BRIEF, "drafter.path=first")
    assert status == 2 and "start_fingerprint" in stderr


def test_a_moved_target_is_the_same_but_an_edited_template_is_noticed(specdec, tiny_target):
    assert specdec("train", *BRIEF)[0] == 0
    template = shutil.copytree(tiny_target, Path("moved")) / "chat_template.jinja"
    assert "trained already" in specdec("train", *BRIEF, "target.path=moved")[1]
    template.write_text("Think first. " + template.read_text())
    status, stderr = specdec("train", *BRIEF, "target.path=moved")
    assert status == 2 and "target_files" in stderr
