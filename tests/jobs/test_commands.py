"""The commands as a user types them, on tiny targets with random weights."""

import json
from pathlib import Path

import pytest
import torch
from composing import settings_of
from safetensors.torch import load_file
from tiny import save_drafter
from tiny_hybrid import save_hybrid
from tiny_vision import save_image_target, write_pdf

from specdec import Engine, SamplingParams, cli
from specdec.commands.quantize import QuantizeSettings
from specdec.comparison.settings import CompareSettings
from specdec.engine.hints import Hints
from specdec.jobs.settings import Settings
from specdec.tracking import wandb_mode

QUICK = ["device=cpu", "train.dtype=float32", "drafter.block_size=4", "drafter.layers=1", "drafter.selector_rank=8"]
QUICK += [
    "train.steps=2",
    "sampling.max_tokens=9",
    "data.held_out=3",
    "evaluate.timed_prompts=1",
    "wandb.mode=disabled",
]


@pytest.fixture
def target(small_target):
    return small_target


@pytest.fixture
def specdec(command_line):
    prompts = [f"Secret number {number}" for number in range(12)]
    return command_line(prompts, ["data.path=prompts.txt", "out=out", *QUICK])


def evaluation(folder="out"):
    return json.loads(Path(folder, "eval.json").read_text())


def rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()[1:]]


@pytest.mark.parametrize(
    "choices", [["drafter=dflash2", "wandb.mode=auto"], ["drafter=dflash", "train.optimizer=muon"]]
)
def test_run_learns_and_is_lossless_on_unseen_prompts(specdec, choices):
    status, stdout, _ = specdec("run", "train.steps=60", "train.learning_rate=1e-2", *choices)
    result, curve = evaluation(), rows("out/metrics.jsonl")
    assert status == 0 and "3 of 3" in stdout
    assert result["identical"] == result["prompts"] == 3 and result["speedup"] > 0
    assert result["acceptance_length"] > 1.3 and curve[-1]["loss"] < curve[0]["loss"] / 2
    assert not {row["name"] for row in rows("out/responses.jsonl")} & {row["name"] for row in result["outputs"]}
    assert all("Secret" in output["prompt"] for output in result["outputs"]) and result["trained_with"]["seed"] == 0
    assert result["outputs"][0]["name"] in Path("out/report.html").read_text()
    if "wandb.mode=auto" in choices:
        logged = next(Path("out/wandb").glob("offline-run-*/*.wandb")).read_bytes()
        assert b"train/loss" in logged and b"eval/speedup" in logged and b"Secret" not in logged


def test_the_stages_one_by_one_give_the_same_drafter_as_run(specdec):
    for command in ("regenerate", "train", "evaluate"):
        assert specdec(command)[0] == 0
    assert specdec("run", "out=whole")[0] == 0
    torch.testing.assert_close(
        *(load_file(f"{out}/drafter/model.safetensors") for out in ("out", "whole")), atol=1e-3, rtol=0
    )
    assert evaluation()["outputs"] == evaluation("whole")["outputs"]


def test_a_finished_drafter_is_replaced_only_when_asked(specdec):
    specdec("train")
    weights = Path("out/drafter/model.safetensors")
    before = weights.read_bytes()
    assert "trained already" in specdec("train")[2]
    status, _, stderr = specdec("train", "train.steps=3")
    assert status == 2 and "train.steps=2, not 3" in stderr and weights.read_bytes() == before
    assert specdec("train", "train.steps=3", "overwrite=true")[0] == 0 and weights.read_bytes() != before


def test_evaluation_never_uses_what_the_drafter_was_trained_on(specdec):
    specdec("train")
    specdec("evaluate", "data.held_out=6")
    assert evaluation()["prompts"] == 3
    Path("other.txt").write_text("One\nTwo\n")
    specdec("evaluate", "data.path=other.txt", "drafter.path=out", "out=other")
    assert evaluation("other")["prompts"] == 2


def test_a_template_does_not_make_training_prompts_new(specdec):
    specdec("train")
    specdec("evaluate", "data.template='Solve: {prompt}'", "evaluate.prompts=12", "evaluate.batch_sizes=[1,32,64]")
    names = {output["name"] for output in evaluation()["outputs"]}
    assert len(names) == 3 and not names & {row["name"] for row in rows("out/responses.jsonl")}
    assert [speed["batch_size"] for speed in evaluation()["speeds"]] == [1, 3]


def test_responses_cut_by_another_context_are_not_reused(specdec):
    specdec("regenerate", "engine.max_len=38")
    assert "engine.max_len=38, not 200" in specdec("regenerate", "engine.max_len=200")[2]


def test_any_unseen_document_can_be_evaluated_and_parsed_again(specdec):
    Path("pdfs").mkdir()
    for name in "abc":
        write_pdf(f"pdfs/{name}.pdf", [f"{name} one", f"{name} two"])
    parser = f"target.path={save_image_target('parser')}"
    for held in "ab":  # the automatic split can agree with only one of them
        specdec("train", parser, "data.path=pdfs", f"data.held_out_documents=[{held}]", f"out={held}")
        assert specdec("evaluate", parser, "data.path=pdfs", f"out={held}")[0] == 0
        assert {output["name"][0] for output in evaluation(held)["outputs"]} == {held}
    assert specdec("evaluate", parser, "data.path=pdfs/b.pdf", "data.held_out_documents=[b]", "out=b")[0] == 0
    assert "trained on all" in specdec("evaluate", parser, "data.path=pdfs/c.pdf", "out=b")[2]

    specdec("generate", parser, "data.path=pdfs/a.pdf")
    write_pdf("pdfs/a.pdf", ["shorter"])
    specdec("generate", parser, "data.path=pdfs", "data.excluded_documents=[b,c]", "overwrite=true")
    assert list(Path("out/pages").glob("*/*")) == [Path("out/pages/a.pdf/0001.txt")]


def test_parts_that_are_switched_off_do_nothing(specdec):
    specdec("train", "drafter.convolution=false", "drafter.selector=false")
    tensors = load_file("out/drafter/model.safetensors")
    assert not tensors["candidate_selector.hidden_projection.weight"].any()
    assert not tensors["layers.0.mlp_conv.kernel_projection.weight"].any()
    assert (tensors["layers.0.mlp_conv.base_kernel"] == torch.tensor([1, 0])[:, None]).all()


def test_each_job_of_a_sweep_has_its_own_folder(specdec):
    assert specdec("train", "-m", "drafter.block_size=2,3")[0] == 0
    configs = [json.loads(path.read_text()) for path in Path("out").glob("*/drafter/config.json")]
    assert sorted(config["dflash_config"]["block_size"] for config in configs) == [2, 3]


def test_generate_prints_a_prompt_and_writes_a_file(specdec, target):
    drafter, chat = save_drafter("drafter", target, "dflash2"), [{"role": "user", "content": "Secret number 1"}]
    (expected,) = Engine.from_pretrained(target, device="cpu").generate([chat], SamplingParams(9))
    printed = specdec("generate", "data.path=null", "prompt=Secret number 1", f"drafter.path={drafter}")[1]
    assert printed == expected.text + "\n"
    specdec("generate", f"drafter.path={drafter}")
    assert rows("out/generations.jsonl")[1]["token_ids"] == expected.token_ids
    assert "overwrite=true" in specdec("generate")[2]


def test_run_on_a_hybrid_target(specdec):
    hybrid = f"target.path={save_hybrid('hybrid')}"
    status, _, stderr = specdec("run", hybrid, "drafter.block_size=33")
    assert status == 2 and "at most 32 tokens" in stderr and not Path("out/responses.jsonl").exists()
    assert specdec("run", hybrid, "train.steps=60", "train.learning_rate=1e-2")[0] == 0
    replayed = evaluation()
    assert replayed["identical"] == replayed["prompts"] == 3
    # This target's random answers share nothing, so only the prompts that were trained on can show learning.
    chats = [[{"role": "user", "content": line}] for line in Path("prompts.txt").read_text().splitlines()]
    outputs = Engine.from_pretrained("hybrid", "out", "cpu").generate(chats, SamplingParams(max_tokens=9))
    assert sum(output.step_lengths == [4, 4] for output in outputs) >= 6
    assert specdec("evaluate", hybrid, "engine.recurrent_cache=snapshots")[0] == 0
    assert evaluation()["outputs"] == replayed["outputs"]


def test_run_on_a_hybrid_target_with_pages(specdec):
    for name in "abc":
        write_pdf(f"pdfs/{name}.pdf", [f"{name} one", f"{name} two"])
    hybrid = f"target.path={save_hybrid('hybrid', images=True)}"
    assert specdec("run", hybrid, "data.path=pdfs", "data.held_out_documents=[b]", "data.workers=1")[0] == 0
    assert evaluation()["identical"] == evaluation()["prompts"] == 2


def test_pdfs_to_a_drafter_and_parsed_pages(specdec):
    Path("pdfs").mkdir()
    for name in "abc":
        write_pdf(f"pdfs/{name}.pdf", [f"{name} one", f"{name} two"])
    Path("pdfs/broken.pdf").write_text("no PDF")
    parser = f"target.path={save_image_target('parser')}"
    status, stdout, stderr = specdec("run", parser, "data.path=pdfs", "data.held_out_documents=[b]", "data.workers=1")
    assert status == 0 and "broken.pdf" in stderr
    outputs = {output["name"]: output["text"] for output in evaluation()["outputs"]}
    assert outputs.keys() == {"b.pdf:1", "b.pdf:2"} and evaluation()["identical"] == 2
    assert Path("out/report.html").read_text().count("data:image/webp") == 2
    specdec("generate", parser, "data.path=pdfs/b.pdf", "drafter.path=out/drafter")
    assert Path("out/pages/b.pdf/0002.txt").read_bytes().decode() == outputs["b.pdf:2"] + "\n"
    assert evaluation()["hints"]["prompts"] == 2 and "With hints" in stdout


def test_generate_drafts_from_the_text_layer_unless_told_not_to(specdec, monkeypatch):
    write_pdf("a.pdf", ["one\ntwo", b""])
    parser, seen = f"target.path={save_image_target('parser')}", []
    monkeypatch.setattr(Hints, "admit", lambda own, _, requests: seen.extend(len(r.hint) for r in requests))
    for key in ("hints=true", "hints=false"):
        assert specdec("generate", parser, "data.path=a.pdf", "drafter=none", "overwrite=true", key)[0] == 0
        assert seen == [7, 0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "train.step=3"], "did you mean 'train.steps'"),
        (["run", "+train.epochs=3"], "unknown key 'train.epochs'"),
        (["run", "train.steps=many"], "bad value for train.steps"),
        (["run", "train.steps=0"], "train.steps is 0"),
        (["run", "train.optimizer=sgd"], "adamw, muon"),
        (["run", "sampling.top_p=2"], "top_p is 2"),
        (["run", "evaluate.batch_sizes=[]"], "batch_sizes"),
        (["run", "data.path=absent.jsonl"], "does not exist"),
        (["run", "data.path=page.pdf"], "reads no images"),
        (["run", "engine.max_len=10"], "prompts.txt:1 has"),
        (["run", "target.path=./absent"], "no folder"),
        (["run", "target.path=mamba"], "not supported"),
        (["run", "drafter=none"], "nothing to train"),
        (["run", "drafter.target_layer_ids=[7]"], "has 0 to 2"),
        (["run", "drafter.conv_group_size=5"], "does not divide"),
        (["run", "evaluate.original=./absent"], "no folder"),
        (["run", "evaluate.held_out_from=./absent"], "no folder"),
        (["run", "sampling.stop_token_ids=[9999]"], "must be below 272"),
        (["run", "engine.graphs=true"], "needs a GPU"),
        (["train", "drafter.path=second", "drafter.selector=false"], "cannot be switched off"),
        (["run", "device=tpu"], "Unknown device"),
        (["evaluate"], "no drafter in"),
        (["evaluate", "drafter.path=misfit"], "hidden size 16"),
        (["generate", "drafter.path=misfit"], "hidden size 16"),
        (["generate", "data.path=null"], "nothing to decode"),
    ],
)
def test_a_fault_gets_one_line_before_the_weights_load(specdec, target, monkeypatch, arguments, expected):
    monkeypatch.setattr("specdec.jobs.job.load_target", lambda *_: pytest.fail("the long work began"))
    write_pdf("page.pdf", ["text"])
    Path("mamba").mkdir()
    Path("mamba/config.json").write_text('{"model_type": "mamba"}')
    save_drafter("misfit", target, hidden_size=16)
    save_drafter("second", target, "dflash2")
    status, _, stderr = specdec(*arguments)
    assert (status, stderr.count("\n")) == (2, 1) and expected in stderr


@pytest.mark.parametrize(
    "preset", sorted((cli.programs_root() / "configs").glob("*/*.yaml")), ids=lambda path: path.stem
)
def test_every_preset_composes(preset):
    quantizes = preset.parent.name == "quant" or preset.stem.endswith("-quantize")
    command = "quantize" if quantizes else "compare" if "\ncompare:" in preset.read_text() else "run"
    schema = {"quantize": QuantizeSettings, "compare": CompareSettings, "run": Settings}[command]
    settings = settings_of(
        f"{preset.parent.name}={preset.stem}", "target.path=org/model", command=command, schema=schema
    )
    assert settings.out.startswith("runs/")


def test_wandb_is_online_only_with_a_key(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert wandb_mode("auto") == "offline"
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password key")
    assert (wandb_mode("auto"), wandb_mode("offline")) == ("online", "offline")
