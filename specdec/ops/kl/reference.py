from torch import Tensor

from specdec.ops.precision import widen


def kl(logits: Tensor, teacher: Tensor, labels: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each row's KL(teacher, logits) and cross-entropy [N], and overwrite logits [N, V] with KL's gradient.

    All logits are finite. `offsets` [V] are added to both kinds.
    """
    log_q, log_p = ((widen(x) if offsets is None else widen(x) + offsets).log_softmax(-1) for x in (logits, teacher))
    p = log_p.exp()
    logits.copy_(log_q.exp() - p)
    return (p * (log_p - log_q)).sum(-1), -log_q.gather(1, labels[:, None])[:, 0]
