"""Has Hydra run a command line: one job, a sweep of them, or one of its views of the config."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, NoReturn

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from specdec.errors import SpecdecError, require
from specdec.overrides.faults import explained_faults
from specdec.overrides.help import explained
from specdec.overrides.own_presets import shipped_configs
from specdec.overrides.resolvers import home, register_resolvers
from specdec.overrides.schema import Schema
from specdec.overrides.words import Words
from specdec.progress import log_to_console

INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class Jobs:
    """Hydra's task. It keeps the jobs' errors for afterwards, where they cannot be taken for Hydra's own."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.process = schema, os.getpid()
        self.count = 0
        self.errors: list[Exception] = []

    def run(self, config: DictConfig) -> None:
        self.count += 1
        log_to_console()
        try:
            with explained_faults(self.schema):
                settings = self.settings(config)
            self.schema.job(settings)
        except Exception as error:
            if os.getpid() != self.process:  # a launcher plugin's worker, whose list nobody reads
                raise
            self.errors.append(error)

    def settings(self, config: DictConfig) -> Any:
        """In a sweep, a job's `out` is a folder of its own in the one given."""
        runner = HydraConfig.get()
        in_sweep = runner.mode == RunMode.MULTIRUN
        settings = self.schema.checked(config, runner.runtime.output_dir if in_sweep or runner.run.dir != "." else None)
        if in_sweep and hasattr(settings, "wandb"):
            settings.wandb.group = settings.wandb.group or Path(settings.out).parent.name
        if hasattr(settings, "compare"):
            from specdec.overrides.entries import Entries  # not at the top, so that --help does not wait for torch

            given: Any = OmegaConf.to_container(runner.overrides)  # as typed, with any ${...} still in them
            words = [*given["task"], *(word for word in given["hydra"] if "hydra.searchpath=" in word)]
            Entries(config, lambda more: hydra.compose(runner.job.config_name, [*words, more]), words).fill(settings)
        return settings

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

    jobs, configs = Jobs(schema), Path(options["config_path"])
    with explained_faults(schema, words), shipped_configs(configs, words, options.get("config_dir")) as shipped:
        options |= {} if shipped == configs else {"config_path": str(shipped)}  # which may be a pkg:// address
        if "shell_completion" not in options:  # whose words are no keys
            words = Words(words, schema, multirun="multirun" in options, compose=compose).overrides()
        with explained_keys(schema.command) if "help" in options else nullcontext():
            run_hydra(program, words, options, jobs.run)
    jobs.raise_first_error()


@contextmanager
def explained_keys(command: str) -> Iterator[None]:
    printed = StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:  # Hydra exits once it has printed its help
        print(explained(printed.getvalue(), command), end="")


def run_hydra(program: Path, overrides: list[str], options: dict[str, Any], task: Callable[[DictConfig], None]) -> None:
    sys.argv = [str(program), *overrides, *as_flags(options)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors, where it would print them and exit
    hydra.main(config_path=None, version_base="1.3")(task)()


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SpecdecError(f"{message}; settings are written key=value, and --help lists them")


def split_options(arguments: list[str], program: Path) -> tuple[list[str], dict[str, Any]]:
    """The words, and the options that were given, such as {"multirun": True}."""
    parser = Parser(add_help=False)
    parser.add_argument("words", nargs="*")
    for flags in (["--help", "-h"], ["--hydra-help"], ["--version"], ["--resolve"]):
        parser.add_argument(*flags, action="store_true")
    for flags in (["--config-dir", "-cd"], ["--config-name", "-cn"], ["--config-path", "-cp"], ["--package", "-p"]):
        parser.add_argument(*flags)
    parser.add_argument("--experimental-rerun")
    modes = parser.add_mutually_exclusive_group()
    for flags in (["--run", "-r"], ["--multirun", "-m"], ["--shell-completion", "-sc"]):
        modes.add_argument(*flags, action="store_true")
    modes.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    modes.add_argument("--info", "-i", choices=INFO, nargs="?", const="all")

    options = {name: value for name, value in vars(parser.parse_intermixed_args(arguments)).items() if value}
    require("resolve" not in options or options.keys() & {"cfg", "help"}, "--resolve goes with --cfg job or --help")
    if "config_dir" in options:
        options["config_dir"] = home(options["config_dir"])
    configs = options.get("config_path", "../configs")
    options["config_path"] = configs if "://" in configs else os.path.normpath(program.parent / configs)
    return options.pop("words", []), {"config_name": program.stem} | options


def as_flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
