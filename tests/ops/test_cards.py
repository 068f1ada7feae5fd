"""What each card would launch, against its limits. test_cards_gpu.py runs those settings."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from ops.cards import CARDS, pretend
from ops.compile_for_cards import ATTENTION, CASES, FLA_DIFFERS
from ops.compiling import fits, kernels_of

from specdec.drafters.dflash.attention import SMALL_HEADS, flex_options
from specdec.errors import SpecdecError
from specdec.ops.attention import kernel as attention
from specdec.ops.card import Card, card_of
from specdec.ops.delta import MAX_WINDOW, DeltaShape, ring_size
from specdec.ops.replay_verify import cuda
from specdec.ops.table import choose_ops, load_ops
from specdec.quant.layers import check_device

SPILLED_BYTES = 256  # the settings are tuned for Hopper, whose products leave more registers free
GPU = torch.device("cuda", 7)  # never used, so what is cached of it harms no other test


@pytest.fixture(scope="module")
def compiled():
    return kernels_of("ops.compile_for_cards")


@pytest.mark.parametrize(("capability", "case"), CASES)
def test_attention_compiles_and_fits(compiled, capability, case):
    (kernel,) = (kernel for kernel in compiled if (kernel["card"], kernel["case"]) == (capability, case))
    assert fits(kernel, SPILLED_BYTES), kernel
    assert kernel["early"] == kernel["waits"] == (capability >= 90)

    dtype, width, heads, kv_heads, dim, *_ = ATTENTION[case]
    sizes = dim, dtype.itemsize, CARDS[capability]
    assert kernel["shared"] <= attention.shared_bytes(
        attention.choose_launch(width * heads // kv_heads, *sizes), *sizes
    )


def test_hoppers_settings_would_not_fit_a_small_card(compiled):
    (kernel,) = (kernel for kernel in compiled if kernel["case"] == "Hopper's settings")
    assert not fits(kernel, SPILLED_BYTES) and kernel["shared"] > CARDS[86].shared_bytes


def test_picking_spills_on_no_card(compiled):
    spills = {kernel["card"]: kernel["spilled"] for kernel in compiled if kernel["case"] == "pick"}
    assert spills == dict.fromkeys(CARDS, 0)


@pytest.mark.parametrize("capability", FLA_DIFFERS)
def test_the_prefill_of_hybrids_compiles_and_fits(compiled, capability):
    kernels = [kernel for kernel in compiled if (kernel["card"], kernel["case"]) == (capability, "fla")]
    assert len({kernel["kernel"] for kernel in kernels}) == 4
    for kernel in kernels:
        assert fits(kernel, SPILLED_BYTES) and kernel["fused"], kernel


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it reaches into the Inductor of CI's torch")
def test_the_attention_of_training_compiles_and_fits():
    kernels = kernels_of("ops.compile_flex", "80,256", "86,256", "89,128", "120,256")
    assert [kernel["kernel"] for kernel in kernels] == 4 * ["triton_flex_attention", "triton_flex_attention_backward"]
    for kernel in kernels:
        assert fits(kernel, spilled_bytes=float("inf")), kernel  # PyTorch's kernel spills with its own tiles too


@pytest.mark.parametrize("capability", [90, 100])
def test_large_cards_keep_the_tuned_settings(capability):
    card = CARDS[capability]
    for queries, dim, size in product([1, 16, 17, 256, 257], range(8, 257, 8), [2, 4]):
        assert attention.choose_launch(queries, dim, size, card) == attention.tuned_launch(queries, dim, size)
        assert flex_options(dim, size, card.shared_bytes) == (SMALL_HEADS if dim <= 64 and size == 2 else None)


@pytest.mark.parametrize("card", CARDS.values())
def test_heads_of_any_real_size_get_a_tile_and_absurd_ones_a_refusal(card):
    for queries, dim, size in product([1, 17, 257], range(8, 513, 8), [2, 4]):
        if dim * size <= 1024:
            launch = attention.choose_launch(queries, dim, size, card)
            assert min(launch.queries, launch.keys) >= 16
            assert attention.shared_bytes(launch, dim, size, card) <= card.shared_bytes
    with pytest.raises(SpecdecError, match="heads of size 4096 do not fit"):
        attention.choose_launch(1, 4096, 2, card)


def test_the_cuda_kernel_of_hybrids_fits_every_card():
    least = min(card.shared_bytes for card in CARDS.values())
    sizes = product(range(16, 129, 16), [64, 128, 256], [1, 16, MAX_WINDOW], [True, False])
    for key_dim, value_dim, window, few_blocks in sizes:
        shape = DeltaShape(16, 32, key_dim, value_dim)
        variant = cuda.Variant(shape, ring_size(window), -(-window // 16), False, few_blocks)
        assert variant.stages >= 1 and variant.shared_bytes <= least


def test_a_card_is_described_by_the_device(monkeypatch):
    gpu = SimpleNamespace(major=8, minor=9, shared_memory_per_block_optin=101376, multi_processor_count=58)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: gpu)
    assert card_of.__wrapped__(GPU) == CARDS[89]


def test_a_card_before_ampere_is_refused_the_kernels(monkeypatch):
    pretend(Card(75, 64 * 1024, 40), monkeypatch.setattr)
    with pytest.raises(SpecdecError, match=r"sm_80 .* this one is sm_75: use target.backend=reference"):
        choose_ops("auto", GPU, torch.float16)
    assert choose_ops("reference", GPU, torch.float16).backend == "reference"


@pytest.mark.parametrize("capability", [80, 86])
def test_a_card_without_fp8_is_refused_the_quantized_kernels(capability, monkeypatch):
    pretend(CARDS[capability], monkeypatch.setattr)
    with pytest.raises(SpecdecError, match="need a GPU with FP8"):
        check_device(torch.device("cuda", capability), load_ops("triton"))
