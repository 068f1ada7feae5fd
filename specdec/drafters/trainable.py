"""What training and the commands ask of a method that learns from the target. DFlash is written against it too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.checkpoint import Checkpoint, MethodConfig, host_copies
from specdec.drafters.interface import Drafter
from specdec.drafters.losses import TokenLosses, acceptance_length, slot_weights, token_losses
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.vocabulary import Softmax
from specdec.errors import SpecdecError, require
from specdec.targets.config import TargetConfig
from specdec.targets.target import Target

PAST_THE_END = -1


@dataclass
class TrainingBatch:
    """C rows of sequences laid end to end, and A anchors among their responses, each with a block of T tokens."""

    features: Tensor  # [C, layers, H] as stored; `Method.features` reads them
    scales: Tensor  # [C, layers, 1]
    tokens: Tensor  # [C]
    next_tokens: Tensor  # [C] the token after each
    positions: Tensor  # [C] each row's index in its sequence
    begins: Tensor  # [A] where the anchor's sequence begins among the C
    anchors: Tensor  # [A] the anchor's index in its sequence
    blocks: Tensor  # [A, T] the anchor and the true tokens after it, or PAST_THE_END
    spans: list[tuple[range, range]]  # per sequence with anchors: its rows and its blocks
    num_tokens: int  # of the C, those that are no padding
    filled: np.ndarray  # [T - 1] how many blocks have a true token in each slot after the anchor

    @property
    def anchor_rows(self) -> Tensor:
        """[A] among the C. In decoding, a drafter has the features of the rows before these."""
        return self.begins + self.anchors

    @property
    def labels(self) -> Tensor:
        """[A, T - 1] the tokens to be drafted, or 0 where `valid` is false."""
        return self.blocks[:, 1:].clamp(min=0)

    @property
    def label_rows(self) -> Tensor:
        """[A, T - 1] among the C: those from which the target chose the labels."""
        rows = self.anchor_rows[:, None] + torch.arange(self.blocks.shape[1] - 1, device=self.anchors.device)
        return rows.clamp(max=len(self.features) - 1)

    @property
    def valid(self) -> Tensor:
        return self.blocks[:, 1:] != PAST_THE_END


class LossSettings(Protocol):
    """The keys of `train` that a method reads."""

    loss: str
    slot_weights: str
    decay_gamma: float | None
    vocabulary: str
    feature_dropout: float
    feature_loss: float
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

    def __post_init__(self) -> None:
        decoder = self.target.decoder
        self.embedding = decoder.embed_tokens.weight.data
        self.softmax = Softmax(decoder.lm_head.weight.data, self.vocabulary, self.settings.vocabulary == "sampled")


@dataclass(kw_only=True)
class Method(ABC):
    """A way to draft that is learnt: write `model`, `loss` and `drafter`. Further fields are `drafter.options`."""

    target: TargetConfig
    settings: DrafterSettings
    start: Checkpoint | None = None  # a trained drafter to go on from, or to decode with

    checkpoint_class: ClassVar[type[Checkpoint]] = Checkpoint
    graph_safe: ClassVar[bool] = False  # True if `loss` has fixed shapes and never reads the device
    needs_target_states: ClassVar[bool] = False  # whatever train.loss is
    former_names: ClassVar[dict[str, str]] = {}  # prefixes of parameters in older training checkpoints, to today's
    _feature_loss_class: ClassVar[Any] = None  # for train.feature_loss, if the method has one

    @cached_property
    def setup(self) -> TrainingSetup:
        """Training sets it. Decoding builds the model without one."""
        raise SpecdecError(f"{type(self).__name__} reads self.setup outside training: do so in `initialize` or `loss`.")

    @cached_property
    def block_size(self) -> int:
        """The anchor and the most tokens that are drafted after it."""
        size = self.start.block_size if self.start and self.settings.block_size is None else self.settings.block_size
        if size is None or size < 2:
            raise SpecdecError(f"The drafter's block_size is {size}: give a drafter.block_size of 2 or more.")
        return size

    @cached_property
    def feature_layers(self) -> Sequence[int]:
        """The target's layers whose outputs it reads, from 0."""
        if self.start is not None:
            return self.start.config.target_layer_ids
        return tuple(self.settings.target_layer_ids or spread_layers(self.settings.feature_layers, self.target.layers))

    @abstractmethod
    def model(self) -> nn.Module:
        """All weights, in float32. Training and decoding each get one of their own."""

    @abstractmethod
    def loss(self, model: Any, batch: TrainingBatch) -> Tensor | dict[str, Tensor]:
        """A scalar, or a dict with that as `loss` and with other scalars to log."""

    @abstractmethod
    def drafter(self, checkpoint: Checkpoint) -> Drafter:
        """Each engine asks for its own."""

    def _new_model(self) -> nn.Module:
        model = self.model()
        require(isinstance(model, nn.Module), f"{type(self).__name__}.model must return an nn.Module, not {model!r}.")
        return model

    def check(self) -> None:  # noqa: B027
        """Refuse settings that it cannot train with. No weights are loaded yet."""

    def initialize(self, model: Any) -> None:
        """Before training. `setup` has the target's weights."""
        if self.start is not None:
            self.start.fill(model)

    def checkpoint(self, model: Any, dtype: torch.dtype) -> Checkpoint:
        config = MethodConfig.of(self.target, self.block_size, self.feature_layers)
        return self.checkpoint_class(config, host_copies(model.state_dict(), dtype), self.setup.vocabulary)

    def parts(self, model: Any) -> Sequence[nn.Module]:
        """Those that are compiled, computed again in backward, and gathered by ZeRO 3, each as a whole."""
        return ()

    def compile(self, model: Any) -> None:
        """For train.compile. Part by part, so that one compilation serves every layer."""
        for part in self.parts(model):
            # Only `forward`, so that the hooks with which ZeRO gathers the weights stay outside.
            part.forward = torch.compile(part.forward, dynamic=False)

    def tables(self, model: Any) -> Sequence[Tensor]:
        """Weights of which a step touches few rows. Decay or Muon would only wipe out the others."""
        return [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]

    def ablations(self, checkpoint: Checkpoint) -> dict[str, Checkpoint]:
        """By a part's name, the drafter without that part. Validation logs what each part gains."""
        return {}

    def features(self, batch: TrainingBatch, rows: Tensor | slice = slice(None)) -> Tensor:
        """[rows, layers * H] in float32, as `Drafter.observe` gets them."""
        count = len(self.feature_layers)
        features = (batch.features[:, :count].float() * batch.scales[:, :count])[rows].flatten(-2)
        return F.dropout(features, self.setup.settings.feature_dropout)

    def target_states(self, batch: TrainingBatch) -> Tensor:
        """[A, T - 1, H]: the target's final states from which it chose each of the batch's labels."""
        if self.target.layers - 1 not in self.setup.layers_read:
            raise SpecdecError(f"{type(self).__name__} reads the target's states: set its needs_target_states = True.")
        last = self.setup.layers_read.index(self.target.layers - 1)
        return (batch.features[:, last].float() * batch.scales[:, last])[batch.label_rows]

    def token_losses(self, states: Tensor, batch: TrainingBatch, top_k: int = 1) -> TokenLosses:
        """train.loss through the target's head, for states [A, S, H] that draft the first S labels of each block."""
        setup, softmax, anchors = self.setup, self.setup.softmax, len(batch.anchors)
        hidden = (softmax.head if softmax.own_head is None else softmax.own_head).shape[1]
        require(
            states.ndim == 3 and states.shape[::2] == (anchors, hidden) and 0 < states.shape[1] < self.block_size,
            f"{type(self).__name__}'s states are {list(states.shape)}: give [anchors, drafts, hidden size], "
            f"here [{anchors}, at most {self.block_size - 1}, {hidden}].",
        )
        slots = states.shape[1]
        teacher = None if setup.settings.loss == "cross_entropy" else self.target_states(batch)[:, :slots]
        ops = setup.target.decoder.ops
        return token_losses(setup.settings.loss, states, batch.labels[:, :slots], teacher, softmax, top_k, ops)

    def slot_weights(self, losses: TokenLosses, batch: TrainingBatch) -> Tensor:
        """[A, S], summing to 1, by train.slot_weights."""
        settings, valid = self.setup.settings, batch.valid[:, : losses.losses.shape[1]]
        return slot_weights(settings.slot_weights, losses.cross_entropy, valid, settings.decay_gamma)

    def block_loss(self, states: Tensor, batch: TrainingBatch) -> dict[str, Tensor]:
        """The usual result of `loss`: the weighted `token_losses`, and the acceptance on this batch."""
        losses, slots = self.token_losses(states, batch), states.shape[1]
        right = losses.candidates[..., 0] == batch.blocks[:, 1 : slots + 1]
        loss = (self.slot_weights(losses, batch) * losses.losses).sum()
        return {"loss": loss, "acceptance_length": acceptance_length(right)}


def spread_layers(count: int, depth: int) -> list[int]:
    """The DFlash authors' choice, from layer 1 to the third last. A target too shallow for it gives what it has."""
    if count == 1:
        return [depth // 2]
    first, last = (1, depth - 3) if count <= depth - 3 else (0, depth - 1)
    return sorted({round(first + index * (last - first) / (count - 1)) for index in range(count)})
