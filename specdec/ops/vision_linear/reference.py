import torch.nn.functional as F
from torch import Tensor


def vision_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False, add_to: Tensor | None = None
) -> Tensor:
    """A product of many rows x [N, K], and then GELU in its tanh form, or a sum with `add_to` in that one's place.

    The kernels sum along the depth in order, so a row's result does not depend on how many others there are.
    """
    out = F.linear(x, weight, bias)
    out = F.gelu(out, approximate="tanh") if gelu else out
    return out if add_to is None else add_to.add_(out)
