"""Docling itself, with its stock presets, against a whole server whose target knows one page by heart."""

from itertools import pairwise

import pytest
import torch
from docling.backend.pypdfium2_backend import PyPdfiumDocumentBackend
from docling.datamodel import vlm_model_specs
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline
from serving import CHAT, serving, user
from tiny_vision import image_processor, save_image_target, write_pdf
from transformers import AutoModelForImageTextToText

from specdec.data.reading import read_samples
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend

TAGS = ["<doctag>", "<title>", "<loc_30>", "<loc_10>", "<loc_200>", "<loc_40>", "Rainfall", "</title>", "<text>"]
TAGS += ["<loc_31>", "<loc_50>", "<loc_400>", "<loc_80>", "Wetter", "!", "</text>", "</doctag>"]


def save_reciter(folder):
    """Its layers add nothing, so each token leads to the next of TAGS, and any other to the first."""
    processor, model = image_processor(), AutoModelForImageTextToText.from_pretrained(save_image_target(folder))
    processor.tokenizer.add_tokens([tag for tag in TAGS if tag.startswith("<")], special_tokens=True)
    processor.tokenizer.add_tokens(["Rainfall", "Wetter"])
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    tokens = processor.tokenizer.convert_tokens_to_ids([*TAGS, processor.tokenizer.eos_token])
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
    with torch.no_grad():
        for layer in model.model.text_model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        embedding[:], head[:] = torch.eye(embedding.shape[1])[0], 0
        head[tokens[0], 0] = 1
        for place, (token, following) in enumerate(pairwise(tokens), 1):
            embedding[token], head[following, place] = torch.eye(embedding.shape[1])[place], 1
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # what Docling thinks of its older presets
def test_docling_converts_a_page_with_only_the_url_changed_and_the_record_has_it(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    target, pdf = save_reciter(tmp_path / "target"), write_pdf(tmp_path / "a.pdf", ["Rainfall"], size=(200, 100))
    with serving(target, f"server.record={tmp_path}/kept/pages.jsonl") as server:
        url = server.url + CHAT
        presets = [
            VlmConvertOptions.from_preset("granite_docling", engine_options=ApiVlmEngineOptions(url=url)),
            vlm_model_specs.GRANITEDOCLING_VLLM_API.model_copy(update={"url": url}),
            vlm_model_specs.GRANITEDOCLING_OLLAMA.model_copy(update={"url": url}),
        ]
        for preset in presets:
            options = VlmPipelineOptions(vlm_options=preset, enable_remote_services=True)
            pages = PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options, backend=PyPdfiumDocumentBackend)
            result = DocumentConverter([InputFormat.PDF], {InputFormat.PDF: pages}).convert(pdf)
            assert (result.document.export_to_markdown(), result.errors) == ("# Rainfall\n\nWetter!", [])
        assert server.ask(CHAT, {"model": "gpt-4o", "messages": user("a")}).status_code == 404
        read = server.metrics()["prompt_tokens_total"]

    moved = (tmp_path / "kept").rename(tmp_path / "moved")
    samples, frontend = read_samples(moved / "pages.jsonl"), Frontend(read_target_config(target))
    prompts = [frontend.encode(sample.prompt()) for sample in samples]
    assert sum(len(prompt.token_ids) for prompt in prompts) == read and all(len(prompt.tiles) for prompt in prompts)
    assert len(samples) == 3 and samples[0].response() == "".join(TAGS[:-1])
    assert 0 < len([*(moved / "pages.jsonl.images").glob("*.png")]) < 3  # the same page is kept once
