import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_vision import TILE, TOKENS_PER_TILE, image_processor, save_image_target, write_pdf
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForImageTextToText

from specdec import Engine, SamplingParams
from specdec.data.encoding import encode_samples
from specdec.data.reading import read_samples
from specdec.errors import SpecdecError
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend
from specdec.targets.target import load_target

DOCLING = "ibm-granite/granite-docling-258M"


@pytest.fixture(scope="module", params=["idefics3", "smolvlm"])
def folder(request, tmp_path_factory):
    return save_image_target(tmp_path_factory.mktemp(request.param), request.param)


def noise(width, height, grey=False):
    pixels = np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), dtype=np.uint8)
    pixels[::3], pixels[1::5], pixels[2::7] = 255, pixels[1::5, :, :1], pixels[2::7, :1]  # blank, grey and flat rows
    return Image.fromarray(pixels[..., 0] if grey else pixels).convert("RGB")


def chat(*parts):
    typed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": typed}]


def reference_inputs(processor, messages, **options):
    images = [part["image"] for part in messages[0]["content"] if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    layout = {"images": [images], "input_data_format": "channels_last"} if images else {}
    return processor(text=text, add_special_tokens=False, return_tensors="pt", **layout, **options)


def reference_tokens(model, processor, messages, count):
    inputs = reference_inputs(processor, messages)
    # granite-docling turns the cache off, and would run its tower again for every token.
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, use_cache=True)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def assert_encodes_as_the_processor(frontend, messages):
    expected = reference_inputs(frontend.processor, messages, do_rescale=False, do_normalize=False, do_pad=False)
    encoded = frontend.encode(messages)
    assert encoded.token_ids == expected["input_ids"][0].tolist()
    torch.testing.assert_close(encoded.tiles, expected["pixel_values"][0], rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_image_splitting": False},
        {"do_resize": False},
        {"resample": 2},
        {"max_image_size": {"longest_edge": 26}},
    ],
)
def test_tiles_and_ids_equal_the_processors(folder, options):
    frontend = Frontend(read_target_config(folder))
    vars(frontend.processor.image_processor).update(options)
    rng = random.Random(0)
    sizes = [(32, 32), (64, 64), (64, 33), (300, 5), (5, 300)]
    sizes += [(rng.randint(4, 150), rng.randint(4, 150)) for _ in range(25)]
    for first, second in zip(sizes, sizes[::-1]):
        assert_encodes_as_the_processor(frontend, chat("a", noise(*first), "b", noise(*second, grey=True)))


@pytest.mark.parametrize("size", [(1, 1), (9, 1), (1, 9), (3, 3)])
def test_an_image_of_a_few_pixels_keeps_its_colour(folder, size):
    tiles = Frontend(read_target_config(folder)).encode(chat(Image.new("RGB", size, (10, 20, 30)))).tiles
    assert tiles.transpose(0, 1).flatten(1).unique(dim=1).tolist() == [[10], [20], [30]]


def test_a_mixed_batch_equals_transformers(folder):
    prompts = [chat("only text"), chat(noise(50, 70), "one"), chat("a", noise(90, 20), "b", noise(40, 40, True), "c")]
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float64)
    expected = [reference_tokens(model, image_processor(), prompt, 12) for prompt in prompts]
    assert expected[1] != reference_tokens(model, image_processor(), chat(noise(50, 71), "one"), 12)
    for chunk in (TOKENS_PER_TILE - 1, 512):  # the first cuts through every tile
        engine = Engine.from_pretrained(folder, device="cpu", dtype="float64", max_len=256, prefill_tokens=chunk)
        outputs = engine.generate(prompts, SamplingParams(max_tokens=12, temperature=0))
        assert [output.token_ids for output in outputs] == expected


def test_the_tower_equals_transformers_and_reads_nothing_back(folder):
    target, messages = load_target(folder, "cpu", "float32"), chat(noise(50, 70))
    tiles, calls = target.frontend.encode(messages).tiles, []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append((str(op), kwargs or {}))
            return op(*args, **kwargs or {})

    with Record():
        [embeddings] = target.vision([tiles])
    model = AutoModelForImageTextToText.from_pretrained(folder).model
    expected = model.get_image_features(reference_inputs(image_processor(), messages)["pixel_values"]).pooler_output
    torch.testing.assert_close(embeddings, torch.cat(list(expected)).view_as(embeddings), rtol=1e-4, atol=1e-4)
    assert not [name for name, _ in calls if any(word in name for word in ("_local_scalar", "nonzero", "index"))]
    assert {kwargs.get("attn_mask") for name, kwargs in calls if "flash_attention" in name} == {None}


def test_a_white_tile_is_read_only_once(folder):
    tower, read = load_target(folder, "cpu", "float32").vision, []
    tiles = torch.full((4, 3, TILE, TILE), 255, dtype=torch.uint8)
    tiles[1, 2, 3, 5], tiles[3, 0, 0, 0] = 254, 0
    expected = tower.embed(tiles)
    tower.embed = lambda tiles, embed=tower.embed: read.append(len(tiles)) or embed(tiles)
    first, second = tower([tiles, tiles[2:3]])
    torch.testing.assert_close(first, expected.flatten(0, 1), rtol=1e-4, atol=1e-5)
    assert torch.equal(tower([tiles[:1]])[0], second) and sum(read) == 3


def test_a_grey_page_travels_as_one_channel(folder, tmp_path, device):
    target = load_target(folder, device)
    samples = read_samples(write_pdf(tmp_path / "a.pdf", ["Grey", b"1 0 0 rg 99 99 101 201 re f"]))
    samples = [replace(sample, edge=2 * TILE) for sample in samples]
    encoded = encode_samples(samples, target.frontend, 512, workers=1, pin=device.type == "cuda")
    for (sample, prompt), copies in zip(encoded, (3, 1), strict=True):
        assert torch.equal(prompt.tiles, target.frontend.encode(sample.prompt()).tiles)
        assert prompt.tiles.numel() == copies * prompt.tiles.untyped_storage().nbytes()
        assert torch.equal(*(target.vision([tiles])[0] for tiles in (prompt.tiles, prompt.tiles.contiguous())))


def test_a_config_may_name_an_attention_that_is_not_installed(tmp_path):
    path = save_image_target(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attn_implementation": "flash_attention_2"}))
    assert load_target(tmp_path, "cpu").vision.encoder.layers


def test_another_activation_equals_transformers(tmp_path):
    target = load_target(save_image_target(tmp_path, hidden_act="relu"), "cpu", "float32")
    tiles, model = target.frontend.encode(chat(noise(50, 70))).tiles, AutoModel.from_pretrained(tmp_path)
    expected = model.connector(model.vision_model(target.vision.normalize(tiles)).last_hidden_state)
    torch.testing.assert_close(target.vision([tiles])[0], expected.flatten(0, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_the_tower_never_waits_for_the_gpu(folder):
    target = load_target(folder, "cuda", "bfloat16")
    tiles = target.frontend.encode(chat(noise(50, 70))).tiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        [embeddings] = target.vision([tiles])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert embeddings.isfinite().all()


def test_the_image_marker_in_text_is_refused(folder):
    with pytest.raises(SpecdecError, match="marks images"):
        Frontend(read_target_config(folder)).encode(chat(noise(8, 8), "<image>"))


def test_docling_pages_equal_the_processors(tmp_path):
    frontend = Frontend(read_target_config(DOCLING))
    for size in [(612, 792), (595, 842), (842, 595), (300, 842)]:
        for sample in read_samples(write_pdf(tmp_path / "a.pdf", ["Grey", b"1 0 0 rg 99 99 101 201 re f"], size)):
            assert_encodes_as_the_processor(frontend, sample.prompt())


def test_docling_equals_transformers(tmp_path):
    strip = write_pdf(tmp_path / "a.pdf", ["The quick brown fox jumps over the lazy dog."], (612, 100))  # five tiles
    prompt = read_samples(strip)[0].prompt()
    engine = Engine.from_pretrained(DOCLING, device="cpu", dtype="float32", max_batch=1, max_len=512)
    [output] = engine.generate([prompt], SamplingParams(max_tokens=24, temperature=0))
    del engine
    model = AutoModelForImageTextToText.from_pretrained(DOCLING, dtype=torch.float32)
    assert output.token_ids == reference_tokens(model, Frontend(read_target_config(DOCLING)).processor, prompt, 24)
    assert "quick brown fox" in output.text
