"""What an unfinished run leaves in `checkpoints/`, so that the same command can take it up again."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from specdec.errors import SpecdecError, first_line, require
from specdec.storage.files import check_version, first_difference, read_json, write_json, writing
from specdec.storage.tensors import write_tensors

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
KEPT = 2
TORN = ("step-*.partial", "run.json*.partial", ".tmp*")  # what a kill within a write leaves; the last is safetensors'
# The same steps would diverge again, so after a loss that was not finite these may change.
REMEDIES = ("learning_rate", "clip")


@dataclass
class TrainingState:
    step: int
    seconds: float
    tensors: dict[str, Tensor]  # "weight/<parameter>", and the optimizers' moments in the same way
    timed: tuple[int, float] = (0, 0.0)  # the steps that were timed, and their seconds


class Checkpoints:
    def __init__(self, folder: Path, made_with: dict[str, Any], overwrite: bool = False) -> None:
        """Only reads. Checkpoints that were made with other settings are never gone on from."""
        self.folder, self.file = folder, folder / "run.json"
        # `first_decoded`: the place in responses.jsonl from which features were recorded while decoding
        self.run: dict[str, Any] = {"made_with": made_with, "first_decoded": None, "diverged": False}
        self.resumes = False
        if not self.file.exists():
            require(overwrite or not self.paths(), f"{folder} has no run.json: choose another out=, or overwrite=true.")
            return
        stored = read_json(self.file)
        check_version(stored, FORMAT_VERSION, self.file)
        require(stored.keys() >= self.run.keys(), f"{self.file} is damaged: restore it, or delete its folder.")
        if stored["diverged"] and self.paths() and not overwrite:
            stored["made_with"]["train"] |= {key: made_with["train"][key] for key in REMEDIES}
        difference = first_difference(stored["made_with"], made_with)
        require(
            not difference or overwrite or not self.paths(),
            f"{folder} holds an unfinished run with {difference}: choose another out=, or overwrite=true.",
        )
        if difference is None:
            self.resumes = True
            self.run["first_decoded"] = stored["first_decoded"]

    def begin(self) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            torn = [path for pattern in TORN for path in self.folder.glob(pattern)]
            for path in [*torn, *(() if self.resumes else self.paths())]:
                path.unlink()
        self.note()

    def note(self, **facts: Any) -> None:
        self.run |= facts
        write_json(self.file, {"format_version": FORMAT_VERSION, **self.run})

    def paths(self) -> list[Path]:
        """The newest first."""
        return sorted(self.folder.glob("step-*.safetensors"), reverse=True)

    def save(self, state: TrainingState) -> Path:
        path = self.folder / f"step-{state.step:09}.safetensors"
        metadata = {
            "format_version": FORMAT_VERSION,
            "step": state.step,
            "seconds": state.seconds,
            "timed": state.timed,
        }
        write_tensors(path, state.tensors, metadata)
        # Any that is newer than this one was passed over as damaged.
        kept = [other for other in self.paths() if other <= path][:KEPT]
        for other in set(self.paths()).difference(kept):
            other.unlink()
        return path

    def latest(self) -> TrainingState | None:
        for path in self.paths():
            try:
                with safe_open(path, "pt") as file:
                    metadata = {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
                    check_version(metadata, FORMAT_VERSION, path)
                    tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - no mapping
                return TrainingState(metadata["step"], metadata["seconds"], tensors, metadata.get("timed", (0, 0.0)))
            except SpecdecError:
                raise
            except (SafetensorError, ValueError) as error:
                log.warning("Passed over %s, which is damaged (%s).", path, first_line(error))
        return None

    def finish(self) -> None:
        for path in [*self.paths(), self.file]:
            path.unlink(missing_ok=True)
        if not any(self.folder.iterdir()):
            self.folder.rmdir()
