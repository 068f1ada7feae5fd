"""Two launches. Only the CUDA product does it in one."""

from torch import Tensor

from specdec.ops.formats import Activations, InputFormat, Quantized
from specdec.ops.linear.kernel import linear
from specdec.ops.quantized_linear.kernel import quantized_linear
from specdec.ops.silu_mul.kernel import silu_mul


def gated_linear(
    x: Activations,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    into: InputFormat | None = None,
    exact: bool = False,
) -> Activations:
    if isinstance(weight, Quantized):
        return silu_mul(quantized_linear(x, weight, bias, exact=exact), into)
    assert isinstance(x, Tensor)
    return silu_mul(linear(x, weight, bias, exact), into)
