import torch.nn.functional as F
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Of each row of x [N, H]."""
    return F.layer_norm(x, weight.shape, weight, bias, eps)
