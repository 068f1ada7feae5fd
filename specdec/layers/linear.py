from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.ops.formats import InputFormat
from specdec.ops.table import Ops

# On a CPU, plain `F.linear` repacks the weight on every call, which only a long input pays off.
MOST_PACKED_ROWS = 256


class Linear(nn.Linear):
    packed: Tensor | None = None
    multiply: Callable[..., Tensor] = F.linear
    input_format: InputFormat | None = None  # a quantized layer in its place has the op before it write this
    is_whole_product = True  # whether every input meets every row of the weight
    is_one_matrix = True  # and so can be given to another `product`

    def forward(self, x: Tensor, product: Callable[..., Tensor] | None = None) -> Tensor:
        """A `product` takes the place of the layer's own, and is given x, the weight and the bias."""
        if product is not None:
            return product(x, self.weight, self.bias)
        if self.packed is not None and x.shape[0] <= MOST_PACKED_ROWS:
            return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        return self.multiply(x, self.weight, self.bias)

    def channels_from(self, start: int, x: Tensor) -> Tensor:
        return self.multiply(x, self.weight[start:], None if self.bias is None else self.bias[start:])


def prepack(model: nn.Module, ops: Ops | None = None) -> None:
    """Ready a model for decoding, with the table's product in place of PyTorch's.

    A CPU weight gets a second copy in oneDNN's layout, in which a window costs little more than a token.
    """
    for layer in (module for module in model.modules() if isinstance(module, Linear) and module.is_whole_product):
        if ops is not None:
            layer.multiply = ops.linear
        if layer.packed is None and can_prepack(layer.weight):
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)


def can_prepack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    fast_bf16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 or fast_bf16
