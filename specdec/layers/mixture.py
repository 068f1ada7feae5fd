"""A mixture of experts, in place of a layer's MLP."""

from dataclasses import replace

from torch import Tensor, nn

from specdec.layers.linear import Linear
from specdec.layers.mlp import MLP
from specdec.layers.shape import LayerShape
from specdec.ops.routing import ExpertShape, Routing
from specdec.ops.table import Ops


class ExpertLinear(Linear):
    """Every expert's matrix, one below the other. As one tall layer, they are rounded and stored like any other."""

    is_whole_product = False

    def __init__(self, inputs: int, outputs: int, experts: int, ops: Ops) -> None:
        super().__init__(inputs, experts * outputs, bias=False)
        self.ops = ops

    def forward(self, x: Tensor, routing: Routing, gated: bool) -> Tensor:  # type: ignore[override]
        return self.ops.expert_linear(x, self.weight, routing, gated)


class Experts(nn.Module):
    def __init__(self, hidden: int, shape: ExpertShape, ops: Ops) -> None:
        super().__init__()
        self.gate_up_proj = ExpertLinear(hidden, 2 * shape.intermediate, shape.count, ops)
        self.down_proj = ExpertLinear(shape.intermediate, hidden, shape.count, ops)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        """The tokens' states [N, H] to the pairs' outputs [N * k, H]."""
        return self.down_proj(self.gate_up_proj(x, routing, gated=True), routing, gated=False)


class Mixture(nn.Module):
    input_format = None  # the router reads its input unrounded

    def __init__(self, shape: LayerShape, ops: Ops) -> None:
        super().__init__()
        assert shape.experts is not None
        self.shape, self.ops, shared = shape.experts, ops, shape.experts.shared
        self.gate = Linear(shape.hidden, self.shape.count, bias=False)  # the router
        self.experts = Experts(shape.hidden, self.shape, ops)
        self.shared_expert = MLP(replace(shape, intermediate=shared), ops) if shared else None
        self.shared_expert_gate = nn.Linear(shape.hidden, 1, bias=False) if shared else None  # the op applies it

    def forward(self, x: Tensor) -> Tensor:
        routing = self.ops.route(self.gate(x), self.shape.per_token, self.shape.normalized)
        outputs, shared, gate = self.experts(x, routing), None, None
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            shared, gate = self.shared_expert(x), self.shared_expert_gate.weight
        return self.ops.mix_experts(outputs, routing.weights, shared, x, gate)


def mixtures_of(model: nn.Module) -> list[Mixture]:
    return [module for module in model.modules() if isinstance(module, Mixture)]
