"""Adds to a command's --help what the comments in configs/ say of each key. Hydra drops them as it reads the files."""

import re
from collections.abc import Iterator

from specdec.keys import programs_root

KEY = re.compile(r"( *)(\w[\w -]*):(?: |$)")
# The files that define each group's keys. Drafters share all but their options, which each has in its own file.
GROUPS = ("target/base", "data/default", "engine/default", "quant/search", "drafter/*", "drafter/dflash2")


def explained(help_text: str, command: str) -> str:
    comments = comments_of(command)
    return "".join(f"{line}  # {comments[key]}\n" if key in comments else f"{line}\n" for key, line in keyed(help_text))


def comments_of(command: str) -> dict[str, str]:
    """By dotted key. A later file wins, so a command can explain a shared key in its own words."""
    configs, comments = programs_root() / "configs", {}
    for pattern in (*GROUPS, "common", command):
        for file in sorted(configs.glob(f"{pattern}.yaml")):
            group = "" if file.parent == configs else f"{file.parent.name}."
            for key, line in keyed(file.read_text(encoding="utf-8")):
                if key and (comment := line.partition("  # ")[2]):
                    comments[group + key] = comment
    return comments


def keyed(text: str) -> Iterator[tuple[str | None, str]]:
    """Each line of some YAML, after the dotted key that it sets, if any."""
    path: list[str] = []
    for line in text.splitlines():
        if found := KEY.match(line):
            path[len(found[1]) // 2 :] = [found[2]]
        yield ".".join(path) if found else None, line
