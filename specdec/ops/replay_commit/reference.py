import torch
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.delta import FLUSH_AFTER


def replay_commit(folded: Tensor, batch: Batch) -> None:
    """Move the cursors `folded` [slots] of the rows whose checkpoints `replay_verify` has just brought up to date."""
    before = folded[batch.slots]
    folded[batch.slots] = torch.where(batch.starts - before > FLUSH_AFTER, batch.starts, before)
