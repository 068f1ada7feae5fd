"""The `specdec` command: picks a program, runs it, and gives its exit status."""

import os
import sys
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.keys import programs_root
from specdec.storage.files import NO_ROOM, write_failure


@dataclass
class Program:
    summary: str
    file: str  # which runs it too, and has the name of its config and of its module in specdec.commands
    folder_key: str | None = None  # the list that plain words go into


COMMANDS = {
    "run": Program("regenerate, train and evaluate in one go: the main job", "train/run.py"),
    "regenerate": Program("have the target answer the prompts", "train/regenerate.py"),
    "train": Program("train a drafter", "train/train.py"),
    "evaluate": Program("measure acceptance, speed and losslessness", "serve/evaluate.py"),
    "compare": Program("train several drafters, and measure each on several data sets", "train/compare.py"),
    "generate": Program("decode prompts", "serve/generate.py"),
    "parse": Program("turn PDFs and images into Markdown", "serve/parse.py", folder_key="documents"),
    "export": Program("write or check a drafter for another engine", "train/export.py"),
    "quantize": Program("calibrate and write a mixed-precision checkpoint", "serve/quantize.py"),
    "bench": Program("time the engine and its kernels", "serve/bench.py"),
    "serve": Program("answer OpenAI's API over HTTP", "serve/serve.py"),
    "report": Program("write one HTML page from one or more runs", "serve/report.py", folder_key="runs"),
}

USER_FAULT = 2
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(arguments: list[str] | None = None) -> int:
    try:
        run_command(*(arguments or sys.argv[1:] or ["--help"]))
    except SpecdecError as error:
        return complain(error)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as head, has all that it wants
        discard_stdout()
        return BROKEN_PIPE
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        discard_stdout()
        return complain(write_failure(error.filename or "the output", error))
    return 0


def run_command(command: str, *arguments: str) -> None:
    try:
        if command in ("-h", "--help", "help"):
            print(usage())
        elif command == "--version":
            print("specdec", version("specdec"))
        else:
            run_program(find_program(command), list(arguments))
    finally:
        print(end="", flush=True)  # so that a write fails here, and not as Python exits


def complain(error: SpecdecError) -> int:
    print("specdec:", " ".join(line.strip() for line in str(error).splitlines()), file=sys.stderr)
    return USER_FAULT


def discard_stdout() -> None:
    """Python would try to write what is left as it exits, and report that failure too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def usage() -> str:
    commands = "\n".join(f"  {name:<12}{program.summary}" for name, program in COMMANDS.items())
    return (
        f"usage: specdec <command> [key=value ...]\n\n{commands}\n\n"
        "`specdec <command> --help` lists a command's keys. With -m, key=a,b runs once for each value."
    )


def find_program(command: str) -> Program:
    if command not in COMMANDS:
        guess = "".join(f" (did you mean '{name}'?)" for name in get_close_matches(command, COMMANDS, n=1))
        raise SpecdecError(f"unknown command '{command}'{guess}; choose one of {', '.join(COMMANDS)}")
    return COMMANDS[command]


def run_program(program: Program, arguments: list[str]) -> None:
    # Imported here so that listing the commands does not wait for Hydra.
    from specdec.overrides.launch import launch
    from specdec.overrides.schema import Schema

    launch(programs_root() / program.file, Schema(Path(program.file).stem, program.folder_key), arguments)
