"""The main commands as functions, for scripts and notebooks. Each takes a dict of the command's keys."""

import json
import logging
import signal
from collections.abc import Mapping
from typing import Any

from specdec.keys import programs_root
from specdec.overrides.mapping import settings_from
from specdec.overrides.schema import Schema
from specdec.progress import log_to_console
from specdec.storage.files import read_json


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


def call(command: str, given: Mapping[str, Any]) -> Any:
    if not logging.getLogger("specdec").hasHandlers():  # else the caller has said where lines go
        log_to_console()
    schema = Schema(command)
    try:
        return schema.job(settings_from(given, schema, programs_root() / "configs"))
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:  # training has saved a checkpoint, and a notebook expects this
            raise KeyboardInterrupt from None
        raise
