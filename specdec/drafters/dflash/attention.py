"""The `Attend` of training: a block sees its sequence's context before its anchor, and itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from specdec.drafters.trainable import TrainingBatch
from specdec.layers.attention import Attention
from specdec.ops.card import HOPPER, card_of
from specdec.ops.rope_write.reference import rotate

TILE = 128
# With this mask, PyTorch's own choice for small heads takes twice as long.
SMALL_HEADS: Any = {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64, "fwd_num_warps": 8, "fwd_num_stages": 3}


def flex_options(dim: int, element_size: int, shared_bytes: int) -> Any:
    """FlexAttention's tiles. PyTorch's own go by the card's generation, and can exceed its shared memory."""
    if dim <= 64 and element_size == 2:
        return SMALL_HEADS
    if shared_bytes >= HOPPER.shared_bytes:
        return None
    # Either pass holds four tiles of heads, and scores that take less than a fifth.
    head_bytes = element_size << (dim - 1).bit_length()
    rows = 64 if element_size == 2 else 16  # exact float32 products of more would spill
    while rows > 16 and 5 * rows * head_bytes > shared_bytes:
        rows //= 2
    forward = {"fwd_BLOCK_M": 2 * rows, "fwd_BLOCK_N": rows, "fwd_num_warps": 8 if rows == 64 else 4}
    backward = {"bwd_BLOCK_M1": rows, "bwd_BLOCK_N1": rows, "bwd_BLOCK_M2": rows, "bwd_BLOCK_N2": rows}
    return {"num_stages": 2, **forward, **backward}


def key_ranges(batch: TrainingBatch, causal: bool, window: int | None) -> Tensor:
    """[4, A * T]: each slot sees the keys from row 0 up to row 1, and those from row 2 up to row 3.

    The keys are the C context tokens, then the A * T slots.
    """
    count, size = batch.blocks.shape
    reach = 2**30 if window is None else window
    slot = torch.arange(size, device=batch.blocks.device)
    begin, anchor = batch.begins[:, None], batch.anchors[:, None]
    block = len(batch.positions) + size * torch.arange(count, device=slot.device)[:, None]
    bounds = torch.broadcast_tensors(
        begin + (anchor + slot - reach + 1).clamp(min=0),
        begin + anchor,
        block + (slot - reach + 1).clamp(min=0),
        block + (slot + 1 if causal else (slot + reach).clamp(max=size)),
    )
    return torch.stack(bounds).flatten(1).int()


def sees(ranges: Tensor) -> Callable[..., Tensor]:
    first, end, own_first, own_end = (row.clone() for row in ranges)

    def mask(_batch: object, _head: object, query: Tensor, key: Tensor) -> Tensor:
        return ((first[query] <= key) & (key < end[query])) | ((own_first[query] <= key) & (key < own_end[query]))

    return mask


def tiled_mask(ranges: Tensor, keys: int) -> BlockMask:
    """Worked out from the ranges: evaluating the mask at every pair would cost more than the attention."""
    queries = ranges.shape[1]
    padded = torch.cat([ranges, ranges[:, -1:].expand(-1, -queries % TILE)], dim=1)
    low, high = padded.unflatten(1, (-1, TILE)).aminmax(dim=2, keepdim=True)  # [4, query tiles, 1]
    starts = torch.arange(0, keys, TILE, device=ranges.device)
    whole = (high[0] <= starts) & (starts + TILE <= low[1])
    partly = ((low[::2] < starts + TILE) & (starts < high[1::2])).any(dim=0) & ~whole
    lists = {}
    for name, tiles in (("kv", partly), ("full_kv", whole), ("q", partly.T), ("full_q", whole.T)):
        tiles = tiles.int().contiguous()[None, None]
        lists[f"{name}_num_blocks"] = tiles.sum(dim=-1, dtype=torch.int32)
        lists[f"{name}_indices"] = tiles.argsort(dim=-1, descending=True, stable=True).int()
    return BlockMask(seq_lengths=(queries, keys), BLOCK_SIZE=(TILE, TILE), mask_mod=sees(ranges), **lists)


def dense_masks(ranges: Tensor, batch: TrainingBatch) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each sequence: its queries, its keys and the mask between them."""
    size, visible, masks = batch.blocks.shape[1], sees(ranges), []
    for context, blocks in batch.spans:
        queries = torch.arange(blocks.start * size, blocks.stop * size, device=ranges.device)
        keys = torch.cat([torch.arange(context.start, context.stop).to(queries), queries + len(batch.positions)])
        masks.append((queries, keys, visible(None, None, queries[:, None], keys)))
    return masks


@dataclass
class BlockAttention:
    context: Tensor  # [C, H]
    rotation: Tensor  # [C + A * T, D]
    masks: dict[tuple[bool, int | None], BlockMask | list[tuple[Tensor, Tensor, Tensor]]]  # by (causal, window)

    def __post_init__(self) -> None:
        self.shared_bytes = card_of(self.context.device).shared_bytes  # here, since the call is compiled

    def __call__(self, layer: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (q_norm, k_norm), eps = layer.head_norms(), layer.shape.eps
        context_k, context_v = layer.keys_and_values(self.context)
        q = rotate(q, self.rotation[len(self.context) :], q_norm, eps)
        k = rotate(torch.cat([context_k, k]), self.rotation, k_norm, eps)
        q, k, v = (x[None].transpose(1, 2) for x in (q, k, torch.cat([context_v, v])))  # [1, heads, N, D]
        mask = self.masks[layer.causal, layer.window]
        if isinstance(mask, BlockMask):
            options = flex_options(layer.shape.head_dim, q.dtype.itemsize, self.shared_bytes)
            out = flex_attention(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options)
        else:
            parts = [
                F.scaled_dot_product_attention(
                    q.index_select(2, queries), k.index_select(2, keys), v.index_select(2, keys), seen, enable_gqa=True
                )
                for queries, keys, seen in mask
            ]
            out = torch.cat(parts, dim=2)
        assert isinstance(out, Tensor)
        return out[0].transpose(0, 1).flatten(1)
