from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from specdec.training.settings import TrainSettings

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon with `match_rms_adamw`, but with matrices of one shape updated together.

    Taken one by one, a small drafter's matrices cost the host longer than the whole step costs the GPU.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: Tensor, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, lr = group["params"], group["lr"]
            gradients, state = torch.stack([matrix.grad for matrix in matrices]), self.state[matrices[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            updates = orthogonalize(gradients.lerp_(state["momentum"].lerp_(gradients, 1 - MOMENTUM), MOMENTUM))
            updates = updates.to(gradients.dtype).contiguous() * (lr * 0.2 * max(matrices[0].shape) ** 0.5)
            torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
            torch._foreach_sub_(matrices, updates.unbind())


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of each matrix in x [n, rows, columns] near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def new_optimizers(
    weights: Sequence[Tensor], tables: Sequence[Tensor], settings: TrainSettings, lr: Tensor
) -> list[torch.optim.Optimizer]:
    """Only matrices that are no tables decay, and go to Muon if that is the optimizer."""
    matrices = {weight for weight in weights if weight.ndim == 2}.difference(tables)
    decaying, others = [w for w in weights if w in matrices], [w for w in weights if w not in matrices]
    groups = [{"params": others, "weight_decay": 0.0}]
    if settings.optimizer == "adamw":
        groups.append({"params": decaying, "weight_decay": settings.weight_decay})
    groups = [group for group in groups if group["params"]]
    adamw = [torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True, capturable=lr.is_cuda)] if groups else []
    return (
        [*adamw, Muon(decaying, lr, settings.weight_decay)] if settings.optimizer == "muon" and decaying else [*adamw]
    )


def learning_rate(step: int, steps: int, settings: TrainSettings) -> float:
    """For step 1 onwards: a linear rise, a plateau, and a linear fall to nothing."""
    rising = step / max(1.0, settings.warmup * steps)
    falling = (steps + 1 - step) / max(1.0, settings.cooldown * steps)
    return settings.learning_rate * min(rising, 1.0, falling)
