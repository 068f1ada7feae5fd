"""The quantized GEMM and the fused producers against their references, and through the real compiler."""

from functools import partial

import pytest
import torch
import triton.language as tl
from ops.cards import CARDS, pretend
from ops.cases import among_nans, as_torch, assert_close, convert, on_gpu, paged_inputs
from ops.compiling import fits, kernels_of
from triton.runtime import interpreter

from specdec.bench import quantized as quantized_bench
from specdec.ops.formats import InputFormat, Quantized, unpack_fp4
from specdec.ops.quantized_linear import kernel
from specdec.ops.table import load_ops
from specdec.quant.rounding import round_to_nearest

KERNELS, REFERENCES = load_ops("triton"), load_ops("reference")
WITH_FP8 = [89, 90, 100, 120]


@pytest.fixture(autouse=True)
def faithful_interpreter(monkeypatch, interpreter_loop_bounds):
    """The interpreter rounds to FP8 wrongly and has no BF16 arithmetic, so torch does those for it."""
    builder = interpreter.InterpreterBuilder
    multiply, dot = builder.create_fmul, builder.create_dot

    def wide(x):
        return interpreter.TensorHandle(as_torch(x.data, x.dtype.scalar).float().numpy(), tl.float32)

    def multiply_any(self, a, b):
        if a.dtype.scalar != tl.bfloat16:
            return multiply(self, a, b)
        return interpreter.TensorHandle(convert(wide(a).data * wide(b).data, tl.float32, tl.bfloat16), tl.bfloat16)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(builder, "create_fmul", multiply_any)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest))
    torch.manual_seed(0)


def input_format(format, device):
    return InputFormat(torch.tensor([0.01], device=device) if format == "nvfp4" else None)


def gemm_inputs(rows, channels, depth, format, rounded, dtype, device):
    x, weight = (
        torch.randn(count, depth, device=device) * torch.rand(count, 1, device=device) for count in (rows, channels)
    )
    weight[1] = 0
    x = REFERENCES.quantize(x.to(dtype), input_format(format, device) if rounded else None)
    return x, round_to_nearest((weight / depth**0.5).to(dtype), format)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize(
    ("rows", "channels", "depth", "dtype"),
    [
        (3, 70, 1040, torch.bfloat16),  # split in two, with ragged edges on every side
        (70, 24, 256, torch.float16),
        (17, 33, 48, torch.float32),
        on_gpu(16, 2560, 9216, torch.bfloat16),
        on_gpu(128, 12352, 2560, torch.bfloat16),
        on_gpu(1000, 960, 576, torch.bfloat16),
    ],
)
def test_the_gemm_matches_the_reference(rows, channels, depth, dtype, format, rounded, device):
    """On Blackwell, NVFP4 with rounded activations takes the native path."""
    x, weight = gemm_inputs(rows, channels, depth, format, rounded, dtype, device)
    bias = None if rows == 70 else torch.randn(channels, dtype=dtype, device=device) / 8
    actual, expected = (ops.quantized_linear(x, weight, bias) for ops in (KERNELS, REFERENCES))
    on_fp8_cores = device.type == "cuda" and format == "fp8" and rounded  # which add with fewer bits
    assert_close(*(out.bfloat16() if on_fp8_cores else out for out in (actual, expected)))
    assert (actual.float() - expected.float()).norm() < 0.006 * expected.float().norm()
    assert torch.equal(KERNELS.quantized_linear(x, weight, bias), actual)
    assert not kernel.arrival_counters(actual.device).any()


@pytest.mark.parametrize("capability", [100, 120])
def test_the_native_path_gives_dot_scaled_its_operands(capability, monkeypatch, device):
    """The interpreter lacks the instruction, so it gets one that follows Triton's description of it."""
    if device.type == "cuda":
        pytest.skip("the test above runs the real one, where there is one")

    def dot_scaled(left, left_scales, left_format, right, right_scales, right_format, total):
        assert left_format == right_format == "e2m1"
        codes = torch.from_numpy(left.handle.data.copy()), torch.from_numpy(right.handle.data.T.copy())
        scales = (as_torch(own.handle.data, own.dtype).float() for own in (left_scales, right_scales))
        a, b = (unpack_fp4(own) * scale.repeat_interleave(16, 1) for own, scale in zip(codes, scales))
        return tl.tensor(interpreter.TensorHandle(total.handle.data + (a @ b.T).numpy(), tl.float32), total.type)

    pretend(CARDS[capability], monkeypatch.setattr)
    monkeypatch.setattr(tl, "dot_scaled", dot_scaled)
    x, weight = gemm_inputs(5, 130, 2064, "nvfp4", True, torch.float32, device)
    assert_close(KERNELS.quantized_linear(x, weight, None), REFERENCES.quantized_linear(x, weight, None))


def producer(name, dtype, device):
    random = partial(torch.randn, dtype=dtype, device=device)
    if name.startswith("attention"):
        rows = {"attention": [(520, 2), (3, 1)], "attention_whole": [(2, 3)], "attention_long": [(1300, 1)]}[name]
        q, keys, values, batch = paged_inputs(rows, 3, 1, 48, 32, dtype, device)
        return partial(KERNELS.attention, q, keys, values, batch, True, None, among_nans(random(q.shape)))
    x = among_nans(random(4, 1072))
    x[1], x[2, :16], x[3, 20] = 0, 0, 300  # an empty row, an empty block, and a value that NVFP4 clips
    return {
        "quantize": partial(KERNELS.quantize, x),
        "add_norm": partial(lambda *inputs, into: KERNELS.add_norm(*inputs, into)[0], x, x.float(), random(1072), 1e-6),
        "silu_mul": partial(KERNELS.silu_mul, torch.cat([x, random(4, 1072)], dim=1)),
        "gated_norm": partial(KERNELS.gated_norm, random(4, 11, 32), x[:, :352], random(32), 1e-6),
        "gated_norm_odd": partial(KERNELS.gated_norm, random(4, 2, 24), x[:, :48], random(24), 1e-6),
        "local_conv": partial(KERNELS.local_conv, x, random(2, 1072), random(4, 2, 67), 2),
    }[name]


@pytest.mark.parametrize("dtype", [torch.float16, on_gpu(torch.bfloat16)])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize(
    "name",
    [
        "quantize",
        "add_norm",
        "silu_mul",
        "gated_norm",
        "gated_norm_odd",
        "local_conv",
        "attention",
        "attention_whole",
        "attention_long",
    ],
)
def test_a_fused_producer_writes_what_the_reference_makes_of_its_plain_result(name, format, dtype, device):
    produce, into = producer(name, dtype, device), input_format(format, device)
    actual, expected = produce(into=into), REFERENCES.quantize(produce(into=None), into)
    assert isinstance(actual, Quantized) and (actual.format, actual.dtype) == (format, dtype)
    # Attention sums and gates in another order, and a GPU may contract other products: a last bit can tip a code.
    exact = name == "quantize" or (device.type == "cpu" and not name.startswith("attention"))
    torch.testing.assert_close(actual.row_scales, expected.row_scales, atol=0, rtol=0 if exact else 0.01)
    assert (actual.unscaled() != expected.unscaled()).float().mean() <= (0 if exact else 0.1)
    assert (actual.expand() - expected.expand()).float().norm() <= 0.04 * expected.expand().float().norm()


def test_every_tie_goes_to_the_even_code(device):
    x = torch.arange(-24, 24, device=device).div(4).view(6, 8).repeat(1, 2)
    x[:, -1] = 6
    into = InputFormat(torch.ones(1, device=device))
    assert torch.equal(KERNELS.quantize(x, into).unscaled(), REFERENCES.quantize(x, into).unscaled())


def test_the_benchmarks_run_what_they_name(monkeypatch, device):
    if device.type == "cpu":
        monkeypatch.setattr(quantized_bench, "time_layers", lambda run, layers: (run(0), 1.0)[1])
        monkeypatch.setattr(quantized_bench, "kernel_ops", lambda device: REFERENCES)
    monkeypatch.setattr(quantized_bench, "MATRICES", {"up": (2, 64, 128), "down": (3, 32, 128)})
    settings = quantized_bench.QuantizedSettings([16], list(quantized_bench.GEMMS), [[16, 64, 64, 4, 2, 132]])
    fusions = quantized_bench.time_fusions(settings, device)
    assert len(fusions) == 10 and all(row["fused"] > 0 < row["unfused"] for row in fusions)
    monkeypatch.setattr(quantized_bench, "kernel_ops", lambda device: KERNELS)
    gemms = quantized_bench.time_gemms(settings, device)
    assert [row["launch"] for row in gemms if row["gemm"] == "fp8"] == ["default", "16,64,64,4,2,132"]
    assert len(gemms) == 11 and all(row["microseconds"] == row["up"] + row["down"] > 0 for row in gemms)


@pytest.fixture(scope="module")
def compiled():
    return kernels_of("quant.compile_quantized", *WITH_FP8)


@pytest.mark.parametrize("capability", WITH_FP8)
def test_the_kernels_compile_to_the_instructions_that_they_are_for(compiled, capability):
    kernels = [kernel for kernel in compiled if kernel["card"] == capability]
    assert len(kernels) >= 8
    for found in kernels:
        assert found["has_instruction"] and found["fused"] and fits(found), found
