"""What a row that cannot be used does: it stops the command or, with data.skip_bad_rows, is counted."""

import logging
from collections.abc import Sequence

from specdec.data.samples import Sample
from specdec.errors import SpecdecError, require

MOST_NAMED = 5

log = logging.getLogger(__name__)


class BadRows:
    def __init__(self, skip: bool = False) -> None:
        self.skip, self.count = skip, 0
        self.first: list[str] = []

    def add(self, fault: str) -> None:
        """`fault` begins with the row's name."""
        if not self.skip:
            raise bad_row_error(fault)
        self.count += 1
        if len(self.first) < MOST_NAMED:
            self.first.append(fault)

    def report(self, kept: int) -> None:
        if self.count and not kept:
            raise SpecdecError(f"None of the {self.count} rows can be used. The first: {self.first[0]}")
        for fault in self.first:
            log.warning("Skipped %s", fault)
        if self.count:
            log.warning("Skipped %d of %d rows.", self.count, self.count + kept)


def bad_row_error(fault: str) -> SpecdecError:
    return SpecdecError(f"{fault.removesuffix('.')} (data.skip_bad_rows=true skips such rows)")


def with_responses(samples: Sequence[Sample]) -> list[Sample]:
    """Skips those whose response is missing or broken."""
    kept, bad_rows = [], BadRows(skip=True)
    for sample in samples:
        try:
            require(sample.response() is not None, f"{sample.name} has no response.")
            kept.append(sample)
        except SpecdecError as error:
            bad_rows.add(str(error))
    bad_rows.report(len(kept))
    return kept
