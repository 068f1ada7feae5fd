"""`specdec quantize`, and evaluation of what it wrote."""

import json

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from tiny import save_drafter, save_target
from tiny_hybrid import save_hybrid
from tiny_quantized import save_quantized
from tiny_vision import save_image_target, write_pdf
from transformers import AutoModelForCausalLM

from specdec import SpecdecError, cli
from specdec.commands.quantize import QuantizeSettings
from specdec.evaluation.calibration import above_rounding_noise
from specdec.evaluation.fidelity import Judge, text_similarity
from specdec.evaluation.transcripts import Transcripts
from specdec.layers.fusion import split_projections
from specdec.overrides.resolvers import register_resolvers
from specdec.quant.layers import quantized_layers
from specdec.quant.recipe import Recipe, apply_recipe
from specdec.quant.search import Option, best_upgrades, formats_of, spend
from specdec.report.runs import read_run
from specdec.report.sections import build_sections
from specdec.targets.families.idefics3 import Idefics3Tower
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import load_target


def specdec(command, *overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["specdec"])
        cli.run_program(cli.find_program(command), ["device=cpu", "sampling.max_tokens=16", *overrides])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("quantize")
    save_drafter(home / "drafter", save_target(home / "original", tokenizer=True))
    (home / "prompts.txt").write_text("".join(f"Prompt {number * 7919}\n" for number in range(40)))
    return home


def quantize(home, out, *overrides):
    given = f"target.path={home / 'original'}", f"data.path={home / 'prompts.txt'}", "data.held_out=8"
    specdec("quantize", *given, f"out={out}", "quant.calibration_prompts=24", "quant.sensitivity_prompts=8", *overrides)
    return json.loads((out / "quantization.json").read_text())


@pytest.fixture(scope="module")
def searched(home):
    return quantize(home, home / "run", "quant.decode=true", f"drafter.path={home / 'drafter'}")


def test_rounded_layers_that_would_not_fit_are_refused_before_any_work(home, tmp_path, monkeypatch):
    fp8_bytes = 3 * ((128 + 96) * (32 + 4) + 32 * (64 + 4) + 32 * (48 + 4))  # each row with its scale
    monkeypatch.setattr("specdec.evaluation.quantization_study.free_bytes", lambda _: fp8_bytes)
    with monkeypatch.context() as patch, pytest.raises(SpecdecError, match=r"rounded layers need .* try quant=fp8"):
        patch.setattr("specdec.commands.quantize.responses", lambda *_: pytest.fail("the work began"))
        quantize(home, tmp_path)
    assert quantize(home, tmp_path, "quant=fp8")["bytes"] == fp8_bytes


def test_the_report_maps_every_layer(home, searched):
    (grid,) = build_sections([read_run("run", home / "run")])[-1].grids
    assert all(grid.rows[layer["kind"]][layer["index"]].category == layer["format"] for layer in searched["layers"])


def test_the_search_keeps_its_budget_and_beats_its_rivals(home, searched):
    rows = {row["name"]: row for row in searched["comparisons"]}
    assert searched["format_version"] == 1 and 0.43 < searched["size"] <= 0.45 and len(rows) == 9
    assert 0.4 < rows["random"]["size"] <= searched["size"] == rows["result"]["size"]
    kl = {name: row["kl"] for name, row in rows.items()}
    assert 0 == kl["bf16"] < kl["fp8"] < kl["result"] < kl["random"] < kl["nvfp4"] < kl["nvfp4_nearest"]
    assert kl["nvfp4"] < kl["nvfp4_fp4_activations"] < kl["nvfp4_nearest_fp4_activations"]
    assert rows["bf16"]["agreement"] == rows["bf16"]["text_similarity"] == 1 > rows["nvfp4"]["text_similarity"]
    assert rows["result"]["acceptance_length"] >= 1 and rows["random"]["text_similarity"] is None
    curve = searched["curve"]
    assert curve[0]["kl"] == kl["nvfp4"] > 5 * curve[-1]["kl"] and curve[0]["size"] < curve[-1]["size"] <= 0.75

    decoder = load_target(home / "run" / "target", "cpu").decoder
    for layer in searched["layers"]:
        assert layer["sensitivity"]["nvfp4"] > layer["sensitivity"]["fp8"] > 0
        if layer["format"] != "bf16":
            own = decoder.get_submodule(layer["name"])
            held = sum(tensor.nbytes for tensor in own.state_dict().values())
            assert (own.matrix.format, held) == (layer["format"], layer["bytes"])
    assert sum(layer["bytes"] for layer in searched["layers"]) == searched["bytes"]


def test_a_budget_of_kl_takes_more_bytes_as_it_tightens(home, searched, tmp_path):
    kl, quick = searched["comparisons"][0]["kl"], ("quant.compare=false", "overwrite=true", "quant.bf16=['*.0.mlp.*']")
    loose, tight = (quantize(home, tmp_path, f"quant.max_kl={kl * share}", *quick) for share in (2, 0.3))
    assert loose["size"] < tight["size"] and tight["comparisons"][0]["kl"] < 0.5 * kl
    assert [layer["format"] for layer in loose["layers"][2:4]] == ["bf16"] * 2 and loose["curve"] == []


def test_kl_and_agreement_are_those_of_transformers_logits(home):
    target, model = load_target(home / "original", "cpu"), AutoModelForCausalLM.from_pretrained(home / "original")
    tokens = torch.randint(256, (1, 70), generator=torch.Generator().manual_seed(0))
    judge = Judge(Transcripts(target, [(EncodedPrompt(tokens[0, :9].tolist()), tokens[0, 9:].tolist())]))
    p = model(tokens).logits[0, 8:-1].log_softmax(1)
    apply_recipe(target.decoder, Recipe("nvfp4", head="nvfp4"), target.decoder.ops)
    weights = {f"model.{name}.weight": m.weight for name, m in target.decoder.named_modules() if hasattr(m, "matrix")}
    weights["lm_head.weight"] = weights.pop("model.lm_head.weight")
    model.load_state_dict(split_projections(weights, target.config.shape), strict=False)
    q, found = model(tokens).logits[0, 8:-1].log_softmax(1), judge.measure()
    assert found.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-3)
    assert found.agreement == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    assert text_similarity("a b c d", "a b, x d") == 0.75


def test_a_fixed_recipe_reads_each_page_once(tmp_path, monkeypatch):
    pages, forward = [], Idefics3Tower.forward
    monkeypatch.setattr(Idefics3Tower, "forward", lambda self, tiles: pages.extend(tiles) or forward(self, tiles))
    for name in "ab":
        write_pdf(tmp_path / "pdfs" / f"{name}.pdf", [f"Page {name}1", f"Page {name}2"])
    given = f"target.path={save_image_target(tmp_path / 'old')}", f"data.path={tmp_path / 'pdfs'}", "data.held_out=2"
    specdec("quantize", *given, f"out={tmp_path}", "quant=mixed", "quant.head=fp8", "quant.decode=true")
    formats = [layer.matrix.format for layer in quantized_layers(load_target(tmp_path / "target", "cpu").decoder)]
    assert formats == ["fp8", "fp8", "nvfp4", "fp8"] * 4 + ["fp8"]
    assert sum(map(len, pages)) == 4 * 5  # tiles


def test_evaluation_shows_what_quantization_did(home, searched, tmp_path, capsys):
    given = f"target.path={home / 'run' / 'target'}", f"drafter.path={home / 'drafter'}", f"out={tmp_path}"
    small = f"data.path={home / 'prompts.txt'}", "evaluate.prompts=4", "evaluate.timed_prompts=1"
    specdec("evaluate", *given, *small, f"evaluate.original={home / 'original'}", "engine.drafter_format=fp8")
    result = json.loads((tmp_path / "eval.json").read_text())
    found = result["quantization"]
    assert result["lossless"] and "NVFP4" in found["target"] and found["drafter_format"] == "fp8"
    assert found["original"]["identical"] < 4 and found["original"]["text_similarity"] < 1
    assert found["original"]["acceptance_length"] >= 1 and "Against the original" in capsys.readouterr().out


def test_a_drafter_trains_on_a_quantized_target(home, tmp_path):
    save_quantized(home / "original", tmp_path / "target", head="fp8")
    given = f"target.path={tmp_path / 'target'}", f"data.path={home / 'prompts.txt'}", f"out={tmp_path}"
    small = "data.held_out=2", "data.max_train=4", "train.steps=2", "drafter.feature_layers=2", "wandb.mode=disabled"
    specdec("run", *given, *small)
    assert json.loads((tmp_path / "eval.json").read_text())["lossless"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["quant.max_size=0.2"], "take at least 0.3"),
        (["quant.max_size=45"], "share of the BF16 bytes"),
        (["quant=fp8", "quant.max_kl=0.1"], "for a search"),
        (["quant.fp8=[nothing]"], "names such as"),
        (["out={home}/run"], "exists"),
        (["target.path={home}/run/target"], "quantized already"),
    ],
)
def test_faults_are_named_before_any_work(home, searched, tmp_path, overrides, message):
    with pytest.raises(SpecdecError, match=message):
        quantize(home, tmp_path, *(override.format(home=home) for override in overrides))
    assert not (tmp_path / "target").exists()


def test_a_generic_target_is_refused(home, tmp_path):
    with pytest.raises(SpecdecError, match="cannot be quantized"):
        quantize(home, tmp_path, f"target.path={save_target(tmp_path / 'old', 'gemma', tokenizer=True)}")


def test_the_original_is_never_overwritten(home, tmp_path):
    with pytest.raises(SpecdecError, match="is the original"):
        quantize(home, tmp_path, f"target.path={save_target(tmp_path / 'target', tokenizer=True)}", "overwrite=true")


def test_the_document_experiment_composes():
    register_resolvers()
    with initialize_config_dir(str(cli.programs_root() / "configs"), version_base="1.3"):
        config = OmegaConf.merge(QuantizeSettings, compose("quantize", ["experiment=docling-quantize"]))
    settings = OmegaConf.to_object(config)
    assert "docling" in settings.target.path and settings.data.held_out_documents and settings.evaluate.prompts == 48


def test_the_noise_of_16_bits_does_not_buy_bf16_for_a_small_layer():
    kl = {("layers.0.o_proj", "fp8"): 28, ("layers.0.o_proj", "nvfp4"): 30}
    kl |= {("layers.0.down_proj", "fp8"): 29, ("layers.0.down_proj", "nvfp4"): 45}

    def search(measured):
        options = {
            name: [
                Option(f, size * bits, measured.get((name, f), 0))
                for f, bits in (("nvfp4", 4), ("fp8", 8), ("bf16", 16))
            ]
            for name, size in (("layers.0.o_proj", 1), ("layers.0.down_proj", 3))
        }
        return list(formats_of(spend(options, best_upgrades(options), 28)).values())

    assert search(kl) == ["bf16", "nvfp4"]
    assert search(above_rounding_noise(kl)) == ["nvfp4", "fp8"]


def test_a_hybrid_is_calibrated(home, tmp_path):
    keys = f"target.path={save_hybrid(tmp_path / 'hybrid')}", "quant=nvfp4"
    fitted, nearest = (
        quantize(home, tmp_path / name, *keys, f"quant.calibrate={name}")["comparisons"][0]["kl"]
        for name in ("true", "false")
    )
    assert 0 < fitted < nearest
