import logging
import os
import sys
from importlib import import_module

import numpy as np
import pytest
import torch

HAS_GPU = torch.cuda.is_available()

os.environ["WANDB_MODE"] = "offline"
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any test module is imported.
    os.environ["TRITON_INTERPRET"] = "1"

# transformers takes fla's GPU kernels if it can import them, even for tensors on a CPU. We want its PyTorch forms.
sys.modules["fla"] = None
import_module("transformers.models.qwen3_5.modeling_qwen3_5")
import_module("transformers.models.qwen3_5_moe.modeling_qwen3_5_moe")
del sys.modules["fla"]


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(autouse=True)
def root_logger():
    """Hydra's own flags give it a handler on the captured output, which is closed by the time of the next test."""
    root = logging.getLogger()
    level, handlers = root.level, root.handlers.copy()
    yield
    root.setLevel(level)
    root.handlers[:] = [handler for handler in root.handlers if handler in handlers or "pytest" in handler.__module__]


@pytest.fixture
def fla_loop_counters(device, monkeypatch):
    """fla takes a loop's counter for a tensor, which it is only in a compiled kernel."""
    import triton.language as tl

    def counters(*bounds):
        return (tl.full([], i, tl.int32) for i in range(*bounds))

    if device.type == "cpu":
        monkeypatch.setattr("fla.ops.common.chunk_delta_h.range", counters, raising=False)


@pytest.fixture
def interpreter_loop_bounds(monkeypatch):
    """Triton's interpreter takes int() of a one-element array for a loop bound, which NumPy 2.4 refuses.

    It also turns a scalar comparison into integers when it broadcasts one, and 3.9 refuses those as a mask.
    """
    from triton.runtime import interpreter

    patch_tensor, splat = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_splat

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def splat_keeping_booleans(builder, shape, scalar):
        boolean = scalar.data.dtype == bool
        return splat(builder, shape, interpreter.TensorHandle(scalar.data, interpreter.tl.int1) if boolean else scalar)

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_and_index)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat_keeping_booleans)


@pytest.fixture
def ordered_products(monkeypatch, interpreter_loop_bounds):
    """The interpreter's products are BLAS's, whose order follows a row's place. A GPU goes along the depth in each."""
    from triton.runtime import interpreter

    def dot(builder, a, b, total, *options):
        terms = a.data.astype(np.float32).T[:, :, None] * b.data.astype(np.float32)[:, None]
        return interpreter.TensorHandle(sum(terms, total.data), total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
