"""The main commands as functions, for scripts and notebooks. Each takes a dict of the command's keys."""

import json
import logging
import os
import signal
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from specdec.drafters.code import BEING_READ
from specdec.errors import SpecdecError, require
from specdec.keys import programs_root
from specdec.overrides.mapping import settings_from
from specdec.overrides.schema import Schema
from specdec.progress import log_to_console
from specdec.storage.files import read_json

# Calls share Hydra, accelerate and torch's generators, so those from several threads take turns.
ONE_AT_A_TIME = threading.RLock()


def run(settings: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Regenerate, train and evaluate. Returns what eval.json holds, or {} on any rank but the first."""
    evaluated = call("run", settings)
    return read_json(evaluated) if evaluated else {}


def train(settings: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Returns the `drafter`'s folder and the `metrics`, which are the rows of metrics.jsonl."""
    out = call("train", settings)
    lines = (out / "metrics.jsonl").read_text().splitlines()[1:] if (out / "metrics.jsonl").exists() else []
    return {"drafter": str(out / "drafter"), "metrics": [json.loads(line) for line in lines]}


def evaluate(settings: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Returns what eval.json holds."""
    return read_json(call("evaluate", settings))


def compare(settings: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Returns what compare.json holds: the table is its `rows`."""
    return read_json(call("compare", settings))


def call(command: str, given: Mapping[str, Any]) -> Any:
    file, schema = BEING_READ.get(), Schema(command)
    require(not file, f'{file} calls specdec.{command} as it is read: put that under if __name__ == "__main__".')
    try:
        with ONE_AT_A_TIME, own_logging(), own_torch(), own_accelerate():
            return schema.job(settings_from(given, schema, programs_root() / "configs"))
    except SpecdecError as error:  # its line says all, and a notebook would show pages of frames before it
        raise error.with_traceback(None) from None
    except (KeyboardInterrupt, SystemExit) as stop:
        traceback.clear_frames(stop.__traceback__)  # a notebook keeps them, and they hold the target and the features
        if isinstance(stop, SystemExit) and stop.code == 128 + signal.SIGINT:  # training has saved a checkpoint
            raise KeyboardInterrupt from None
        raise


@contextmanager
def own_logging() -> Iterator[None]:
    logger = logging.getLogger("specdec")
    before = logger.handlers, logger.propagate, logger.level
    if not logger.hasHandlers():  # else the caller has said where lines go
        log_to_console(logger.level or logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)


@contextmanager
def own_torch() -> Iterator[None]:
    """Training seeds the generators, after which a caller's random search would draw the same point every time."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def own_accelerate() -> Iterator[None]:
    """accelerate keeps the first Accelerator's options for the process, and offers no way to set them aside."""
    is_launched = "LOCAL_RANK" in os.environ  # then PartialState holds the process group, which all share
    states = [cls._shared_state for cls in (AcceleratorState, GradientState, *(() if is_launched else (PartialState,)))]
    callers = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, before in zip(states, callers):
            state.clear()
            state.update(before)
