"""What all methods have in common in the layout of the `speculators` package."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdec.errors import require
from specdec.targets.config import TargetConfig

VERSION = "0.9.0"


def is_speculators(raw: Mapping[str, Any]) -> bool:
    return "speculators_config" in raw or "speculators_model_type" in raw


def speculators_header(kind: str, drafts: int, target: TargetConfig) -> dict[str, Any]:
    """The keys from which `vllm serve DRAFTER` learns the method, the number of drafts and the target."""
    is_folder = Path(target.name).expanduser().is_dir()
    return {
        "speculators_model_type": kind,
        "speculators_version": VERSION,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {
                "name_or_path": str(target.folder.absolute()) if is_folder else target.name,
                "architectures": target.source.architectures or [],
            },
        },
    }


def vocabulary_maps(vocabulary: list[int], size: int) -> dict[str, Tensor]:
    ids = torch.tensor(vocabulary)
    return {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(size), ids)}


def take_vocabulary(tensors: dict[str, Tensor], size: int, name: str | Path) -> list[int] | None:
    """Removes the two maps. `d2t` holds each draft token's distance to the target's."""
    offsets, _ = tensors.pop("d2t", None), tensors.pop("t2d", None)
    if offsets is None:
        return None
    ids = (offsets.flatten().long() + torch.arange(offsets.numel())).tolist()
    require(ids and min(ids) >= 0 and max(ids) < size, f"{name} has a d2t that leads outside its vocabulary: mend it.")
    return ids


def take_copies(tensors: dict[str, Tensor], vocabulary: list[int] | None) -> dict[str, tuple[list[int] | None, Tensor]]:
    """Removes the embeddings and the head, and gives them as `Checkpoint.copies`."""
    rows = {"embed_tokens": None, "lm_head": vocabulary}
    return {key: (rows[key], tensors.pop(f"{key}.weight")) for key in rows if f"{key}.weight" in tensors}
