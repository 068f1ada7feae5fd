import logging
import shutil

import pytest
import torch
from ops import emulator
from ops.cards import pretend
from ops.cases import on_gpu
from ops.delta_cases import delta_inputs, drift, filled_ring, random_trees, recurrence, relative_error, rows_batch, take

from specdec.errors import SpecdecError
from specdec.ops import nvrtc
from specdec.ops.card import card_of
from specdec.ops.delta import FLUSH_AFTER, Convolution, DeltaShape, Ring, ring_size
from specdec.ops.replay_commit import kernel as commit_kernel
from specdec.ops.replay_commit import reference as commit_reference
from specdec.ops.replay_verify import cuda, kernel, reference
from specdec.ops.table import choose_ops, load_ops

QWEN = DeltaShape(16, 32, 128, 128)
FULL_HEADS, SMALL = DeltaShape(2, 4, 128, 128), DeltaShape(1, 2, 48, 64)
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
CUDA_KERNELS = [pytest.param(emulator.replay_verify, "cpu", marks=needs_compiler), on_gpu(cuda.replay_verify, "cuda")]


def check(verify, shape, window, width, counts, dtype, device, tree=False, change=None, **input_settings):
    """Against the reference, over the output and all of the ring: what must not be touched is NaN, and stays so."""
    ring, batch = filled_ring(shape, window, counts, width, dtype, device)
    expected_ring = Ring(*(x.clone() for x in ring))
    inputs = delta_inputs(shape, len(counts) * width, dtype, device, **input_settings)
    if change:
        change(inputs)
    batch.ancestors = random_trees(len(counts), width).to(device) if tree else None
    out, expected = verify(inputs, ring, batch), reference.replay_verify(inputs, expected_ring, batch)
    assert expected.isfinite().all()
    for actual, wanted in zip([out, *ring], [expected, *expected_ring]):
        assert relative_error(actual, wanted) < (2e-5 if actual.dtype == torch.float32 else 1e-3)


def check_with_convolution(verify, shape, window, width, device, tree=False, dtype=torch.bfloat16):
    """Two rows are so short that the convolution reaches before their starts. What it must not read is NaN."""
    ring, batch = filled_ring(shape, window, [0, 2, 17, 16 + window], width, dtype, device)
    ring.folded[batch.slots[:2]], batch.starts[:2] = 0, torch.tensor([0, 2])
    for part in ring[1:4]:
        part[batch.slots[1], :, :2] = -0.1
    size = shape.taps - 1 + window
    history = torch.full((5, size, shape.channels), torch.nan)
    for slot, start in zip(batch.slots.tolist(), batch.starts.tolist()):
        for index in range(max(0, start - shape.taps + 1), start):
            history[slot, index % size].normal_()
    weight, history = (x.to(device, dtype) for x in (torch.randn(shape.channels, shape.taps) / 2, history))
    inputs = delta_inputs(shape, 4 * width, dtype, device, likeness=1.0)
    batch.ancestors = random_trees(4, width).to(device) if tree else None

    expected_ring, expected_history = Ring(*(x.clone() for x in ring)), history.clone()
    expected = reference.replay_verify(inputs, expected_ring, batch, Convolution(weight, expected_history))
    out = verify(inputs, ring, batch, Convolution(weight, history))
    assert expected.isfinite().all() and relative_error(history, expected_history) == 0
    for actual, wanted in zip([out, *ring], [expected, *expected_ring]):
        assert relative_error(actual, wanted) < (2e-5 if actual.dtype == torch.float32 else 1e-3)


def test_a_tree_gives_each_node_the_output_of_its_own_path():
    shape, width = DeltaShape(1, 2, 8, 12), 32
    ring, batch = filled_ring(shape, width, [20], width, torch.float64)
    inputs, batch.ancestors = delta_inputs(shape, width, torch.float64), random_trees(1, width)
    state = reference.replay(ring, batch.slots, batch.starts)[0][0]
    for out, mask in zip(reference.replay_verify(inputs, ring, batch), batch.ancestors[0].tolist()):
        *_, (expected, _) = recurrence(take(inputs, [s for s in range(width) if mask >> s & 1]), state)
        assert relative_error(out, expected) < 1e-12


@pytest.mark.parametrize(
    ("shape", "window", "width", "dtype", "tree"),
    [
        (DeltaShape(1, 1, 8, 12), 1, 1, torch.float32, False),
        (DeltaShape(2, 4, 24, 40), 16, 16, torch.float32, False),
        (DeltaShape(1, 3, 16, 8), 16, 2, torch.float16, False),
        (DeltaShape(1, 2, 8, 12), 32, 19, torch.float32, False),
        (DeltaShape(1, 2, 8, 12), 32, 32, torch.float32, True),
        on_gpu(QWEN, 16, 16, torch.bfloat16, False),
        on_gpu(QWEN, 32, 27, torch.bfloat16, True),
    ],
)
def test_triton_matches_the_reference(shape, window, width, dtype, tree, device):
    check(kernel.replay_verify, shape, window, width, [0, 16, 17, 16 + window], dtype, device, tree, likeness=1.0)


def test_triton_convolves_first(device):
    check_with_convolution(kernel.replay_verify, DeltaShape(1, 1, 8, 12), 4, 3, device, dtype=torch.float32)


@pytest.mark.parametrize(("verify", "where"), CUDA_KERNELS)
class TestCudaKernel:
    @pytest.mark.parametrize("window", [16, 32])
    def test_every_history_length(self, verify, where, window):
        check(verify, SMALL, window, window, range(FLUSH_AFTER + window + 1), torch.bfloat16, where)

    def test_every_width(self, verify, where):
        for width in range(1, 33):
            window = 16 if width <= 16 else 32
            check(verify, SMALL, window, width, [width % 17, 16 + width], torch.bfloat16, where)

    @pytest.mark.parametrize(
        ("shape", "window", "width", "tree"),
        [
            (FULL_HEADS, 16, 16, False),
            (FULL_HEADS, 32, 31, True),
            (DeltaShape(1, 3, 128, 192), 1, 1, False),
            (DeltaShape(2, 2, 16, 256), 21, 9, True),
        ],
    )
    def test_shapes_and_trees(self, verify, where, shape, window, width, tree):
        check(verify, shape, window, width, [0, 16, 17, 16 + window], torch.bfloat16, where, tree, likeness=1.0)

    @pytest.mark.parametrize(
        ("shape", "window", "widths", "tree"),
        [
            (FULL_HEADS, 16, [16, 1], False),
            (FULL_HEADS, 32, [32, 19], True),
            (DeltaShape(1, 2, 96, 192, taps=3), 5, [5, 2], True),
        ],
    )
    def test_the_convolution(self, verify, where, shape, window, widths, tree):
        for width in widths:
            check_with_convolution(verify, shape, window, width, where, tree)

    @pytest.mark.parametrize(
        "change",
        [
            lambda inputs: (inputs.qkv[:, :96].copy_(inputs.qkv[0, :96].clone()), inputs.b.fill_(9)),  # a repeated key
            lambda inputs: inputs.qkv[::3].zero_(),
            lambda inputs: inputs.qkv.mul_(10 ** torch.linspace(-4, 4, 64, device=inputs.a.device)[:, None]),
            lambda inputs: (inputs.a[::5].fill_(100), inputs.a[1::5].fill_(-100), inputs.b[::3].fill_(-100)),
            lambda inputs: inputs.a_log.fill_(3),
        ],
    )
    def test_extreme_inputs(self, verify, where, change):
        check(verify, SMALL, 32, 32, [5, 40], torch.bfloat16, where, change=change)

    def test_rows_that_share_a_slot_leave_the_others_alone(self, verify, where):
        ring, batch = filled_ring(SMALL, 16, [20, 30], 16, torch.bfloat16, where)
        inputs, alone = delta_inputs(SMALL, 64, torch.bfloat16, where), Ring(*(x.clone() for x in ring))
        slots, starts = (x[[0, 1, 1, 1]].tolist() for x in (batch.slots, batch.starts))
        out = verify(inputs, ring, rows_batch(slots, starts, [16] * 4, where))
        assert torch.equal(
            out[:16], verify(take(inputs, slice(16)), alone, rows_batch(slots[:1], starts[:1], [16], where))
        )
        assert all(relative_error(x[slots[0]], y[slots[0]]) == 0 for x, y in zip(ring[:4], alone))


@pytest.mark.parametrize(
    ("verify", "shape", "where"),
    [
        pytest.param(emulator.replay_verify, SMALL, "cpu", marks=needs_compiler),
        on_gpu(cuda.replay_verify, FULL_HEADS, "cuda"),
        on_gpu(kernel.replay_verify, FULL_HEADS, "cuda"),
    ],
)
def test_the_state_does_not_drift_in_8000_tokens(verify, shape, where):
    errors = drift(verify, shape, where)
    assert max(errors) < 3e-3
    assert errors[-1] < 1.1 * errors[3]


@pytest.mark.gpu
def test_a_graph_replays_the_cuda_kernel_with_new_inputs():
    ring, batch = filled_ring(QWEN, 16, [3, 24], 16, torch.bfloat16, "cuda")
    inputs, eager = delta_inputs(QWEN, 32, torch.bfloat16, "cuda"), Ring(*(x.clone() for x in ring))
    cuda.replay_verify(inputs, Ring(*(x.clone() for x in ring)), batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cuda.replay_verify(inputs, ring, batch)
    inputs.qkv.normal_()
    graph.replay()
    assert torch.equal(out, cuda.replay_verify(inputs, eager, batch))


def test_commit_moves_only_the_cursors_of_rows_that_flushed(device):
    for commit in commit_reference.replay_commit, commit_kernel.replay_commit:
        folded = torch.tensor([100, 5, 7, 0, 9], device=device)
        commit(folded, rows_batch([2, 0, 1, 3, 3], [24, 116, 37, 0, 0], [4] * 5, device))
        assert folded.tolist() == [100, 37, 24, 0, 9]


@pytest.mark.parametrize(
    ("arch", "window"),
    [("sm_80", 16), ("sm_86", 32), ("sm_89", 16), ("sm_90a", 16), ("sm_90a", 32), ("sm_100a", 16), ("sm_120", 32)],
)
def test_nvrtc_builds_the_kernel_once(arch, window, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = cuda.Variant(QWEN, ring_size(window), window // 16, window == 32, few_blocks=False).source()
    cubin = nvrtc.build(source, arch)
    assert cubin.startswith(b"\x7fELF") and b"replay_verify" in cubin
    monkeypatch.setattr("cuda.core.Program", None)
    assert nvrtc.build(source, arch) == cubin


def test_a_damaged_or_unwritable_cache_costs_only_a_build(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = 'extern "C" __global__ void one(int* x) { *x = 1; }'
    cubin = nvrtc.build(source, "sm_80")
    (path,) = nvrtc.cache_folder().iterdir()
    path.write_bytes(cubin[:100])
    assert nvrtc.build(source, "sm_80") == cubin
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert nvrtc.build(source, "sm_80") == cubin
    assert "cannot be cached" in caplog.text


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [(SMALL, torch.float32, "not float32"), (DeltaShape(1, 1, 24, 64), torch.bfloat16, "not 24 and 64")],
)
def test_the_cuda_backend_refuses_what_it_cannot_do(shape, dtype, cause):
    with pytest.raises(SpecdecError, match=cause):
        check(load_ops("cuda").replay_verify, shape, 4, 4, [1], dtype, "cpu")


def test_auto_says_once_that_it_takes_triton(device, caplog, monkeypatch):
    pretend(card_of(device), monkeypatch.setattr)
    cuda.serves.cache_clear()
    verify = choose_ops("auto", torch.device("cuda"), torch.float32).replay_verify
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            check(verify, DeltaShape(1, 1, 8, 12), 1, 1, [3], torch.float32, device)
    assert caplog.text.count("Verifying with the Triton kernel") == 1


@pytest.mark.parametrize(("capability", "cause"), [((9, 0), None), ((7, 5), "sm_80"), ((99, 0), "cannot compile")])
def test_a_gpu_that_cannot_be_served_is_named(capability, cause, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    reason = nvrtc.why_unavailable(torch.device("cuda"))
    assert cause in reason if cause else reason is None


def test_the_cuda_backend_needs_a_gpu():
    with pytest.raises(SpecdecError, match="needs an NVIDIA GPU"):
        choose_ops("cuda", torch.device("cpu"), torch.bfloat16)
