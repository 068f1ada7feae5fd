"""Divides samples into training and held-out ones, so that evaluation never sees what training saw."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain, zip_longest
from pathlib import PurePosixPath

from specdec.data.samples import Sample, digest
from specdec.errors import SpecdecError, require

LEAST_HELD_DOCUMENTS = 4  # where that is about a third of them or less

_rank = lru_cache(maxsize=2**18)(digest)  # every drafter of a comparison splits the same samples


def split_samples(
    samples: Iterable[Sample],
    held_out: int,
    held_out_documents: Sequence[str] = (),
    excluded_documents: Sequence[str] = (),
) -> tuple[list[Sample], list[Sample]]:
    """Returns (training, held out), without duplicates and each shuffled, so that any prefix is a fair draw.

    Documents are named by stem, path or pattern, and excluded ones are in neither list. Unless some are named to be
    held out, whole groups are until they have `held_out` samples, but never more than half of all samples; pages
    held out in that way take their documents in turn. The result depends on the samples' content, not their order.
    """
    require(held_out >= 0, f"cannot hold out {held_out} samples; ask for 0 or more")
    everything = _shuffle_distinct(samples)
    shuffled = select_samples(everything, excluded_documents=excluded_documents)
    held_groups = _named_groups(everything, held_out_documents, "hold out") or _draw_groups(shuffled, held_out)
    training = [sample for sample in shuffled if sample.group not in held_groups]
    held = [sample for sample in shuffled if sample.group in held_groups]
    require(training, "every document is held out or excluded, so none is left to train on; name fewer")
    if held_out_documents and not held:
        raise SpecdecError("every held-out document is also excluded; name each in one list only")
    return training, balanced(held) if training[0].is_page and not held_out_documents else held


def select_samples(
    samples: Iterable[Sample], documents: Sequence[str] = (), excluded_documents: Sequence[str] = ()
) -> list[Sample]:
    """Those of the named documents, or all, less the excluded ones; in the order that `split_samples` gives."""
    everything = _shuffle_distinct(samples)
    named = _named_groups(everything, documents, "hold out") or {sample.group for sample in everything}
    groups = named - _named_groups(everything, excluded_documents, "exclude")
    if named and not groups:
        raise SpecdecError("every document is excluded; exclude fewer")
    return [sample for sample in everything if sample.group in groups]


def of_documents(samples: list[Sample], documents: Sequence[str]) -> list[Sample]:
    """The training samples of the named documents, or all."""
    groups = _named_groups(samples, documents, "train on")
    return [sample for sample in samples if sample.group in groups] if groups else samples


def balanced(samples: Iterable[Sample]) -> list[Sample]:
    """Takes the groups in turn, each shuffled, so that no long document dominates a prefix."""
    groups = defaultdict(list)
    for sample in _shuffle_distinct(samples):
        groups[sample.group].append(sample)
    rounds = zip_longest(*(groups[group] for group in sorted(groups, key=lambda group: _rank(("turn", group)))))
    return [sample for sample in chain.from_iterable(rounds) if sample is not None]


def _draw_groups(samples: list[Sample], held_out: int) -> set[str]:
    sizes = Counter(sample.group for sample in samples)
    pages = any(sample.is_page for sample in samples)
    if pages and len(sizes) < 2:
        raise SpecdecError(
            f"whole documents are held out, and {samples[0].document} is the only one; "
            "point data.path= at a folder of at least 2, such as this one cut into two files"
        )
    if len(sizes) < 2:
        raise SpecdecError(
            f"training and evaluation need at least 2 different prompts between them, and the data has {len(sizes)}; "
            "point data.path= at more"
        )
    least_groups = min(LEAST_HELD_DOCUMENTS, math.ceil(len(sizes) / 3)) if pages and held_out else 0
    large = max(held_out, len(samples) // 10)  # such groups come last, since training would miss them most
    groups: set[str] = set()
    count = 0
    for group in sorted(sizes, key=lambda group: (sizes[group] > large, _rank(("group", group)))):
        if (count < held_out or len(groups) < least_groups) and count + sizes[group] <= len(samples) // 2:
            groups.add(group)
            count += sizes[group]
    return groups


def _named_groups(samples: list[Sample], patterns: Sequence[str], purpose: str) -> set[str]:
    documents = {sample.document: sample.group for sample in samples if sample.document is not None}
    groups: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) and patterns else patterns:
        matches = {group for document, group in documents.items() if _matches(document, str(pattern))}
        if not matches:
            known = ", ".join(sorted(documents)[:8]) + (", ..." if len(documents) > 8 else "")
            fix = f"give a stem, path or pattern of {known}" if documents else "the data has only prompts, so name none"
            raise SpecdecError(f"cannot {purpose} {pattern!r}, which matches no document; {fix}")
        groups |= matches
    return groups


def _matches(document: str, pattern: str) -> bool:
    path = PurePosixPath(document)
    names = (path.stem, path.name, document, document.removesuffix(path.suffix))
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)


def _shuffle_distinct(samples: Iterable[Sample]) -> list[Sample]:
    distinct: dict[str, Sample] = {}
    for sample in sorted(samples, key=lambda sample: (_rank(sample.id), sample.group)):
        distinct.setdefault(sample.id, sample)
    return list(distinct.values())
