"""DFlash on disk. We write the DFlash authors' layout, and read that of `speculators` too."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from specdec.drafters.dflash.config import DFlashConfig
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.drafters.dflash.speculators import is_speculators, take_vocabulary, to_authors_json
from specdec.drafters.folders import MASK_EMBEDDING_FILE, drafter_folder
from specdec.drafters.trainable import Checkpoint
from specdec.errors import require
from specdec.storage.files import check_version, read_json, write_json, writing
from specdec.storage.hub import read_tensors
from specdec.storage.tensors import write_tensors
from specdec.targets.config import TargetConfig
from specdec.targets.target import Target

log = logging.getLogger(__name__)

VOCABULARY_FILE = "draft_vocabulary.json"
VOCABULARY_VERSION = 1
COPY_TOLERANCE = 0.01  # relative; BF16 rounds by less


@dataclass
class DFlashCheckpoint(Checkpoint):
    config: DFlashConfig
    tensors: dict[str, Tensor]  # under the authors' names
    vocabulary: list[int] | None = None  # the tokens that it drafts from, if not all
    name: str = "The drafter"
    # The target's embeddings and head, where a file has them: the tokens of their rows, if not all, and the rows
    copies: dict[str, tuple[list[int] | None, Tensor]] = field(default_factory=dict)

    @property
    def block_size(self) -> int:
        return self.config.block_size

    def check_fits(self, target: TargetConfig) -> None:
        self.config.check_fits(target, self.name)

    def with_full_head(self) -> Self:
        return replace(self, vocabulary=None)

    def new_drafter(self) -> DFlashDrafter:
        return DFlashDrafter(self)

    def check_copies(self, target: Target) -> None:
        for name, (tokens, copy) in self.copies.items():
            if not isinstance(layer := getattr(target.decoder, name), nn.Embedding | nn.Linear):
                continue  # a quantized head is no longer what was copied
            rows = slice(None, None, max(1, len(copy) // 1024))  # a trained one differs all over
            expected = (layer.weight if tokens is None else layer.weight[tokens])[rows].float().cpu()
            require(
                copy[rows].shape == expected.shape
                and (copy[rows] - expected).norm() <= COPY_TOLERANCE * expected.norm(),
                f"{self.name} has an {name} of its own, which is not supported: use the target that it was trained on.",
            )

    def save(self, folder: Path) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        # Cloned because the parts of a fused projection share memory, which safetensors refuses.
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in self.tensors.items()}
        write_tensors(folder / "model.safetensors", tensors)
        dtype = str(tensors["fc.weight"].dtype).removeprefix("torch.")
        write_json(folder / "config.json", self.config.to_json() | {"dtype": dtype})
        if self.vocabulary is None:
            (folder / VOCABULARY_FILE).unlink(missing_ok=True)
        else:
            write_json(folder / VOCABULARY_FILE, {"format_version": VOCABULARY_VERSION, "token_ids": self.vocabulary})

    @classmethod
    def read(cls, name: str | Path) -> "DFlashCheckpoint":
        folder = drafter_folder(name)
        raw = read_json(folder / "config.json")
        config = DFlashConfig.from_json(to_authors_json(raw, name) if is_speculators(raw) else raw, name)
        require(
            not (folder / MASK_EMBEDDING_FILE).exists(),
            f"{name} has a {MASK_EMBEDDING_FILE}, which is not supported: use a drafter that was trained without one.",
        )
        if config.unknown:
            keys = ", ".join(config.unknown)
            log.warning("%s has %s in its dflash_config, which specdec does not know or apply.", name, keys)
        tensors = {key.replace("_codebook.weight", "_codebook"): tensor for key, tensor in read_tensors(folder)}
        require(
            all(torch.isfinite(tensor).all() for tensor in tensors.values()),
            f"{name} has weights that are not finite: train it again.",
        )
        if not is_speculators(raw):
            return cls(config, tensors, read_vocabulary(folder / VOCABULARY_FILE, config.vocab_size), str(name))
        vocabulary = take_vocabulary(tensors, config.vocab_size, name)
        rows = {"embed_tokens": None, "lm_head": vocabulary}
        copies = {key: (rows[key], tensors.pop(f"{key}.weight")) for key in rows if f"{key}.weight" in tensors}
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("verifier_")}
        return cls(config, tensors, vocabulary, str(name), copies)


def read_vocabulary(path: Path, size: int) -> list[int] | None:
    if not path.exists():
        return None
    content = read_json(path)
    check_version(content, VOCABULARY_VERSION, path)
    ids = content.get("token_ids")
    valid = isinstance(ids, list) and ids and all(isinstance(token, int) and 0 <= token < size for token in ids)
    require(valid, f"{path} must list token_ids below {size}: delete it to draft from the whole vocabulary.")
    return ids
