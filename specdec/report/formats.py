"""What the report reads of a run's files. Other keys are ignored, and those with a default may be absent."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

TokenId = Annotated[int, Field(ge=0, lt=2**31)]


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    newest_version: ClassVar[int] = 1


class Page(Record):
    file: str
    digest: str
    simulated_scan: bool = False


class Response(Record):
    name: str
    loop: bool
    finish_reason: str
    token_ids: list[TokenId]
    step_lengths: list[PositiveInt]
    refused_ids: list[TokenId | None]
    pieces: list[str] | None = None
    refused_pieces: list[str | None] | None = None
    prompt: str | None = None
    page: Page | None = None

    @model_validator(mode="after")
    def check_lengths(self) -> Self:
        tokens = {len(self.token_ids), 1 + sum(self.step_lengths), len(self.pieces or self.token_ids)}
        steps = {len(self.step_lengths), len(self.refused_ids), len(self.refused_pieces or self.refused_ids)}
        if len(tokens) > 1 or len(steps) > 1:
            raise ValueError("its steps do not add up to its tokens")
        return self

    @property
    def acceptance_length(self) -> float | None:
        return sum(self.step_lengths) / len(self.step_lengths) if self.step_lengths else None


class Rate(Record):
    tokens_per_second: float


class Timing(Record):
    batch_size: int
    prompts: int
    acceptance_length: float | None = None
    speedup: float | None
    end_to_end_speedup: float
    plain: Rate
    speculative: Rate


class Difference(Record):
    name: str
    index: int
    near_tie: bool


class Measured(Record):
    prompts: int
    acceptance_length: float
    acceptance_interval: tuple[float, float]


class Hinted(Measured):
    speeds: list[Timing]


class OnTrainingPrompts(Measured):
    better_buy: str | None = None


class Effort(Record):
    steps: int | None = None
    seconds: float | None = None
    prompts: int | None = None
    tokens: int | None = None


class Evaluation(Measured):
    target: str
    drafter: str = ""
    device: str
    dtype: str
    block_size: int
    draft: str = "chain"
    lookup: bool = False
    recycle: bool = False
    drafts_per_step: float | None = None
    acceptance_by_position: list[float]
    acceptance_length_with_loops: float
    speedup: float | None
    loops: int
    identical: int
    speeds: list[Timing]
    differences: list[Difference]
    outputs: list[Response]
    hints: Hinted | None = None
    on_training_prompts: OnTrainingPrompts | None = None
    effort: Effort | None = None
    transformers_tokens_per_second: float | None = None
    settings: dict[str, Any] = {}
    quantization: dict[str, Any] | None = None
    trained_with: dict[str, Any] | None = None


@dataclass
class Row:
    """Of a comparison's table, as `specdec compare` writes it: the columns of table.csv."""

    drafter: str
    data: str
    temperature: float
    acceptance_length: float | None = None
    acceptance_low: float | None = None
    acceptance_high: float | None = None
    difference: float | None = None  # from the first drafter
    difference_low: float | None = None
    difference_high: float | None = None
    acceptance_length_with_loops: float | None = None
    seed_deviation: float | None = None
    speedup: float | None = None
    tokens_per_second: float | None = None
    plain_tokens_per_second: float | None = None
    timed_prompts: int | None = None
    timed_acceptance_length: float | None = None
    prompts: int | None = None
    loops: int | None = None
    seeds: int | None = None
    lossless: bool | None = None
    train_steps: int | None = None
    train_seconds: float | None = None
    train_tokens: int | None = None
    error: str | None = None


@dataclass
class ComparedRow(Row):
    cells: list[str] = field(default_factory=list)  # the folders of its evaluations


class Labelled(Record):
    label: str
    runs: list[str] = []


class Compared(Record):
    target: str
    device: str
    dtype: str
    batch_size: int
    temperatures: list[float] = Field(min_length=1)
    seeds: list[int]
    drafters: list[Labelled] = Field(min_length=1)
    data: list[Labelled] = Field(min_length=1)
    rows: list[ComparedRow]
    means: list[ComparedRow]


class Training(Record):
    made_with: dict[str, Any]


class Metrics(Record):
    model_config = ConfigDict(extra="allow")
    step: int


class Rung(Record):
    rung: str
    batch: int
    tokens_per_second: float
    step_ms: float


class Suites(Record):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, list[dict[str, Any]]]
    ladder: list[Rung] = []


class Bench(Record):
    device: str
    suites: Suites


class Layer(Record):
    index: int
    kind: str
    format: str
    sensitivity: dict[str, float | None]


class Fidelity(Record):
    size: float
    kl: float
    agreement: float


class Recipe(Fidelity):
    name: str
    text_similarity: float | None
    acceptance_length: float | None


class Quantization(Record):
    target: str
    size: float
    settings: dict[str, Any]
    layers: list[Layer]
    curve: list[Fidelity]
    comparisons: list[Recipe]
