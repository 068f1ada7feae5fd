"""Names that tell runs apart."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

from specdec.report.runs import Run
from specdec.report.settings import Setting, candidates, compare_settings, telling

SHORT = 20  # characters; a folder's name up to this long is shown as it is
DIGEST = re.compile(r"-[0-9a-f]{6}$")  # ends the name of a sweep's folder if characters were changed or cut off


def folder_names(folders: Sequence[Path]) -> list[str]:
    """As much of each path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    distinct = len({path.name for path in paths}) == len(paths)
    return [path.name if distinct else str(path.relative_to(shared)) for path in paths]


def shorten_sweeps(runs: list[Run]) -> None:
    """A sweep's folders are named after all its keys. Its runs are named and ordered by those that were swept."""
    sweeps = defaultdict(list)
    for place, run in enumerate(runs):
        if "=" in run.folder.name and run.family is None:
            sweeps[run.folder.resolve().parent].append(place)
    for sweep, places in sweeps.items():
        jobs = [runs[place] for place in places]
        if len(jobs) < 2 or max(len(job.folder.name) for job in jobs) <= SHORT:
            continue
        others = {run.name for place, run in enumerate(runs) if place not in places}
        parents = [PurePath(job.name).parent for job in jobs]
        if len(sweeps) > 1 and not parents[0].name:
            parents = [PurePath(sweep.name)] * len(jobs)
        names = [f"{parent}/{name}" if parent.name else name for parent, name in zip(parents, swept_keys(jobs))]
        if len(set(names) - others) == len(jobs):
            for place, (name, job) in zip(places, sorted(zip(names, jobs), key=lambda pair: by_number(pair[0]))):
                runs[place], job.name = job, name


def swept_keys(jobs: Sequence[Run]) -> list[str]:
    """From the folders' names and, where those may be cut off, from the settings that the runs recorded."""
    typed = [typed_keys(job.folder.name) for job in jobs]
    settings = compare_settings(jobs)
    last = {list(own)[-1] for job, own in zip(jobs, typed) if DIGEST.search(job.folder.name)}
    swept = {key: Setting(key, [own.get(key) for own in typed], differs=True) for own in typed for key in own}
    swept |= {setting.key: setting for setting in settings if setting.key in last and not setting.partial}
    chosen = telling([*(own for own in swept.values() if not own.partial), *candidates(settings), *swept.values()])
    return [
        " ".join(f"{own.key}={own.values[index]}" for own in chosen if own.values[index] is not None) or job.folder.name
        for index, job in enumerate(jobs)
    ]


def typed_keys(folder: str) -> dict[str, str]:
    words = re.split(r",(?=[\w.+]+=)", DIGEST.sub("", folder))
    return {key: value for key, _, value in (word.partition("=") for word in words)}


def by_number(name: str) -> list[str | float]:
    """Puts steps=20 before steps=100."""
    parts = re.split(r"(?<==)(\d+(?:\.\d+)?(?:e-?\d+)?)", name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
