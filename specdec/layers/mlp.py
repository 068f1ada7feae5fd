from functools import partial

from torch import Tensor, nn

from specdec.layers.linear import Linear
from specdec.layers.shape import LayerShape
from specdec.ops.formats import InputFormat
from specdec.ops.table import Ops


class MLP(nn.Module):
    def __init__(self, shape: LayerShape, ops: Ops) -> None:
        super().__init__()
        self.gate_up_proj = Linear(shape.hidden, 2 * shape.intermediate, shape.mlp_bias)
        self.down_proj = Linear(shape.intermediate, shape.hidden, shape.mlp_bias)
        self.ops = ops

    @property
    def input_format(self) -> InputFormat | None:
        return self.gate_up_proj.input_format

    def forward(self, x: Tensor) -> Tensor:
        into = self.down_proj.input_format
        # With the references, the layer keeps its own product, which a CPU has packed the weight for.
        if self.ops.backend != "reference" and self.gate_up_proj.is_one_matrix:
            return self.down_proj(self.gate_up_proj(x, product=partial(self.ops.gated_linear, into=into)))
        return self.down_proj(self.ops.silu_mul(self.gate_up_proj(x), into))
