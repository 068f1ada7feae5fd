import torch.nn.functional as F
from torch import Tensor


def vision_attention(qkv: Tensor) -> Tensor:
    """Every patch of a tile attends to all of them: [tiles, patches, 3, heads, D] to [tiles * patches, heads * D]."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).flatten(0, 1)
