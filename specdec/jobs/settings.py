"""Every key of the commands, as dataclasses. The defaults and their meanings are in configs/."""

from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any

from specdec.data.distortions import DISTORTIONS
from specdec.drafters.settings import DrafterSettings
from specdec.engine.settings import EngineSettings
from specdec.errors import require, require_choice, require_positive
from specdec.evaluation.evaluate import EvaluateSettings
from specdec.keys import FreeText, PathText, defaults
from specdec.targets.settings import TargetSettings
from specdec.tracking import WandbSettings
from specdec.training.settings import TrainSettings

COMMON, DATA = defaults("common"), defaults("data/default")
MOST_VARIANTS = 100


@dataclass
class DataSettings:
    path: PathText | None
    instruction: FreeText
    held_out: int
    held_out_documents: list[str]
    excluded_documents: list[str]
    max_train: int | None
    workers: int | None
    subset: str | None = None
    split: FreeText | None = None
    prompt_column: FreeText | None = None
    response_column: FreeText | None = None
    template: FreeText | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    skip_bad_rows: bool = DATA["skip_bad_rows"]
    mix: dict[str, Any] = field(default_factory=dict)
    self_made: bool = DATA["self_made"]
    self_prompts: int | None = None
    self_seed: int = DATA["self_seed"]
    self_file: PathText | None = None
    topics: PathText | None = None
    train_documents: list[str] = field(default_factory=list)
    variants: float = DATA["variants"]
    variant_kinds: list[str] = field(default_factory=lambda: list(DATA["variant_kinds"]))

    def __post_init__(self) -> None:
        require_positive("data", self, "held_out", "max_train", "self_prompts")
        require(0 <= self.self_seed < 2**31, f"data.self_seed is {self.self_seed}: give 0 to {2**31 - 1}.")
        require((self.workers or 0) >= 0, f"data.workers is {self.workers}: give 0 or more.")
        require(0 <= self.variants <= MOST_VARIANTS, f"data.variants is {self.variants}: give 0 to {MOST_VARIANTS}.")
        require(self.variant_kinds, f"data.variant_kinds is empty: list some of {', '.join(DISTORTIONS)}.")
        for kind in self.variant_kinds:
            require_choice("An entry of data.variant_kinds", kind, tuple(DISTORTIONS))

    @property
    def name(self) -> str | None:
        """For people. None stands for the prompts that ship with specdec."""
        if self.self_made:
            return "prompts that the target wrote"
        return f"a mix of {', '.join(map(str, self.mix))}" if self.mix else self.path and PurePath(self.path).name


@dataclass
class SamplingSettings:
    """SamplingParams in the types that a config can hold."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float
    presence_penalty: float
    seed: int | None
    stop: list[str] | None
    stop_token_ids: list[int]
    ignore_eos: bool
    skip_special_tokens: bool = COMMON["sampling"]["skip_special_tokens"]


@dataclass
class RegenerateSettings:
    max_batch: int
    drafter: PathText | None = None
    draft_after: int | None = None
    drafter_steps: int = COMMON["regenerate"]["drafter_steps"]

    def __post_init__(self) -> None:
        require_positive("regenerate", self, "max_batch", "draft_after", "drafter_steps")
        require(not (self.drafter and self.draft_after), "Give regenerate.drafter or regenerate.draft_after, not both.")


@dataclass
class Settings:
    out: PathText
    overwrite: bool
    seed: int
    device: str
    target: TargetSettings
    drafter: DrafterSettings
    data: DataSettings
    sampling: SamplingSettings
    engine: EngineSettings
    regenerate: RegenerateSettings
    train: TrainSettings
    evaluate: EvaluateSettings
    wandb: WandbSettings
    prompt: FreeText | None = None
    hints: bool = COMMON["hints"]

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**31, f"seed is {self.seed}: give an integer from 0 to {2**31 - 1}.")

    def without_text(self) -> dict[str, Any]:
        """As wandb may have them."""
        keys = asdict(self)
        del keys["prompt"], keys["target"]["instruction"], keys["data"]["instruction"], keys["data"]["template"]
        for source in filter(None, keys["data"]["mix"].values()):
            source.pop("template", None)
        return keys
