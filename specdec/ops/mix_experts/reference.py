from torch import Tensor

from specdec.ops.precision import widen


def mix_experts(outputs: Tensor, weights: Tensor, shared: Tensor | None, x: Tensor, gate: Tensor | None) -> Tensor:
    """[N, H]: the pairs' outputs [N * k, H] times their weights [N, k], added in the order of each token's choices.

    A shared expert's output [N, H] is weighted by the sigmoid of the layer's input x [N, H] times gate [1, H].
    """
    total = (outputs.unflatten(0, weights.shape) * weights[..., None]).sum(1)
    if shared is not None and gate is not None:
        total += shared * (widen(x) * gate).sum(1, keepdim=True).sigmoid()
    return total.to(outputs.dtype)
