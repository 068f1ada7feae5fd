"""From a weight to its codes and scales: each value to the nearest, or so that the layer's output moves least."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specdec.ops.formats import (
    BLOCK,
    FP4_MAX,
    FP8_MAX,
    SMALLEST_SCALE,
    Quantized,
    pack_fp4,
    reciprocal_or_zero,
    round_fp4,
    round_fp8,
    to_fp8,
    to_nvfp4,
)

# Where a block's largest value may land. Above 6 it is clipped; below, the block avoids the wide gap from 4 to 6.
LANDINGS = (6.0, 7.0, 6.5, 5.5, 5.0, 4.5, 4.0)
LEAST_DAMPING, MOST_DAMPING = 0.004, 0.1


@dataclass
class InputStatistics:
    hessian: Tensor  # [K, K] GPTQ's: the weighted sum over tokens of x x^T
    peak: Tensor  # [1] the largest |x|
    tokens: Tensor  # [] the sum of their weights

    @classmethod
    def empty(cls, depth: int, device: torch.device) -> "InputStatistics":
        return cls(*(torch.zeros(shape, device=device) for shape in ((depth, depth), (1,), ())))

    def add(self, x: Tensor, weights: Tensor | None = None) -> None:
        wide = x.float()
        self.hessian.addmm_(wide.T, wide if weights is None else wide * weights[:, None])
        self.peak = self.peak.maximum(wide.abs().max())
        self.tokens += len(x) if weights is None else weights.sum()

    @property
    def damping(self) -> Tensor:
        """How far the correlations are distrusted: the more, the fewer tokens there were for each channel."""
        return (MOST_DAMPING * len(self.hessian) / self.tokens).clamp(LEAST_DAMPING, MOST_DAMPING)


def nvfp4_scale(peak: Tensor) -> Tensor:
    """[1]. Checkpoints hold its reciprocal, and a reciprocal survives being inverted twice."""
    return (FP8_MAX * FP4_MAX / torch.where(peak > SMALLEST_SCALE, peak.float(), 1)).reciprocal().view(1)


def fp8_scales(weight: Tensor) -> Tensor:
    """Exact in BF16, since other loaders cast them to the model's type."""
    peaks = weight.abs().amax(1).float()
    return torch.where(peaks > SMALLEST_SCALE, peaks / FP8_MAX, 1).bfloat16().float()


def round_to_nearest(weight: Tensor, format: str) -> Quantized:
    if format == "fp8":
        return to_fp8(weight, fp8_scales(weight))
    matrix = to_nvfp4(weight, nvfp4_scale(weight.abs().max()))
    return replace(matrix, row_scales=matrix.row_scales.contiguous())


def round_calibrated(weight: Tensor, format: str, statistics: InputStatistics) -> Quantized:
    """GPTQ: columns are rounded in turn, and those still to come make up for the error on inputs like those seen."""
    fp4 = format == "nvfp4"
    order = largest_first(statistics.hessian.diagonal(), BLOCK if fp4 else 1)
    hessian = statistics.hessian[order][:, order]
    row_scales = nvfp4_scale(weight.abs().max()).repeat(len(weight)) if fp4 else fp8_scales(weight)
    columns = (weight.float() / row_scales[:, None]).T[order].contiguous()  # [K, C]
    values, block_scales, spread = torch.empty_like(columns), [], error_spread(hessian, statistics.damping)
    for start in range(0, len(columns), BLOCK):
        end = start + BLOCK
        block = columns[start:end]
        if fp4:
            block_scales.append(best_block_scales(block, hessian.diagonal()[start:end]))
            step = block_scales[-1]
            inverse = reciprocal_or_zero(step)
        for at, column in enumerate(block, start):  # each column is left holding its error
            if fp4:
                values[at] = round_fp4(column * inverse)
                column.addcmul_(values[at], step, value=-1)
            else:
                values[at] = round_fp8(column)
                column.sub_(values[at])
            columns[at + 1 : end].addr_(spread[at, at + 1 : end], column, alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, block, alpha=-1)
    values = values[order.argsort()].T.contiguous()
    if fp4:
        steps = torch.stack(block_scales, dim=1)[:, order[::BLOCK].argsort()].contiguous()
        return Quantized(pack_fp4(values), row_scales, round_fp8(steps), weight.dtype)
    return Quantized(round_fp8(values), row_scales, None, weight.dtype)


def largest_first(diagonal: Tensor, group_size: int) -> Tensor:
    """GPTQ's act-order [K], in whole blocks. The earlier a column comes, the more make up for its error."""
    blocks = diagonal.view(-1, group_size)
    first = blocks.sum(1).argsort(descending=True, stable=True)
    return (group_size * first[:, None] + blocks[first].argsort(descending=True, stable=True)).flatten()


def error_spread(hessian: Tensor, damping: Tensor) -> Tensor:
    """[K, K], upper triangular: how much of a column's error each later column takes."""
    diagonal = hessian.diagonal()
    # By the median, since a few channels can be thousands of times larger than the rest.
    damped = hessian + torch.diag(damping * (diagonal + diagonal.median()) + 1e-8 * diagonal.mean() + SMALLEST_SCALE)
    # The upper Cholesky factor of the inverse, without forming the inverse.
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    factor = torch.linalg.solve_triangular(upper, torch.eye(len(upper), device=upper.device), upper=True)
    return factor / factor.diagonal()[:, None]


def best_block_scales(block: Tensor, diagonal: Tensor) -> Tensor:
    """For block [16, C], the e4m3 scales [C] with the least squared error, weighted by the Hessian's diagonal [16]."""
    peaks = block.abs().amax(0)
    candidates = round_fp8(torch.stack([peaks / landing for landing in LANDINGS])).float()[:, None]  # [L, 1, C]
    errors = round_fp4(block * reciprocal_or_zero(candidates)).mul_(candidates).sub_(block).square_()
    return candidates[:, 0].gather(0, (diagonal @ errors).min(0, keepdim=True).indices)[0]
