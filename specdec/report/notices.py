"""What a reader must know before trusting a run's figures."""

from collections.abc import Iterator

from specdec.report.runs import Run
from specdec.storage.files import first_difference


def warnings_of(run: Run) -> Iterator[str]:
    if run.family and not run.folder.is_dir():
        yield f"{run.name} is in the comparison, but its folder is missing."
    if (result := run.evaluation) is None:
        return
    if fault := next((difference for difference in result.differences if not difference.near_tie), None):
        yield f"{run.name} is not lossless: {fault.name} leaves plain decoding at token {fault.index}, at no near-tie."
    if run.training and (difference := first_difference(result.trained_with or {}, run.training.made_with)):
        yield f"{run.name} was evaluated with another drafter than it now holds, one trained with {difference}."
