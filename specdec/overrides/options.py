"""Hydra's flags, told apart from the words of a command line wherever they stand."""

import os
from argparse import ArgumentParser
from pathlib import Path
from typing import Any, NoReturn

from specdec.errors import SpecdecError, require
from specdec.overrides.resolvers import home

INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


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
