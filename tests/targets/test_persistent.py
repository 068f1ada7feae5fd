"""The persistent kernel against the decoder in float32, and the engines that use it."""

from dataclasses import replace
from random import Random

import pytest
import torch

from specdec import Engine, SamplingParams
from specdec.cache.pages import CacheLayout
from specdec.engine.settings import EngineSettings
from specdec.ops import nvrtc
from specdec.ops.batch import Batch, locate, part_of
from specdec.ops.card import card_of
from specdec.ops.persistent.cuda import fitting_variant
from specdec.ops.persistent.layout import GROUP_COUNTS, HIDDEN, Variant
from specdec.ops.table import load_ops
from specdec.targets.config import read_target_config
from specdec.targets.persistent import PersistentDecoder, can_persist, persistent_decoder
from specdec.targets.target import empty_decoder, load_target
from tests.tiny import save_target

SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SIZES |= {"head_dim": 64, "num_hidden_layers": 2, "max_position_embeddings": 8192}
CELLS = 8192


def layout_of(device, dtype, page_size=64):
    return CacheLayout(3, CELLS // page_size, page_size, CELLS // page_size, torch.device(device), dtype)


def window(layout, start, parents, is_tree):
    """Of the request in slot 1, whose pages lie anywhere."""
    ancestors, depths = [1], [0]
    for node, parent in enumerate(parents, 1):
        ancestors.append(ancestors[parent] | 1 << node)
        depths.append(depths[parent] + 1)
    with layout.device:
        table = torch.stack([torch.randperm(layout.pages) for _ in range(layout.slots)])
        slots, starts, offsets = torch.tensor([1]), torch.tensor([start]), torch.tensor([0, len(depths)])
        indices = start + torch.tensor(depths)
        cells = locate(table, layout.page_size, slots, start + torch.arange(len(depths)))
        bits = torch.tensor([ancestors]) if is_tree else None
    return Batch(slots, starts, offsets, len(depths), indices, indices, cells, table, layout.page_size, ancestors=bits)


def error(found, expected):
    """Of the worst token."""
    return ((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), **SIZES)


@pytest.fixture(scope="module")
def target(folder, device):
    if not card_of(device).is_hopper:
        pytest.skip("needs a Hopper GPU")
    return load_target(folder, device, "bfloat16")


@pytest.fixture(scope="module")
def reference(target):
    """In float32, with the weights as BF16 has rounded them."""
    decoder = empty_decoder(target.config, load_ops("reference"), target.device, torch.float32)
    decoder.load_state_dict(target.decoder.state_dict())
    return decoder


def test_the_kernel_compiles():
    assert nvrtc.compile_cubin(Variant(30, 1e-5, GROUP_COUNTS[0]).source(), "sm_90a")[:4] == b"\x7fELF"


def test_only_what_the_kernel_is_written_for_can_persist(folder):
    config, layout = read_target_config(folder), layout_of("cpu", torch.bfloat16)

    def decoder(**changes):
        return empty_decoder(replace(config, **changes), load_ops("reference"), torch.device("meta"), layout.dtype)

    assert can_persist(decoder(), layout)
    assert persistent_decoder(decoder(), layout, ()) is None  # with the references
    for changes in ({"exact": True}, {"cache_format": "fp8"}, {"dtype": torch.float16}):
        assert not can_persist(decoder(), replace(layout, **changes))
    for changes in ({"qk_norm": True}, {"qkv_bias": True}, {"intermediate": 1024}):
        assert not can_persist(decoder(shape=replace(config.shape, **changes)), layout)
    assert not can_persist(decoder(windows=(None, 128)), layout)
    assert not can_persist(decoder(windows=(None,) * 3, recurrent=(False,) * 3), layout)
    altered = decoder()
    altered.layers[1].mlp.down_proj = torch.nn.Identity()
    assert not can_persist(altered, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("spare_groups", [0, 1])
@pytest.mark.parametrize(
    "tokens, start, is_tree, page_size, feature_layers",
    [
        (1, 0, False, 64, []),
        (1, 2048, False, 64, [0]),
        (16, 33, False, 16, [1, 0]),
        (17, 2049, True, 64, [0, 1]),
        (32, 4096, False, 128, [1]),
        (20, 4200, False, 16, [0]),
        (32, 0, False, 64, [0, 1]),
        (32, 7001, True, 64, [0, 1]),
    ],
)
def test_a_pass_is_as_near_float32_as_the_decoders_own(
    target, reference, spare_groups, tokens, start, is_tree, page_size, feature_layers
):
    torch.manual_seed(tokens)
    decoder, layout, random = target.decoder, layout_of(target.device, target.dtype, page_size), Random(tokens)
    variant = fitting_variant(2, target.config.shape.eps, target.device)
    variant = replace(variant, groups=max(variant.groups - spare_groups, GROUP_COUNTS[-1]))
    persistent = PersistentDecoder(decoder, variant, feature_layers)
    parents = [random.randrange(node) if is_tree else node - 1 for node in range(1, tokens)]
    batch, x = window(layout, start, parents, is_tree), torch.randn(tokens, HIDDEN, device=target.device).bfloat16()
    cache, wide_cache = decoder.new_cache(layout), reference.new_cache(replace(layout, dtype=torch.float32))
    cache.entries.fill_(torch.nan)
    cache.entries[:, batch.history[0, :start]] = torch.randn_like(cache.entries[:, :start])
    wide_cache.entries.copy_(cache.entries)

    expected, expected_features = reference(x.float(), batch, wide_cache, feature_layers)
    hidden, features = persistent(x, batch, cache)
    assert torch.equal(cache.entries.isnan(), wide_cache.entries.isnan())
    written = cache.entries[:, batch.cells].flatten(2)
    assert all(torch.equal(persistent(x, batch, cache)[0], hidden) for _ in range(10))
    bound = 2 * error(decoder(x, batch, cache)[0], expected)
    assert error(hidden, expected) < bound < 0.1
    assert error(written, wide_cache.entries[:, batch.cells].flatten(2)) < bound
    assert features.shape == expected_features.shape
    assert not feature_layers or error(features, expected_features) < bound


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_an_engine_takes_the_tokens_that_float32_finds_best(target, reference, graphs):
    """The shorter request ends first, and the other goes on alone."""
    engine = Engine(target, None, EngineSettings(max_batch=2, max_len=512, cache_tokens=1024, graphs=graphs))
    prompts = [Random(length).choices(range(64), k=length) for length in (100, 7)]
    output, _ = engine.generate(prompts, [SamplingParams(max_tokens=count, temperature=0.0) for count in (60, 10)])
    assert engine._runner.persistent.layers.mail.any()

    layout, ids = layout_of(target.device, torch.float32), torch.tensor(prompts[0] + output.token_ids).to(target.device)
    batch = window(layout, 0, [], False)
    batch = part_of(batch, batch.starts, len(ids) - 1)
    logits = reference.lm_head(reference(reference.embed_tokens(ids[:-1]), batch, reference.new_cache(layout))[0])
    gaps = logits.amax(dim=1) - logits.gather(1, ids[1:, None])[:, 0]
    assert gaps[99:].max() < 0.1 * logits.std()
