"""Has Hydra run a command line: one job, a sweep of them, or one of its views of the config."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import hydra
import yaml
from omegaconf import DictConfig

from specdec.errors import SpecdecError
from specdec.overrides.conversion import start_job
from specdec.overrides.faults import explained_faults
from specdec.overrides.options import as_flags, split_options
from specdec.overrides.resolvers import register_resolvers
from specdec.overrides.schema import Schema
from specdec.overrides.words import Words


class Jobs:
    """Hydra's task. It keeps the jobs' errors for afterwards, where they cannot be taken for Hydra's own."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.process = schema, os.getpid()
        self.count = 0
        self.errors: list[Exception] = []

    def run(self, config: DictConfig) -> None:
        self.count += 1
        try:
            with explained_faults(self.schema):
                settings = start_job(config, self.schema.settings)
            self.schema.job(settings)
        except Exception as error:
            if os.getpid() != self.process:  # a launcher plugin's worker, whose list nobody reads
                raise
            self.errors.append(error)

    def raise_first_error(self) -> None:
        for error in self.errors:
            if self.count > 1 and isinstance(error, SpecdecError):
                raise SpecdecError(f"{len(self.errors)} of {self.count} jobs failed. The first: {error}") from error
            raise error


def launch(program: Path, schema: Schema, arguments: list[str]) -> None:
    register_resolvers()
    words, options = split_options(arguments, program)

    def compose(overrides: list[str]) -> Any:
        where = {name: value for name, value in options.items() if name.startswith("config_")}
        with redirect_stdout(StringIO()) as printed:
            run_hydra(program, overrides, where | {"cfg": "all"}, print)
        return yaml.safe_load(printed.getvalue())

    jobs = Jobs(schema)
    with explained_faults(schema, words):
        if "shell_completion" not in options:  # whose words are no keys
            words = Words(words, schema, "multirun" in options, compose).overrides()
        run_hydra(program, words, options, jobs.run)
    jobs.raise_first_error()


def run_hydra(program: Path, overrides: list[str], options: dict[str, Any], task: Callable[[DictConfig], None]) -> None:
    sys.argv = [str(program), *overrides, *as_flags(options)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors, where it would print them and exit
    hydra.main(config_path=None, version_base="1.3")(task)()
