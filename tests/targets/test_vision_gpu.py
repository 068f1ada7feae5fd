"""Idefics3's tower on its kernels and in its graphs, at real sizes but for the number of layers."""

import pytest
import torch
from tiny_vision import save_image_target
from transformers import AutoModel

from specdec.targets.families.idefics3 import TILES_AT_ONCE
from specdec.targets.target import load_target

pytestmark = pytest.mark.gpu

KEYS = "hidden_size", "intermediate_size", "num_attention_heads", "image_size", "patch_size", "scale_factor"
SIZES = {"idefics3": (768, 3072, 12, 512, 16, 4), "smolvlm": (1152, 4304, 16, 384, 14, 3)}


@pytest.fixture(scope="module", params=SIZES)
def folder(request, tmp_path_factory):
    sizes = dict(zip(KEYS, SIZES[request.param]), num_hidden_layers=2, initializer_range=0.03)
    return save_image_target(tmp_path_factory.mktemp(request.param), request.param, **sizes)


def tower_and_tiles(folder, dtype, backend, count):
    torch.manual_seed(0)
    tower = load_target(folder, "cuda", dtype, backend).vision
    side = tower.vision_model.config.image_size
    return tower, torch.randint(256, (count, 3, side, side), dtype=torch.uint8)


@pytest.mark.parametrize(("dtype", "backend"), [("bfloat16", "auto"), ("bfloat16", "triton"), ("float16", "auto")])
def test_it_rounds_no_worse_than_transformers(folder, dtype, backend):
    tower, tiles = tower_and_tiles(folder, dtype, backend, 3)
    model = AutoModel.from_pretrained(folder, dtype=dtype).cuda().requires_grad_(False)
    pixels = tower.normalize(tiles.cuda()).to(model.dtype)
    theirs = model.connector(model.vision_model(pixels).last_hidden_state).flatten(0, 1)
    model, positions = model.float(), tower.encoder.positions.float()  # which ones it looks up depends on the dtype
    model.vision_model.embeddings.position_embedding.register_forward_hook(lambda *_: positions)
    truth = model.connector(model.vision_model(pixels.float()).last_hidden_state).flatten(0, 1)
    assert (tower([tiles])[0] - truth).norm() < 1.1 * (theirs - truth).norm() < 0.03 * truth.norm()


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_tiles_embeddings_do_not_depend_on_its_pass(folder, backend):
    tower, tiles = tower_and_tiles(folder, "bfloat16", backend, TILES_AT_ONCE["cuda"] + 2)
    tiles[-3] = 255
    (whole,) = tower([tiles])
    for count in (1, 2, 3, 7, 13, 17):
        (part,) = tower([tiles[-count:]])
        assert torch.equal(part, whole[-len(part) :])
    assert torch.equal(tower.embed(tiles.cuda()).flatten(0, 1), whole), "nor on the graphs, or on its being white"
