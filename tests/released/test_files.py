"""What a release wrote opens whole, and the commands that wrote it go on from it."""

import json
from pathlib import Path

import pytest
import torch
import wandb
from composing import settings_given
from runs import curve, rows, weights
from safetensors.torch import load_file

from specdec import Engine, SamplingParams
from specdec.data.reading import read_samples
from specdec.drafters.checkpoint import drafter_folder
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.report.runs import read_run

RUNS = ["dflash2", "dflash"]


def content(path):
    return json.loads(Path(path).read_text())


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def holds(now, released):
    """Whether `now` has all that is in `released`. It may have more keys."""
    if isinstance(released, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], released[key]) for key in released)
    if isinstance(released, list):
        return len(now) == len(released) and all(map(holds, now, released))
    return now == released


def decoded(probe, target, drafter=None):
    engine = Engine.from_pretrained(target, drafter, "cpu", "float32", draft="chain")
    return [vars(output) for output in engine.generate(probe, SamplingParams(max_tokens=12))]


def test_drafters_and_exports_make_the_same_guesses(values):
    for drafter, outputs in values["drafters"].items():
        assert holds(decoded(values["probe"], "target", drafter), outputs), drafter
        stored = load_file(drafter_folder(drafter) / "model.safetensors")
        torch.testing.assert_close(DFlashCheckpoint.read(drafter).tensors, stored, atol=0, rtol=0)
    assert DFlashCheckpoint.read("dflash2").vocabulary == content("dflash2/drafter/draft_vocabulary.json")["token_ids"]


def test_a_quantized_checkpoint_decodes_the_same(values):
    assert holds(decoded(values["probe"], "quantized/target"), values["quantized"])


def test_samples_keep_their_ids_and_groups(values):
    for path, expected in values["samples"].items():
        assert [[sample.id, sample.group] for sample in read_samples(path)] == expected, path


@pytest.mark.parametrize("run", RUNS)
def test_a_finished_run_is_trained_already_and_measures_the_same(values, specdec, run):
    drafter, responses = files_in(f"{run}/drafter"), Path(run, "responses.jsonl").read_bytes()
    released = content(f"{run}/eval.json")
    assert "trained already" in specdec("run", *values["keys"][run], f"out={run}")
    assert files_in(f"{run}/drafter") == drafter and Path(run, "responses.jsonl").read_bytes() == responses
    result = content(f"{run}/eval.json")
    assert result.keys() >= released.keys()
    assert holds(result, {key: released[key] for key in ("outputs", "acceptance_length", "identical", "trained_with")})


@pytest.mark.parametrize("run", RUNS)
def test_a_stopped_run_ends_as_it_would_have(values, specdec, monkeypatch, run):
    out, init, started = f"stopped-{run}", wandb.init, []
    monkeypatch.setattr(wandb, "init", lambda **given: started.append(given["id"]) or init(mode="disabled"))
    tracked = content(f"{out}/wandb/specdec.json")["id"]
    printed = specdec("train", *values["keys"][run], f"out={out}", "wandb.mode=offline")
    assert f"from step {values['stop']}" in printed and started == [tracked]
    torch.testing.assert_close(weights(out), weights(run), atol=1e-4, rtol=0)
    assert curve(out) == pytest.approx(curve(run), rel=1e-3)
    for name in ("config.json", "draft_vocabulary.json", "training.json"):
        assert holds(content(f"{out}/drafter/{name}"), content(f"{run}/drafter/{name}")), name


def test_responses_are_not_made_again(values, specdec, monkeypatch):
    monkeypatch.setattr(Engine, "step", lambda _: pytest.fail("it decoded"))
    released = rows("dflash2/responses.jsonl")
    tokens = sum(len(row["token_ids"]) for row in released)
    printed = specdec("regenerate", *values["keys"]["dflash2"], "out=dflash2")
    assert f"{len(released)} responses, {tokens} tokens" in printed and rows("dflash2/responses.jsonl") == released


@pytest.mark.parametrize("fp8", ["false", "true"])
def test_cached_features_are_trained_on(values, specdec, fp8):
    out, shards = f"cached-fp8-{fp8}", files_in("features")
    released = curve(out)
    assert "cached already" in specdec("train", *values["keys"]["caching"], f"train.fp8_features={fp8}", f"out={out}")
    assert files_in("features") == shards and curve(out) == pytest.approx(released, rel=1e-3)


def test_generations_are_kept_and_can_be_made_again(values, specdec):
    keys, released = [*values["keys"]["common"], "drafter.path=dflash2"], files_in("generated")
    specdec("generate", *keys, "engine.draft=chain", "out=again")
    assert holds(rows("again/generations.jsonl"), rows("generated/generations.jsonl"))
    with pytest.raises(AssertionError, match="overwrite=true"):
        specdec("generate", *keys, "sampling.max_tokens=3", "out=generated")
    assert files_in("generated").items() >= released.items()


def test_an_export_may_replace_a_released_one(values, specdec):
    released = content("dflash2/export/dflash/export.json")
    specdec("export", *values["keys"]["common"], "out=dflash2", "overwrite=true")
    measured = content("dflash2/export/dflash/export.json")["measured"]
    assert measured["acceptance_length"] == released["measured"]["acceptance_length"]


def test_the_report_reads_every_result(release, specdec):
    run, quantized, bench = (read_run(name, Path(name)) for name in ("dflash2", "quantized", "bench"))
    read = {"dflash2/eval.json": run.evaluation, "dflash2/drafter/training.json": run.training}
    read |= {"quantized/quantization.json": quantized.quantization, "bench/bench.json": bench.bench}
    for path, record in read.items():
        assert holds(content(path), record.model_dump(mode="json", exclude_unset=True)), path
    assert [row.model_dump(exclude_unset=True) for row in run.metrics] == rows("dflash2/metrics.jsonl")
    specdec("report", "dflash2", "dflash", "quantized", "bench", "out=dflash2")  # in place of the released page
    page = Path("dflash2/report.html").read_text()
    assert all(text in page for text in (run.evaluation.outputs[0].name, "gate_up_proj", "snapshots"))


def test_a_sweep_finds_its_folders_again(values):
    jobs = settings_given("evaluate", *values["keys"]["sweep"], "out=sweep")
    assert [Path(job.out).relative_to(Path("sweep").absolute()).name for job in jobs] == values["sweep_folders"]
