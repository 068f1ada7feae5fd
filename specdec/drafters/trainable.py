"""What training and the commands ask of a method that learns from the target, such as DFlash."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from specdec.drafters.interface import Drafter
from specdec.drafters.vocabulary import Softmax
from specdec.targets.config import TargetConfig
from specdec.targets.target import Target

PAST_THE_END = -1


@dataclass
class TrainingBatch:
    """C context tokens and A blocks of T slots."""

    features: Tensor  # [C, layers, H]
    scales: Tensor  # [C, layers, 1]
    positions: Tensor  # [C] each context token's index in its sequence
    begins: Tensor  # [A] where the block's sequence begins among the C
    anchors: Tensor  # [A] the anchor's index in its sequence
    blocks: Tensor  # [A, T] the anchor and the true tokens after it, or PAST_THE_END
    spans: list[tuple[range, range]]  # per sequence with anchors: its context tokens and its blocks
    tokens: int  # of the C, those that are no padding
    filled: np.ndarray  # [T - 1] how many blocks have a true token in each masked slot


class Checkpoint(ABC):
    """A trained drafter's weights."""

    name: str
    vocabulary: list[int] | None  # the tokens that it drafts from, if not all

    @property
    @abstractmethod
    def block_size(self) -> int: ...

    @abstractmethod
    def check_fits(self, target: TargetConfig) -> None: ...

    @abstractmethod
    def with_full_head(self) -> Self: ...

    @abstractmethod
    def new_drafter(self) -> Drafter:
        """Each engine needs its own."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...


class LossSettings(Protocol):
    """The keys of `train` that a method reads."""

    loss: str
    slot_weights: str
    decay_gamma: float | None
    vocabulary: str
    feature_dropout: float
    selector_weight: float
    codebooks: str


@dataclass
class TrainingSetup:
    """What is known once the target has answered the prompts."""

    target: Target
    settings: LossSettings
    layers_read: tuple[int, ...]  # a batch's: the method's own, then the last if only the loss needs that
    channel_scales: Tensor  # [the method's layers, H], which bring each channel of the features to about unit size
    vocabulary: list[int] | None  # the responses' tokens, unless the softmax is over all
    unused_token: int  # the highest that the data does not hold


class Objective(nn.Module, ABC):
    """A drafter with all that only training needs around it: a batch goes in, and the loss comes out."""

    def __init__(self, setup: TrainingSetup, block_size: int) -> None:
        super().__init__()
        self.block_size, self.layers_read, self.hidden = block_size, setup.layers_read, setup.target.config.shape.hidden
        full_head = setup.target.decoder.lm_head.weight.data
        self.softmax = Softmax(full_head, setup.vocabulary, samples=setup.settings.vocabulary == "sampled")

    @property
    def head(self) -> Tensor:
        return self.softmax.head

    def forward(self, batch: TrainingBatch) -> dict[str, Tensor]:
        # Here and not around the call, since DeepSpeed switches off an autocast that it finds outside.
        with torch.autocast(self.head.device.type, torch.bfloat16, enabled=self.head.dtype == torch.bfloat16):
            return self.figures(batch)

    @abstractmethod
    def figures(self, batch: TrainingBatch) -> dict[str, Tensor]:
        """`loss`, and other scalars to log. On a GPU it is captured, so it must not read the device."""

    @abstractmethod
    def checkpoint(self, dtype: torch.dtype) -> Checkpoint: ...

    @abstractmethod
    def compile_parts(self) -> None:
        """For train.compile."""

    @abstractmethod
    def recompute_layers(self) -> None:
        """For train.activation_checkpointing."""

    def whole_parts(self) -> Sequence[nn.Module]:
        """Those that read their children's weights without calling them, which ZeRO 3 must gather as a whole."""
        return ()


class Method(ABC):
    """It is made from the settings, before any weights are loaded, and refuses those that do not fit the target."""

    feature_layers: tuple[int, ...]  # of the target, from 0

    @abstractmethod
    def objective(self, setup: TrainingSetup) -> Objective: ...

    def ablations(self, checkpoint: Checkpoint) -> dict[str, Checkpoint]:
        """By a part's name, the drafter without that part. Validation logs what each part gains."""
        return {}
