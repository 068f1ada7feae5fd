"""A run's figures go to metrics.jsonl and to wandb. Only numbers and settings do, never prompts or outputs."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from netrc import NetrcParseError, netrc
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from uuid import uuid4

from specdec.errors import SpecdecError, first_line, require_choice
from specdec.storage.claim import check_output
from specdec.storage.files import check_version, read_json, write_json, write_text, writing

FORMAT_VERSION = 1


@dataclass
class WandbSettings:
    project: str
    name: str | None
    mode: str
    group: str | None = None

    def __post_init__(self) -> None:
        require_choice("wandb.mode", self.mode, ("auto", "online", "offline", "disabled"))


@dataclass
class Tracker:
    run: Any  # None without wandb
    path: Path

    def start_training(self, step: int = 0) -> None:
        """Keeps the rows up to `step`, from which the run goes on."""
        lines = self.path.read_text().split("\n")[1:-1] if step and self.path.exists() else []  # the last may be torn
        kept = [line for line in lines if line.startswith("{") and json.loads(line).get("step", 0) <= step]
        write_text(self.path, "\n".join([json.dumps({"format_version": FORMAT_VERSION}), *kept, ""]))
        if self.run:  # wandb's own step cannot go back, as a resumed run does
            self.run.define_metric("train/*", step_metric="train/step")

    def log_training(self, figures: dict[str, float]) -> None:
        with writing(self.path), self.path.open("a") as file:
            print(json.dumps(figures), file=file)
        if self.run:
            self.run.log({f"train/{name}": value for name, value in figures.items()})

    def log_evaluation(self, result: dict[str, Any]) -> None:
        numbers = {name: value for name, value in result.items() if isinstance(value, int | float)}
        numbers |= {f"speedup_at_batch_{speed['batch_size']}": speed["speedup"] for speed in result["speeds"]}
        if self.run:
            self.run.summary.update({f"eval/{name}": value for name, value in numbers.items()})


@contextmanager
def tracking(
    out: Path, settings: WandbSettings, config: dict[str, Any], resumes: bool | None = None
) -> Iterator[Tracker]:
    """Training says whether it `resumes`, and then continues the wandb run that it began.

    A run that the caller's script has open is left alone.
    """
    mode: Any = wandb_mode(settings.mode)
    if mode == "disabled":  # wandb's own such run would take the place of the caller's
        yield Tracker(None, out / "metrics.jsonl")
        return
    import wandb

    # The console would carry text, and the metadata the command line.
    quiet = wandb.Settings(silent=True, console="off", x_disable_meta=True, disable_git=True, disable_code=True)
    options: dict[str, Any] = {"project": settings.project, "name": settings.name or out.name, "group": settings.group}
    check_output(out / "wandb", is_folder=True)
    if resumes is not None:
        options["id"] = run_id(out / "wandb/specdec.json", resumes)
        options |= {"resume": "allow", "allow_val_change": True} if mode == "online" else {}
    with quiet_log_failures():
        try:
            with writing(out / "wandb"):
                run = wandb.init(dir=out, config=config, mode=mode, settings=quiet, reinit="create_new", **options)
        except wandb.Error as error:
            raise SpecdecError(
                f"wandb cannot start in {out / 'wandb'} ({first_line(error)}): mend that, or set wandb.mode=disabled."
            ) from error
        try:  # as a context manager, the run would print a traceback for every fault and stop
            yield Tracker(run, out / "metrics.jsonl")
        except BaseException:
            with suppress(OSError):  # the first fault is the one to report
                run.finish(1)
            raise
        with writing(out / "wandb"):
            run.finish(0)


@contextmanager
def quiet_log_failures() -> Iterator[None]:
    """On a full disk, each line of wandb's debug log would print a traceback."""
    before, logging.raiseExceptions = logging.raiseExceptions, False
    try:
        yield
    finally:
        logging.raiseExceptions = before


def run_id(path: Path, resumes: bool) -> str:
    if not (resumes and path.exists()):
        with writing(path.parent):
            path.parent.mkdir(exist_ok=True)
        write_json(path, {"format_version": FORMAT_VERSION, "id": uuid4().hex[:12]})
    check_version(stored := read_json(path), FORMAT_VERSION, path)
    return stored["id"]


def wandb_mode(asked: str) -> str:
    """Online only with a key at hand, since wandb would otherwise stop to ask for one."""
    if asked != "auto":
        return asked
    if mode := os.environ.get("WANDB_MODE"):
        return mode
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        stored = host in netrc(os.environ.get("NETRC")).hosts
    except (OSError, NetrcParseError):
        stored = False
    return "online" if stored or os.environ.get("WANDB_API_KEY") else "offline"
