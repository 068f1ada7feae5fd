"""What the engine asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from specdec.cache.pages import CacheLayout
from specdec.errors import SpecdecError
from specdec.ops.batch import Batch
from specdec.ops.tree import DraftTree
from specdec.targets.target import Target


@dataclass
class DraftInput:
    """R requests that want a draft. A request's anchor is its newest token, which the target has not yet read."""

    batch: Batch  # a window of block_size per row; `slots` and `starts` (the anchor's index) are [R]
    anchors: Tensor  # [R]
    tokens: Tensor  # [slots, L] every slot's sequence, valid up to and with its anchor
    temperature: Tensor  # [R]
    seeds: Tensor  # [R]
    hinted: bool = False  # whether guesses that the engine looks up may be verified in place of the proposal
    tree_nodes: int = 0  # the size of the tree that this step verifies, with the anchor; 0 for a chain


@dataclass
class Proposal:
    tokens: Tensor  # [R, S] int64, the guesses for the S tokens after the anchor; S is below block_size
    candidates: Tensor | None = None  # [R, S, K] what else was considered at each place
    scores: Tensor | None = None  # [R, S, K] their unnormalised log-probabilities; with both, trees can be grown
    pair_scores: Tensor | None = None  # [R, S, K, K] the scores after each candidate of the place before
    tree: DraftTree | None = None  # in place of candidates, where a guess depends on the whole path before it


class Drafter(ABC):
    """Guesses the next tokens. A guess can cost time but never changes the output.

    Only `block_size` and `propose` are needed. An instance serves one engine at a time. The tensors that it is
    handed are copies, so writing to them does no harm.
    """

    block_size: int  # the anchor and the most tokens that are proposed after it
    feature_layers: Sequence[int] = ()  # the target layers whose outputs `observe` gets
    graph_safe = False  # True if `propose`, `observe` and `commit` have fixed shapes and never read the device
    shares_prefixes = False  # True if it can do without observing the start of a prompt that an earlier one had
    cell_lookahead = 0  # then, how many later tokens what it keeps in a token's cell depends on
    _claim: object = None  # marks the engine that attached it last

    def __init_subclass__(cls, **options: Any) -> None:
        """`shares_prefixes` is not inherited, since a subclass may count on every token where its parent does not."""
        super().__init_subclass__(**options)
        cls.shares_prefixes = vars(cls).get("shares_prefixes", False)

    @abstractmethod
    def propose(self, request: DraftInput) -> Proposal | None:
        """None makes this step a plain one."""

    def cached_per_token(self, target: Target) -> int:
        """How many numbers `attach` will allocate per cache cell, so that the engine leaves room for them."""
        return self._keys_and_values_per_token(target)

    def attach(self, target: Target, layout: CacheLayout) -> None:  # noqa: B027
        """Called once by an engine. Check the target and allocate state, per slot or per cache cell."""

    def reset(self, slot: int) -> None:  # noqa: B027
        """A new request takes `slot`."""

    def observe(self, batch: Batch, tokens: Tensor, features: Tensor) -> None:  # noqa: B027
        """The target has read tokens [N], of a prompt or a window, and made features [N, layers * H] of them.

        A window's tokens are tentative. State kept by cell can ignore that: refused ones are overwritten.
        A tree shows only its accepted path, as a chain. Steps without a draft may come later, as one window.
        A window can be wider than the block, up to the `window` of the layout that `attach` got.
        """

    def commit(self, batch: Batch, kept: Tensor) -> None:  # noqa: B027
        """Of the tokens just observed, the first kept [R] of each row stand."""

    def _keys_and_values_per_token(self, target: Target) -> int:
        """How many of `cached_per_token` are in a `KVCache`, and so follow the drafter's cache format."""
        return 0

    def _quantize(self, target: Target, body: str, head: str) -> None:
        """After `attach`: round the layers' weights, and a copy of the head. The target keeps its own."""
        raise SpecdecError(f"{type(self).__name__} cannot be quantized: leave the drafter's formats at bf16.")
