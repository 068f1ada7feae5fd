"""The target's responses on disk, a line for each as it finishes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdec.storage.journal import Journal


@dataclass
class Response:
    id: str  # the sample's
    name: str
    token_ids: list[int]
    text: str
    finish_reason: str  # "stop", "length" or "loop"


class ResponseFile:
    def __init__(self, path: Path, made_with: dict[str, Any], overwrite: bool = False) -> None:
        """`made_with` is what the responses depend on. Stored ones that were made otherwise are never mixed in."""
        self.path, self.made_with = path, made_with
        self.responses = Journal(path, Response, made_with, overwrite)

    def append(self, response: Response) -> None:
        self.responses.append(response)

    def part(self, rank: int) -> "ResponseFile":
        """Where one of several ranks appends, until `merge_parts`."""
        return ResponseFile(self.path.with_suffix(f".rank{rank}.jsonl"), self.made_with)

    def merge_parts(self, overwrite: bool = False) -> None:
        for path in sorted(self.path.parent.glob(f"{self.path.stem}.rank*.jsonl")):
            part = Journal(path, Response, self.made_with, overwrite)
            for response in part.values():
                if response.id not in self.responses:
                    self.append(response)
            part.remove()
