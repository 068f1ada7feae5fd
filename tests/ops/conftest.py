import pytest
import torch
from ops.cases import convert


@pytest.fixture(autouse=True)
def seed(interpreter_loop_bounds):
    torch.manual_seed(0)


@pytest.fixture
def fp8_conversions(monkeypatch):
    """The interpreter's own are wrong, so torch does them for it."""
    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)
