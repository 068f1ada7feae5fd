"""The keys of `specdec compare`, and its entries once their presets have been read."""

from dataclasses import dataclass
from typing import Any

from specdec.errors import require
from specdec.jobs.settings import Settings
from specdec.keys import defaults

DEFAULTS = defaults("compare")
HELD_OUT = "held-out"  # in compare.data, the part of `data` that no drafter is trained on
DRAFTERS_DATA_KEYS = ("max_train", "train_documents", "variants", "variant_kinds")  # none changes that part
DRAFTERS_ENGINE_KEYS = (
    "draft",
    "tree_nodes",
    "lookup",
    "recycle",
    "drafter_format",
    "drafter_head_format",
    "drafter_cache_format",
)


@dataclass
class Entry:
    """A drafter or a data set."""

    label: str
    name: str  # a preset, a path or file.py:Class
    keys: dict[str, Any]  # its own
    settings: Settings  # those of a run of this entry alone
    is_trained: bool = False  # whether it names a trained drafter, which is taken as it is


@dataclass
class CompareOptions:
    drafters: list[Any]
    data: list[Any] | None
    temperatures: list[float] | None
    seeds: list[int] | None

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            require(values != [], f"compare.{name} is empty: list at least one.")
        for name, values in (("temperatures", self.temperatures or []), ("seeds", self.seeds or [])):
            require(len(set(values)) == len(values), f"compare.{name} is {values}: give each only once.")
        require(
            all(0 <= seed < 2**31 for seed in self.seeds or ()),
            f"compare.seeds is {self.seeds}: give integers from 0 to {2**31 - 1}.",
        )


@dataclass(kw_only=True)
class CompareSettings(Settings):
    compare: CompareOptions
    hints: bool = DEFAULTS["hints"]

    def __post_init__(self) -> None:
        super().__post_init__()
        # They are no keys. `overrides` fills them, since only it can read presets.
        self.drafters: list[Entry] = []
        self.sets: list[Entry] = []

    def without_text(self) -> dict[str, Any]:
        """An entry of compare.data may hold a template or an instruction."""
        keys = super().without_text()
        keys["compare"]["data"] = [entry.label for entry in self.sets]
        return keys
