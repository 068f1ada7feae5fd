"""What `parse` keeps in `out`: every page as it ends, and each document once it has all of its pages."""

import os
from collections import defaultdict
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from specdec.data.samples import digest, file_digest
from specdec.errors import require
from specdec.parsing.documents import Document
from specdec.parsing.formats import FORMATS, Pages
from specdec.parsing.pages import ParsedPage
from specdec.storage.files import write_text, writing
from specdec.storage.journal import Journal

PAGES_FILE = "parse.jsonl"
WRITTEN_FILE = ".written.jsonl"


@dataclass
class Written:
    """A version of a document's file. It tells ours from one that the user has edited, or had there before."""

    id: str
    file: str
    content: str  # the file's digest
    made_of: str  # that of the pages and the settings
    source: str = ""  # the path of the PDF or image


class Folder:
    def __init__(self, out: Path, made_with: dict[str, Any], format: str, overwrite: bool) -> None:
        self.out, self.overwrite = out, overwrite
        _, self.as_text = FORMATS[format]
        self.pages = Journal(out / PAGES_FILE, ParsedPage, made_with, overwrite)
        self.written = Journal(out / WRITTEN_FILE, Written, {})
        self.versions: dict[str, dict[str, Written]] = defaultdict(dict)  # by file and content
        for version in self.written.values():
            self.versions[version.file][version.content] = version

    def is_parsed(self, page_id: str) -> bool:
        """A page that could not be rendered is tried anew, since its file may be back."""
        return page_id in self.pages and bool(self.pages[page_id].attempts)

    def needs_writing(self, document: Document) -> bool:
        """Refuses to replace what is not ours, or is another document's."""
        path, versions, made_of = self.out / document.file, self.versions[document.file], self.made_of(document)
        if self.overwrite or not os.path.lexists(path):
            return True
        if path.is_file() and (content := file_digest(path)) in versions:
            if versions[content].made_of == made_of:
                return not all(self.is_parsed(page.id) for page in document.pages)
            source, own = Path(versions[content].source), document.pages[0]
            is_another = source.is_file() and file_digest(source) != own.group
            require(not is_another, f"{path} is of {source}, not {own.path}: choose another out=, or overwrite=true.")
            return True
        is_edited_result = path.is_file() and any(version.made_of == made_of for version in versions.values())
        require(is_edited_result, f"{path} is not as parse wrote it: move it, choose another out=, or overwrite=true.")
        return False

    def pages_of(self, document: Document) -> Pages:
        return [(page, self.pages[page.id]) for page in document.pages]

    def write(self, document: Document, text: str) -> None:
        path, content = self.out / document.file, sha256(text.encode()).hexdigest()[:16]
        origin = self.made_of(document), str(document.pages[0].path)
        # First, so that no kill leaves a file of ours that we do not know.
        self.written.append(Written(digest([document.file, content]), document.file, content, *origin))
        with writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)

    def made_of(self, document: Document) -> str:
        return digest([self.pages.made_with, [page.id for page in document.pages]])
