"""FP8 and NVFP4, for weights and activations alike."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX, FP4_MAX = 448.0, 6.0
BLOCK = 16  # neighbouring NVFP4 values that share a scale
TILE = 128  # the side of the squares that share a scale in block-wise FP8
SMALLEST_SCALE = 1e-20  # of an all-zero row, so that it can be divided by


@dataclass(frozen=True)
class Quantized:
    """A matrix [R, K] whose values are code * block or tile scale * row scale."""

    codes: Tensor  # e4m3 [R, K]; or NVFP4 in uint8 [R, K / 2], with the even column in the low nibble
    row_scales: Tensor  # float32 [R]; per row in NVFP4 too, so that projections with unequal ones can be fused
    block_scales: Tensor | None  # NVFP4's, e4m3 [R, K / 16]
    dtype: torch.dtype  # what it stands for
    # Block-wise FP8's, float32 [R, K / 128]. Each row has its own copy, so that rows can be sliced and fused freely.
    tile_scales: Tensor | None = None

    @property
    def format(self) -> str:
        return "fp8" if self.block_scales is None else "nvfp4"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (1 if self.block_scales is None else 2)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self.codes, self.row_scales, self.block_scales, self.tile_scales

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        blocks, tiles = (None if scales is None else scales[rows] for scales in (self.block_scales, self.tile_scales))
        return Quantized(self.codes[rows], self.row_scales[rows], blocks, self.dtype, tiles)

    def unscaled(self) -> Tensor:
        """In float32 and without the row scales. But for tile scales, these values are exact in any 16-bit type."""
        if self.tile_scales is not None:
            return self.codes.float() * self.tile_scales.repeat_interleave(TILE, dim=1)[:, : self.shape[1]]
        if self.block_scales is None:
            return self.codes.float()
        return (unpack_fp4(self.codes).unflatten(1, (-1, BLOCK)) * self.block_scales.float()[..., None]).flatten(1)

    def expand(self) -> Tensor:
        wide = torch.promote_types(self.dtype, torch.float32)
        return (self.unscaled().to(wide) * self.row_scales[:, None]).to(self.dtype)


@dataclass(frozen=True)
class InputFormat:
    """What a layer wants its input in: FP8 with a scale per token, or with `scale` NVFP4."""

    scale: Tensor | None = None  # float32 [1], the calibrated scale of every row


Activations = Tensor | Quantized


def round_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def round_fp4(x: Tensor) -> Tensor:
    """Float32 to the nearest of 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives. Ties go to the even code."""
    x = x.clamp(-FP4_MAX, FP4_MAX)
    # Adding a number whose last bit is worth the step at x has the processor do the rounding.
    large = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(1.5 * 2**22)
    return x.add_(large).sub_(large)


def pack_fp4(values: Tensor) -> Tensor:
    """`round_fp4`'s values [R, K] to uint8 [R, K / 2]. A 2**14th of each has its code among float16's bits."""
    bits = (values * 2**-14).half().view(torch.int16)
    codes = ((bits >> 9) & 7 | (bits >> 12) & 8).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


def unpack_fp4(packed: Tensor) -> Tensor:
    byte = torch.arange(256, dtype=torch.int16, device=packed.device)
    codes = torch.stack([byte & 15, byte >> 4], dim=1)
    pairs = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float() * 2**14
    return (
        pairs.view(torch.int64)[:, 0].index_select(0, packed.flatten().int()).view(torch.float32).view(len(packed), -1)
    )


def reciprocal_or_zero(scales: Tensor) -> Tensor:
    return torch.where(scales > 0, scales.reciprocal(), 0)


def to_fp8(x: Tensor, row_scales: Tensor | None = None) -> Quantized:
    wide = x.float()
    if row_scales is None:
        row_scales = (wide.abs().amax(1) * (1 / FP8_MAX)).clamp(min=SMALLEST_SCALE)
    return Quantized(round_fp8(wide * row_scales.reciprocal()[:, None]), row_scales, None, x.dtype)


def to_nvfp4(x: Tensor, scale: Tensor) -> Quantized:
    """`scale` [1] serves every row. Values beyond 2688 times it are clipped."""
    blocks = x.float().unflatten(1, (-1, BLOCK))
    block_scales = round_fp8(blocks.abs().amax(2) * (FP4_MAX * scale).reciprocal())
    values = round_fp4(blocks * reciprocal_or_zero(block_scales.float() * scale)[..., None])
    return Quantized(pack_fp4(values.flatten(1)), scale.expand(len(x)), block_scales, x.dtype)
