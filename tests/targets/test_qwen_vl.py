"""Our Qwen2.5-VL and Qwen3-VL against transformers', and through the commands."""

import json
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import BranchingDrafter, ScriptedDrafter
from tiny_hybrid import TEMPLATE, chat, noise, reference_answer, reference_inputs
from tiny_qwen_vl import OWN, TEXT, TOKEN_IDS, load_qwen_vl, save_qwen_vl
from tiny_vision import write_pdf

from specdec import Engine, SamplingParams, SpecdecError
from specdec.api import call
from specdec.drafters.small_model import ModelDrafter
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.evaluation.timing import transformers_speed
from specdec.evaluation.transcripts import Transcripts
from specdec.targets.target import load_target

CHATS = [
    chat("No image"),
    chat(noise(50, 23), "One"),
    chat("Two:", noise(41, 39), noise(200, 90), "that follow each other"),
    chat(noise(3, 3)),
]
PARAMS = SamplingParams(20, ignore_eos=True)
SIZES = {"max_batch": 3, "max_len": 128, "page_size": 16, "prefill_tokens": 13}  # chunks cut images, and mix rows


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(family):
        folder = save_qwen_vl(tmp_path_factory.mktemp(family), family, tied=family == "qwen2_5_vl")
        reference = load_qwen_vl(folder)
        answers = [reference_answer(reference, messages, PARAMS.max_tokens) for messages in CHATS]
        return SimpleNamespace(folder=folder, reference=reference, answers=answers, target=load_target(folder, "cpu"))

    return model


@pytest.fixture(params=OWN)
def model(request, models):
    return models(request.param)


def check(target, answers, chats=CHATS, atol=3e-4):
    recorder = FeatureRecorder(range(target.config.layers))
    outputs = Engine(target, recorder, EngineSettings(**SIZES | {"max_batch": 4})).generate(chats, PARAMS)
    for output, answer in zip(outputs, answers, strict=True):
        assert (output.prompt_token_ids, output.token_ids) == (answer.prompt_token_ids, answer.token_ids)
        torch.testing.assert_close(recorder.read(output).cpu(), answer.features, atol=atol, rtol=0)


def speculate(target, drafter, answers, **settings):
    outputs = Engine(target, drafter, EngineSettings(**SIZES | settings)).generate(CHATS, PARAMS)
    assert [output.token_ids for output in outputs] == [answer.token_ids for answer in answers]
    return outputs


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_tokens_and_features_match(model):
    check(model.target, model.answers)


def test_every_kept_length(model):
    outputs = speculate(model.target, ScriptedDrafter(model.answers, [3, 0, 2, 3, 1]), model.answers, overlap=True)
    assert all(output.step_lengths[:5] == [4, 1, 3, 4, 2] for output in outputs)


def test_trees(model):
    outputs = speculate(model.target, BranchingDrafter(model.answers), model.answers, draft="tree", tree_nodes=16)
    assert all(set(output.step_drafts) == {15} and max(output.step_lengths) > 2 for output in outputs)


def test_a_small_model_drafts_without_the_targets_deepstack(models, tmp_path):
    model = models("qwen3_vl")
    small = save_qwen_vl(tmp_path, "qwen3_vl", hidden_size=32)
    speculate(model.target, ModelDrafter(small, 3), model.answers)


def test_bfloat16_sees_what_float32_does(model, device):
    tiles = [model.target.frontend.encode(CHATS[2]).tiles]
    [narrow], [wide] = load_target(model.folder, device, "bfloat16").vision(tiles), model.target.vision(tiles)
    assert narrow.dtype == torch.bfloat16 and (narrow.cpu() - wide).norm() < 0.05 * wide.norm()


@pytest.mark.gpu
def test_the_kernels_and_graphs_give_transformers_tokens(model):
    target = load_target(model.folder, "cuda", "float32")
    check(target, model.answers, atol=5e-3)
    speculate(target, ScriptedDrafter(model.answers, [3, 0, 2, 3, 1]), model.answers, graphs=True)


@pytest.mark.parametrize(
    ("decoder", "tower", "is_flat"),
    [("model.", "visual.", True), ("model.language_model.", "model.visual.", False)],
    ids=["as Qwen published it", "as transformers 4.52 saved it"],
)
def test_qwen2_5_vls_layouts(models, tmp_path, decoder, tower, is_flat):
    model = models("qwen2_5_vl")
    copy = shutil.copytree(model.folder, tmp_path / "copy")
    prefixes = {"language_model": decoder, "visual": tower}
    named = [(name.split(".", 1), tensor) for name, tensor in model.reference.model.state_dict().items()]
    save_file({prefixes[part] + rest: tensor for (part, rest), tensor in named}, copy / "model.safetensors")

    text = TEXT | {"rope_theta": 20.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    text |= {"tie_word_embeddings": True, "sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1}
    vision = json.loads((copy / "config.json").read_text())["vision_config"]
    vision = {key: value for key, value in vision.items() if key not in ("rope_parameters", "in_channels")}
    config = TOKEN_IDS | {"model_type": "qwen2_5_vl", "vision_config": vision | {"model_type": "qwen2_5_vl"}}
    (copy / "config.json").write_text(json.dumps(config | (text if is_flat else {"text_config": text})))

    pixels = {"min_pixels": 4 * 64, "max_pixels": 30 * 64}
    edit(copy / "preprocessor_config.json", size=pixels, image_processor_type="Qwen2VLImageProcessor", **pixels)
    (copy / "chat_template.jinja").unlink()
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    check(load_target(copy, "cpu"), model.answers)


def test_qwen3_vls_layout(models, tmp_path):
    model = models("qwen3_vl")
    copy = shutil.copytree(model.folder, tmp_path / "copy")
    names = {"model.language_model.layers.0.self_attn.q_norm.weight", "model.visual.deepstack_merger_list.1.norm.bias"}
    assert names < {*load_file(copy / "model.safetensors")}
    config = json.loads((copy / "config.json").read_text())
    text, vision = config["text_config"], config["vision_config"] | {"model_type": "qwen3_vl"}
    rope = text.pop("rope_parameters") | {"mrope_interleaved": True}
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    edit(copy / "config.json", text_config=text, vision_config=vision)
    check(load_target(copy, "cpu"), model.answers)


def test_without_a_processor_it_serves_for_text(model, tmp_path):
    copy = shutil.copytree(model.folder, tmp_path / "copy")
    (copy / "preprocessor_config.json").unlink()
    target = load_target(copy, "cpu")
    check(target, model.answers[:1], CHATS[:1])
    transformers_speed(target, target.frontend.encode("Hi"), 8)  # though transformers has no causal LM of it


def test_an_adapter_is_merged_into_the_tower_too(model, tmp_path):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False)
    tuned = peft.get_peft_model(load_qwen_vl(model.folder), lora).eval()
    tuned.save_pretrained(tmp_path)
    answer = reference_answer(tuned, CHATS[1], PARAMS.max_tokens)
    assert answer.token_ids != model.answers[1].token_ids
    check(load_target(tmp_path, "cpu"), [answer], CHATS[1:2], atol=2e-3)

    if tuned.config.model_type == "qwen2_5_vl":  # also under its names before transformers 4.52
        tensors = load_file(path := tmp_path / "adapter_model.safetensors")
        older = {k.replace("language_model.", "").replace("model.visual", "visual"): x for k, x in tensors.items()}
        assert not older.keys() & tensors.keys()
        save_file({key: tensor.clone() for key, tensor in older.items()}, path)
        check(load_target(tmp_path, "cpu"), [answer], CHATS[1:2], atol=2e-3)


def test_sections_that_do_not_fill_a_head_are_refused(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 3, 4]}
    with pytest.raises(SpecdecError, match="add up to 8"):
        load_target(save_qwen_vl(tmp_path, "qwen2_5_vl", rope_parameters=rope), "cpu")


def test_quantization_reads_what_transformers_does(model):
    rows = [(model.target.frontend.encode(messages), a.token_ids) for messages, a in zip(CHATS, model.answers)]
    transcripts = Transcripts(model.target, rows)
    for _ in range(2):  # reading leaves them as they were
        logits = model.target.decoder.lm_head(transcripts.final_states())
        torch.testing.assert_close(logits, torch.cat([answer.logits for answer in model.answers]), atol=3e-4, rtol=0)


def test_the_commands(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        write_pdf(f"pdfs/{name}.pdf", [f"{name} one", f"{name} two"])
    keys = {"target": "olmocr", "target.path": str(model.folder), "target.page_edge": 48, "device": "cpu"}
    keys |= {"data.path": "pdfs", "data.held_out_documents": ["b"], "data.instruction": "Read.{image}", "out": "out"}
    keys |= {"sampling.max_tokens": 12, "wandb.mode": "disabled", "evaluate.timed_prompts": 1}
    call("run", keys | {"train.steps": 2, "train.dtype": "float32"})
    evaluation = json.loads(Path("out/eval.json").read_text())
    assert evaluation["identical"] == len(evaluation["outputs"]) == 2

    call("generate", keys | {"data.path": "pdfs/b.pdf", "drafter.path": "out/drafter"})
    texts = {output["name"]: output["text"] for output in evaluation["outputs"]}
    assert Path("out/pages/b.pdf/0002.txt").read_bytes().decode() == texts["b.pdf:2"] + "\n"

    call("export", keys | {"drafter.path": "out/drafter", "out": "exported", "export.measure": False})
    assert "vllm serve" in capsys.readouterr().out

    call("quantize", keys | {"quant": "fp8", "out": "small"})
    small = load_target("small/target", "cpu")
    recorder = FeatureRecorder([small.config.layers - 1])
    [output] = Engine(small, recorder, EngineSettings(**SIZES)).generate(CHATS[2:3], SamplingParams(1))
    original = model.reference(**reference_inputs(CHATS[2])).logits[0]
    assert 0 < (small.decoder.lm_head(recorder.read(output)) - original).norm() < 0.3 * original.norm()
