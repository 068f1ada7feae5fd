from torch import Tensor

from specdec.ops.formats import Activations, InputFormat, Quantized
from specdec.ops.linear.reference import linear
from specdec.ops.quantized_linear.reference import quantized_linear
from specdec.ops.silu_mul.reference import silu_mul


def gated_linear(
    x: Activations, weight: Tensor | Quantized, bias: Tensor | None, into: InputFormat | None = None
) -> Activations:
    """`silu_mul` of the product of x [N, K] with weight [2 * I, K], the gate's rows first."""
    if isinstance(weight, Quantized):
        return silu_mul(quantized_linear(x, weight, bias), into)
    assert isinstance(x, Tensor)
    return silu_mul(linear(x, weight, bias), into)
