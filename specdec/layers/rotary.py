from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specdec.errors import require
from specdec.ops.rotation.reference import rotation
from specdec.ops.table import Ops

# `dynamic` leaves the angles alone up to max_position_embeddings, which the engine then never passes.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


class Rotary:
    """Not a module: its frequencies stay float32 whatever the model around it is cast to."""

    def __init__(self, config: PreTrainedConfig, head_dim: int) -> None:
        parameters = config.rope_parameters
        self.kind = parameters.get("rope_type", "default")
        self.theta = float(parameters["rope_theta"])
        require(self.kind in ROPE_TYPES, f"RoPE scaling {self.kind!r} is not supported: use {', '.join(ROPE_TYPES)}.")
        with torch.device("cpu"):
            if self.kind in ("default", "dynamic"):
                self.frequencies, self.scale = 1 / self.theta ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
            else:
                self.frequencies, self.scale = ROPE_INIT_FUNCTIONS[self.kind](config)
        # A CUDA graph keeps the address of its copy, so a call on another device must not replace it.
        self.copies: dict[torch.device, Tensor] = {}

    def __call__(self, positions: Tensor, ops: Ops | None = None) -> Tensor:
        """[N] to [N, turned channels]: cosines, then sines. Without `ops`, in plain PyTorch."""
        if positions.device not in self.copies:
            self.copies[positions.device] = self.frequencies.to(positions.device)
        return (ops.rotation if ops else rotation)(positions, self.copies[positions.device], self.scale)


class MultimodalRotary(Rotary):
    """M-RoPE: each frequency follows a token's time, height or width. `mrope_section` says how many follow each.

    They lie in three sections in that order, or if `interleaved` they take turns.
    """

    def __init__(
        self, config: PreTrainedConfig, head_dim: int, default_sections: Sequence[int], interleaved: bool
    ) -> None:
        super().__init__(config, int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0)))
        sections, count = config.rope_parameters.get("mrope_section", default_sections), len(self.frequencies)
        require(
            len(sections) == 3 and (interleaved or sum(sections) == count),
            f"The target's mrope_section is {list(sections)}: give three sizes that add up to {count}.",
        )
        if interleaved:
            self.height, self.width = (slice(axis, 3 * sections[axis], 3) for axis in (1, 2))
        else:
            self.height, self.width = (slice(*ends) for ends in pairwise(accumulate(sections)))

    def __call__(self, positions: Tensor, ops: Ops | None = None) -> Tensor:
        """Positions are [3, N], or [N] where the three agree, as they do for text."""
        if positions.ndim == 1:
            return super().__call__(positions, ops)
        rotations = super().__call__(positions.flatten(), ops).view(3, positions.shape[1], 2, -1)
        for axis, channels in ((1, self.height), (2, self.width)):
            rotations[0, ..., channels] = rotations[axis, ..., channels]
        return rotations[0].flatten(1)
