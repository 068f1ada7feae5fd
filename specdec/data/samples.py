"""A sample is one item of a workload: a prompt, with what is needed to recognise it and to hold it out."""

import hashlib
import json
import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from specdec.errors import SpecdecError
from specdec.targets.messages import Chat

Message = dict[str, Any]
Prompt = str | list[int] | list[Message] | Chat
Response = str | list[int] | Message  # a message where it has reasoning or tool calls

NO_EXTRAS = "{}"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SORTED_JSON = json.JSONEncoder(sort_keys=True)  # json.dumps would make one for each call


@dataclass(frozen=True)
class Sample(ABC):
    id: str  # a hash of the content, so it survives reordering and moving the file
    name: str  # for people, such as prompts.jsonl:12
    group: str  # samples that share it are held out together
    document: str | None = field(default=None, kw_only=True)  # a page's file, relative to the folder that was read
    page: int | None = field(default=None, kw_only=True)  # from 1

    @property
    def is_page(self) -> bool:
        return self.page is not None

    @abstractmethod
    def prompt(self) -> Prompt:
        """What the engine is given. It is built on demand, so that a sample stays small however large its prompt."""

    def hint(self) -> str:
        """Text that the response is likely to hold."""
        return ""

    def response(self) -> Response | None:
        """The answer that the data gives, if any. One that is malformed or ambiguous raises only here, when wanted."""
        return None

    def served(self) -> list[int] | None:
        """The tokens that were sent in reply, if it comes from a server's record."""
        return None


@dataclass(frozen=True)
class TextSample(Sample):
    prompt_json: str  # a string keeps the sample immutable and hashable
    response_json: str = "null"  # in neither the id nor the group
    response_fault: str | None = None
    extras_json: str = NO_EXTRAS
    served_json: str = "null"

    @classmethod
    def from_prompt(cls, prompt: str | list[Any], name: str, extras_json: str = NO_EXTRAS) -> Self:
        return cls(id_of(prompt, extras_json), name, group_of(prompt), json.dumps(prompt), extras_json=extras_json)

    def prompt(self) -> Prompt:
        return with_extras(json.loads(self.prompt_json), self.extras_json)

    def response(self) -> Response | None:
        if self.response_fault is not None:
            raise SpecdecError(self.response_fault)
        return json.loads(self.response_json)

    def served(self) -> list[int] | None:
        return json.loads(self.served_json)


def extras_of(tools: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    """What a chat template reads beside the messages. The tools keep their keys' order, since templates print it."""
    extras = {"tools": tools, "variables": dict(sorted(variables.items()))}
    return json.dumps({name: value for name, value in extras.items() if value}) if tools or variables else NO_EXTRAS


def with_extras(messages: Any, extras_json: str) -> Prompt:
    return messages if extras_json == NO_EXTRAS else Chat(messages, **json.loads(extras_json))


def id_of(content: object, extras_json: str) -> str:
    """Stored responses are found by it, so all that the target reads is in it."""
    return digest(content if extras_json == NO_EXTRAS else [content, extras_json])


def group_of(prompt: str | list[Any]) -> str:
    """With other tools, variables or earlier reasoning, a prompt is still one that was trained on."""
    return digest(_fold(prompt if isinstance(prompt, str) else without_reasoning(prompt)))


def without_reasoning(turns: list[Any]) -> list[Any]:
    if not isinstance(turns[0], dict):  # token ids
        return turns
    return [{key: turn[key] for key in turn if key not in REASONING_FIELDS} for turn in turns]


def digest(content: object) -> str:
    """A hash of JSON-like content that is the same in every process and on every machine."""
    return hashlib.sha256(_SORTED_JSON.encode(content).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    if not path.is_file():
        raise SpecdecError(f"{path} is a broken link or no regular file; replace it")
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise SpecdecError(f"cannot read {path}: {error.strerror}; check the file") from None


def _fold(content: object) -> object:
    """Removes differences of letter case, white space and the encoding of accents from every string within."""
    if isinstance(content, str):
        return " ".join(unicodedata.normalize("NFC", content).casefold().split())
    if isinstance(content, list):
        return [_fold(item) for item in content]
    if isinstance(content, dict):
        return {key: _fold(value) for key, value in content.items()}
    return content
