"""The requests that were answered and their responses, as a prompt file."""

import fcntl
import hashlib
import json
import logging
import mimetypes
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from specdec.data.prompt_files import JSON_LINES_SUFFIXES
from specdec.data.rows import RECORD_FIELD, RECORD_START, RECORD_VERSION, prompt_from_row
from specdec.errors import SpecdecError, first_line, require
from specdec.server.intake import Order
from specdec.server.replies import Reply
from specdec.server.schema import ChatBody, Message, Part
from specdec.storage.files import replacing_file
from specdec.storage.images import locate_image

log = logging.getLogger(__name__)

Json = dict[str, Any]


class Record:
    """Each row has the version, so that a record can be cut and joined by lines. Its methods suit any thread."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.images = self.path.with_name(f"{self.path.name}.images")
        require(self.path.suffix.lower() in JSON_LINES_SUFFIXES, f"server.record is {path!r}: name a .jsonl file.")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab+", opener=private) as file:
                file.seek(0)
                start = file.read(len(RECORD_START)).decode(errors="replace")
        except OSError as error:
            raise SpecdecError(f"Cannot write {path} ({error.strerror}): choose another server.record.") from None
        require(start in ("", RECORD_START), f"{path} exists and is no record: choose another server.record.")

    def add(self, reply: Reply, escaped: Callable[[Any], Any]) -> None:
        """A failure is the operator's to know of, and costs the client nothing."""
        try:
            self.append("".join(f"{json.dumps(row)}\n" for row in self.rows(reply, escaped)).encode())
        except (OSError, RecursionError, SpecdecError) as error:
            log.warning("A request is missing from %s: %s", self.path, first_line(error))

    def rows(self, reply: Reply, escaped: Callable[[Any], Any]) -> Iterator[Json]:
        """One for each choice."""
        order = reply.order
        chat = self.chat(order, escaped)
        for index, choice in enumerate(reply.choices):
            prompt = chat or {"input_ids": order.prompts[index // order.body.n].token_ids}
            ending = {"temperature": order.body.temperature, "finish_reason": reply.finish_reason(index)}
            response = {"response": reply.written(index).message(), "response_ids": choice.token_ids}
            yield {RECORD_FIELD: RECORD_VERSION} | reply.head | prompt | ending | response

    def chat(self, order: Order, escaped: Callable[[Any], Any]) -> Json | None:
        """None where only token ids would read back as the prompt that was served."""
        if not isinstance(body := order.body, ChatBody):
            return None
        others = {"tools": body.offered_tools, "chat_template_kwargs": order.variables}
        row = {"messages": [*map(self.message, body.messages)]} | {key: own for key, own in others.items() if own}
        if reads_back(row) and escaped(row) == row:
            return row
        require(not body.image_urls, "beside its images it has a control token, a last assistant turn or no user's.")
        return None

    def message(self, message: Message) -> Json:
        parts = [self.part(part) for part in message.content]
        content = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or ""
        return {"role": message.role, "content": content} | message.beside_content()

    def part(self, part: Part) -> Json:
        """An image is a file, since a chat sends it again with each turn, and a prompt file is read whole."""
        if part.image_url is None:
            return {"type": "text", "text": part.text}
        content = locate_image(url := part.image_url.url)
        assert isinstance(content, bytes)
        suffix = mimetypes.guess_extension(url[len("data:") : 64].partition(";")[0]) or ""
        path = self.images / (hashlib.sha256(content).hexdigest()[:32] + suffix)
        if not path.exists():
            self.images.mkdir(mode=0o700, exist_ok=True)
            with replacing_file(path) as partial:
                partial.write_bytes(content)
        return {"type": "image", "image": f"{self.images.name}/{path.name}"}

    def append(self, lines: bytes) -> None:
        """All of them or none. The file is opened each time, so it may be moved away while the server runs."""
        with open(self.path, "ab+", buffering=0, opener=private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # against other threads, and other servers
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # as an editor or a kill may leave it
                lines = b"\n" + lines
            try:
                while lines:
                    lines = lines[file.write(lines) :]
            except OSError:
                file.truncate(size)
                raise


def private(path: str, flags: int) -> int:
    """The file holds what users wrote."""
    return os.open(path, flags, 0o600)


def reads_back(row: Json) -> bool:
    """A prompt file's reader wants a user's message, and takes a last assistant turn for the response."""
    try:
        return len(prompt_from_row(row).turns) == len(row["messages"])
    except SpecdecError:
        return False
