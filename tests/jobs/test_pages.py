"""Variants, scans, loops and drafted regeneration, through the commands on a tiny image target."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from composing import settings_given
from PIL import Image
from tiny_vision import save_image_target

from specdec.data import documents
from specdec.jobs import training
from specdec.keys import programs_root
from specdec.training import regenerate

KEYS = ["device=cpu", "out=out", "sampling.max_tokens=8", "sampling.ignore_eos=true", "wandb.mode=disabled"]
KEYS += ["train.dtype=float32", "train.steps=2", "evaluate.timed_prompts=1", "drafter.layers=1", "hints=false"]
KEYS += ["drafter.selector_rank=8", "drafter.block_size=4"]
PAGES = ["data.path=pages", "data.held_out_documents=[c]"]


@pytest.fixture(scope="module")
def image_target(tmp_path_factory):
    return save_image_target(tmp_path_factory.mktemp("image-target"))


@pytest.fixture
def command(command_line, image_target):
    Path("pages").mkdir()
    for number, name in enumerate("abc"):
        first, *rest = (Image.effect_mandelbrot((60, 80), (-2, -1, n, 1 + number), 20) for n in range(3))
        first.save(f"pages/{name}.tiff", save_all=True, append_images=rest)
    call = command_line(["one", "two"], [*KEYS, *PAGES])
    return lambda name, *words: call(name, f"target.path={image_target}", *words)


def responses(out):
    return {row["name"]: row for row in map(json.loads, Path(out, "responses.jsonl").read_text().splitlines()[1:])}


def read(path):
    return json.loads(Path(path).read_text())


def test_variants_are_of_training_pages_and_scans_of_the_held_out_ones(command):
    assert command("run", "data.variants=1.5")[0] == 0
    names = responses("out").keys()
    assert len(names) == 15 and {name[0] for name in names} == {"a", "b"}
    assert sum(bool(re.search(r"\((scan|crop|scale) [12]\)$", name)) for name in names) == 9
    assert "was trained with data_fingerprint" in command("train", "data.variants=2")[2]

    assert command("evaluate", "drafter.path=out", "out=scans", "evaluate.simulated_scans=true")[0] == 0
    clean, scans = (read(f"{out}/eval.json")["outputs"] for out in ("out", "scans"))
    assert [row["name"] for row in clean] == [row["name"] for row in scans] and len(scans) == 3
    assert [row["token_ids"] for row in clean] != [row["token_ids"] for row in scans]
    pictures = [set(re.findall(r"data:image/webp[^\"]+", Path(o, "report.html").read_text())) for o in ("out", "scans")]
    assert len(pictures[0]) == len(pictures[1]) == 3 and pictures[0].isdisjoint(pictures[1])


def test_too_many_steps_for_a_few_pages_are_named(command, monkeypatch):
    monkeypatch.setattr(training, "MOST_ANCHORS_PER_PAGE", 4)
    stderr = command("train", "train.anchors=8", "train.steps=4", "drafter.full_head=true")[2]
    assert "Training pages: 6." in stderr and "train.steps=3 at most, with drafter.full_head=false" in stderr
    assert "Training pages" not in command("train", "train.anchors=8", "train.steps=3", "out=fewer")[2]


def test_a_drafter_for_regeneration_is_given_or_trained_on_the_way(command):
    early = ["regenerate.draft_after=2", "regenerate.drafter_steps=2"]
    runs = {"plain": ["train"], "given": ["train", "regenerate.drafter=plain"], "early": ["train", *early]}
    runs["alone"] = ["regenerate", *early]
    for out, words in runs.items():
        status, _, stderr = command(*words, f"out={out}")
        assert status == 0 and responses(out) == responses("plain")
        assert ("Regeneration's drafter had" in stderr) == (out != "plain")
    losses = [json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])["loss"] for out in list(runs)[:3]]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)
    status, _, stderr = command("train", *early, "out=alone")
    assert status == 0 and "Trained a drafter for" not in stderr  # nothing is left to decode


def test_each_compared_drafter_has_its_own_pages_and_loops(command, monkeypatch):
    calls = iter(range(100))
    monkeypatch.setattr(regenerate, "is_loop", lambda tokens, page: len(tokens) == 8 and next(calls) == 0)
    entries = ["dflash2 label=a data.train_documents=[a]", "dflash2 label=all", "dflash2 label=varied data.variants=1"]
    entries += ["dflash2 label=loops train.keep_loops=true"]
    lists = {"drafters": entries, "data": ["held-out", "held-out label=scans evaluate.simulated_scans=true"]}
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(f"# @package _global_\n{json.dumps({'compare': lists})}")
    status, _, stderr = command("compare", "experiment=own", "--config-dir", "mine")
    assert status == 0, stderr
    [loop] = [name for name, row in responses("out").items() if row["finish_reason"] == "loop"]
    counts = [
        read(f"out/{label}/drafter/training.json")["effort"]["prompts"] for label in ("a", "all", "varied", "loops")
    ]
    assert counts == [3 - loop.startswith("a"), 5, 11, 6]
    assert all(row["page"]["simulated_scan"] for row in read("out/all/scans-t0/eval.json")["outputs"])


@pytest.mark.parametrize("features", ["memory", "online"])
def test_stored_loops_can_be_trained_on_later(command, monkeypatch, features):
    monkeypatch.setattr(regenerate, "is_loop", lambda tokens, page: True)
    assert "No response has two tokens and no loop" in command("train", f"train.features={features}")[2]
    assert command("train", f"train.features={features}", "train.keep_loops=true")[0] == 0
    assert read("out/drafter/training.json")["effort"]["prompts"] == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.variants=-1", "give 0 to 100"),
        ("data.variant_kinds=[blur]", "choose one of scan, crop, scale"),
        ("data.variant_kinds=[]", "is empty"),
        ("data.train_documents=[c]", "cannot train on 'c'"),
        ("data.path=prompts.txt data.variants=1", "data.variants is for PDFs and images"),
        ("data.path=prompts.txt evaluate.simulated_scans=true", "evaluate.simulated_scans is for PDFs and images"),
        ("regenerate.drafter=a regenerate.draft_after=1", "not both"),
        ("regenerate.drafter=./absent", "absent"),
    ],
)
def test_bad_keys_are_refused_before_any_page_is_drawn(command, monkeypatch, words, message):
    monkeypatch.setattr(documents.PageSample, "image", lambda _: pytest.fail("a page was drawn"))
    status, _, stderr = command("run", *words.split())
    assert status == 2 and message in stderr


def test_the_wide_experiments_keep_the_recipes_drafter_and_tune_on_no_held_out_document():
    (today,), (wide,) = (settings_given("run", "device=cpu", f"experiment=docling-{x}") for x in ("dflash2", "wide"))
    assert (wide.drafter, wide.data.held_out_documents) == (today.drafter, today.data.held_out_documents)
    (table,) = settings_given("compare", "device=cpu", "experiment=docling-wide-changes", "data.path=a/b")
    assert all(entry.settings.drafter == today.drafter for entry in table.drafters[:-2])
    assert all(replace(entry.settings.drafter, path=None) == today.drafter for entry in table.drafters[-2:])
    assert all(wide.out.endswith(entry.name) for entry in table.drafters[-2:])
    assert table.drafters[0].settings.data.train_documents == ["manuals/*"]
    assert [entry.settings.data.path for entry in table.sets[2:]] == ["a/b/tuning"]
    assert [entry.settings.data.held_out_documents for entry in table.sets[:2]] == [today.data.excluded_documents] * 2


def test_the_wide_drafter_is_judged_on_every_held_out_language():
    (table,), (pages,), (trees,) = (
        settings_given("compare", "device=cpu", f"experiment=docling-wide-{name}", "data.path=a/b")
        for name in ("held-out", "pages", "trees")
    )
    folders = set(re.findall(r" (held-out/\w+)/", (programs_root() / "scripts/corpus-wide.txt").read_text()))
    assert {entry.settings.data.path for entry in table.sets[2:] + pages.sets} == {f"a/b/{name}" for name in folders}
    assert [entry.settings.evaluate.prompts for entry in table.sets[:2] + trees.sets] == [160] * 3  # as the run draws
    assert [entry.settings.engine.recycle for entry in table.drafters] == [True, False]
