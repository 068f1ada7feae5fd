"""The runs' settings side by side."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from specdec.report.runs import Run

# They follow from what the user chose, or another key repeats them.
DERIVED = ("fingerprint", "target_files", "engine.max_len", "target.instruction")


@dataclass
class Setting:
    key: str
    values: list[str | None]  # by run; None where it is not recorded
    differs: bool

    @property
    def partial(self) -> bool:
        return None in self.values


def compare_settings(runs: Sequence[Run]) -> list[Setting]:
    """A key that a run lacks is a difference, unless the run lacks that whole stage, as `ngram` lacks a training."""
    stages = [[dict(flatten(stage(run))) for run in runs] for stage in (of_training, of_quantization, of_evaluation)]
    settings = []
    for key in sorted({key for stage in stages for own in stage for key in own}):
        # Of each run, its latest stage that has the key.
        values = [next((own[key] for own in reversed(parts) if key in own), None) for parts in zip(*stages)]
        having = [stage for stage in stages if any(key in own for own in stage)]
        comparable = {value for value, *parts in zip(values, *having) if any(parts)}
        settings.append(Setting(key, values, len(comparable) > 1))
    return settings


def telling(settings: list[Setting]) -> list[Setting]:
    """Each that tells apart some runs which those before it do not."""

    def distinct(chosen: list[Setting]) -> int:
        return len(set(zip(*(setting.values for setting in chosen)))) or 1

    chosen: list[Setting] = []
    for setting in settings:
        if distinct([*chosen, setting]) > distinct(chosen):
            chosen.append(setting)
    return chosen


def candidates(settings: list[Setting]) -> list[Setting]:
    """Those that differ and that a user sets, the most widely recorded and the plainest first."""
    chosen = [own for own in settings if own.differs and not own.key.endswith(DERIVED)]
    return sorted(chosen, key=lambda own: (own.values.count(None), own.key.count("."), len(own.key)))


def made_with(run: Run) -> dict[str, Any]:
    """The evaluation's record comes first, since the folder may hold a newer drafter by now."""
    return (run.evaluation and run.evaluation.trained_with) or (run.training.made_with if run.training else {})


def method(run: Run) -> str | None:
    """The drafter's kind or class; of one that was not trained here, its name."""
    trained = made_with(run).get("drafter")
    named = isinstance(trained, dict) and (trained.get("code") or trained.get("kind"))
    return str(named) if named else (run.evaluation and run.evaluation.drafter) or None


def of_training(run: Run) -> dict[str, Any]:
    settings = dict(made_with(run))
    if "sampling" in settings:
        settings["regenerate.sampling"] = settings.pop("sampling")
    return settings


def of_quantization(run: Run) -> dict[str, Any]:
    return {"target.path": run.quantization.target, "quant": run.quantization.settings} if run.quantization else {}


def of_evaluation(run: Run) -> dict[str, Any]:
    if (result := run.evaluation) is None:
        return {}
    measured = {"target.path": result.target, "target.dtype": result.dtype, "device": result.device}
    drafter = {"drafter": method(run), "drafter.block_size": result.block_size}
    return result.settings | measured | drafter | {"quantization": result.quantization or {}}


def flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
