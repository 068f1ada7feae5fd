import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.formats import Activations, Quantized
from specdec.ops.quantized_linear.reference import quantized_linear
from specdec.ops.routing import Routing
from specdec.ops.silu_mul.reference import silu_mul


def expert_linear(x: Activations, weight: Tensor | Quantized, routing: Routing, gated: bool) -> Tensor:
    """[N * k, C]: each pair's input times the transpose of its expert's rows of `weight`.

    If `gated`, x is [N, K] and `weight` [E * 2 * C, K], with each expert's gate first, and SiLU-multiply follows.
    Otherwise x is [N * k, K] and `weight` [E * C, K].
    """
    rows, k = weight.shape[0] // len(routing.counts), routing.weights.shape[1]
    out = torch.empty(routing.weights.numel(), rows, dtype=x.dtype, device=routing.pairs.device)
    for expert, count in enumerate(routing.counts.tolist()):
        if count:
            pairs, own = routing.pairs[expert, :count].long(), weight[expert * rows : (expert + 1) * rows]
            inputs = x[pairs // k if gated else pairs]
            if isinstance(own, Quantized):
                out[pairs] = quantized_linear(inputs, own, None)
            else:
                assert isinstance(inputs, Tensor)
                out[pairs] = F.linear(inputs, own)
    return silu_mul(out) if gated else out  # type: ignore[return-value]
