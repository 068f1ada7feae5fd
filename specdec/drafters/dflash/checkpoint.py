"""DFlash on disk. We write the DFlash authors' layout, and read that of `speculators` too."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torch import nn

from specdec.drafters.checkpoint import MASK_EMBEDDING_FILE, drafter_folder, read_weights
from specdec.drafters.dflash.config import DFlashConfig
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.drafters.dflash.model import DFlashModel
from specdec.drafters.dflash.portability import PortableDFlash
from specdec.drafters.dflash.speculators import to_authors_json
from specdec.drafters.speculators import is_speculators, take_copies, take_vocabulary
from specdec.drafters.vocabulary import read_vocabulary
from specdec.errors import require
from specdec.layers.fusion import load_weights
from specdec.storage.files import read_json

log = logging.getLogger(__name__)


def is_headless_dspark(raw: Mapping[str, Any]) -> bool:
    """DeepSpec publishes its DFlash as a flat DSpark without either head."""
    has_no_heads = raw.get("markov_rank") == 0 and not raw.get("enable_confidence_head")
    return has_no_heads and "DSpark" in str(raw.get("architectures")) and not is_speculators(raw)


class DFlashCheckpoint(PortableDFlash):
    """Its tensors have the authors' names."""

    def own_model(self) -> DFlashModel:
        return DFlashModel(self.config)

    def own_drafter(self) -> DFlashDrafter:
        return DFlashDrafter(self)

    def fill(self, model: nn.Module) -> None:
        load_weights(model.state_dict(), self.config.shape, self.tensors, self.name)

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        names = raw.get("architectures")
        is_named = isinstance(names, list) and any(str(name).startswith("DFlash") for name in names)
        return is_named or is_headless_dspark(raw)

    @classmethod
    def read_config(cls, raw: dict[str, Any], name: str | Path) -> DFlashConfig:
        if is_headless_dspark(raw):
            raw = {"sample_from_anchor": not raw.get("dspark_bonus_anchor")} | raw
        return DFlashConfig.from_json(to_authors_json(raw, name) if is_speculators(raw) else raw, name)

    @classmethod
    def read(cls, name: str | Path) -> Self:
        folder = drafter_folder(name)
        config = cls.read_config(read_json(folder / "config.json"), name)
        require(
            not (folder / MASK_EMBEDDING_FILE).exists(),
            f"{name} has a {MASK_EMBEDDING_FILE}, which is not supported: use a drafter that was trained without one.",
        )
        if config.unknown:
            keys = ", ".join(config.unknown)
            log.warning("%s has %s in its dflash_config, which specdec does not know or apply.", name, keys)
        tensors = {k.replace("_codebook.weight", "_codebook"): v for k, v in read_weights(folder, name).items()}
        vocabulary = take_vocabulary(tensors, config.vocab_size, name)
        copies = take_copies(tensors, vocabulary)
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("verifier_")}
        return cls(config, tensors, vocabulary or read_vocabulary(folder, config.vocab_size), str(name), copies)
