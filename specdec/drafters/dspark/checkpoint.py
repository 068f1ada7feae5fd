"""DSpark on disk, in the flat layout and in that of `speculators`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch

from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dspark.config import DSparkConfig
from specdec.drafters.dspark.drafter import DSparkDrafter
from specdec.drafters.dspark.model import DSpark

W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"


class DSparkCheckpoint(DFlashCheckpoint):
    """In memory W2 has a row for each of the target's tokens, even if the file's has not."""

    config: DSparkConfig

    def own_model(self) -> DSpark:
        return DSpark(self.config)

    def own_drafter(self) -> DSparkDrafter:
        return DSparkDrafter(self)

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        return raw.get("speculators_model_type") == "dspark" or "DSpark" in str(raw.get("architectures"))

    @classmethod
    def read_config(cls, raw: dict[str, Any], name: str | Path) -> DSparkConfig:
        return DSparkConfig.from_json(raw, name)

    @classmethod
    def read(cls, name: str | Path) -> Self:
        checkpoint = super().read(name)
        tokens, rows = checkpoint.vocabulary, checkpoint.tensors.get(W2)
        if tokens and rows is not None and rows.shape == (len(tokens), checkpoint.config.markov_rank):
            # A bias counts only against the others, so it is the mean row that favours a token least.
            whole = rows.mean(dim=0).repeat(checkpoint.config.vocab_size, 1)
            checkpoint.tensors[W2] = whole.index_copy_(0, torch.tensor(tokens), rows)
        return checkpoint
