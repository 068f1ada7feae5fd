"""Choices in OpenAI's two formats, whole or as a stream of chunks.

With logprobs a reply can run to hundreds of megabytes, so it is written a fragment at a time, as the client takes it.
"""

import codecs
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from time import time
from typing import Any
from uuid import uuid4

from transformers.convert_slow_tokenizer import bytes_to_unicode

from specdec.server.choice import Choice
from specdec.server.intake import Order
from specdec.server.parsing import MessageParser, Written
from specdec.server.schema import TextBody
from specdec.server.wire import unpack_logprobs
from specdec.targets.frontend import Frontend

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for what JSON cannot hold

Json = dict[str, Any]
Scored = list[tuple[int, str]]  # tokens, each with its packed logprobs


def encoded(content: object) -> bytes:
    """In ASCII, since some clients would end a line at U+2028."""
    return json.dumps(content, separators=(",", ":")).encode()


def event(content: object) -> bytes:
    return b"data: " + encoded(content) + b"\n\n"


def fragments(content: object) -> Iterator[bytes]:
    """What `encoded` gives, in pieces. An iterator stands for a list whose items are made one at a time."""
    if isinstance(content, dict):
        for place, (key, value) in enumerate(content.items()):
            yield (b"," if place else b"{") + encoded(key) + b":"
            yield from fragments(value)
        yield b"}" if content else b"{}"
    elif isinstance(content, list | Iterator):
        yield b"["
        for place, item in enumerate(content):
            yield b"," if place else b""
            yield from fragments(item) if isinstance(content, list) else [encoded(item)]
        yield b"]"
    else:
        yield encoded(content)


class Spelling:
    """Single tokens as logprobs show them. Their text alone would not do: a token may be part of a character."""

    def __init__(self, frontend: Frontend) -> None:
        self.tokenizer = frontend.tokenizer
        self.added = {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items()}
        decoder = getattr(getattr(self.tokenizer, "backend_tokenizer", None), "decoder", None)
        self.alphabet = {letter: byte for byte, letter in bytes_to_unicode().items() if "ByteLevel" in repr(decoder)}
        self.bytes_of = cache(self.spell)

    def spell(self, token: int) -> bytes:
        if token in self.added:
            return self.added[token].encode()
        piece = self.tokenizer.convert_ids_to_tokens(token) or ""  # a head may have more rows than there are tokens
        if self.alphabet and all(letter in self.alphabet for letter in piece):
            return bytes(self.alphabet[letter] for letter in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def text_of(self, token: int) -> str:
        content = self.bytes_of(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


@dataclass
class Cursor:
    """How much of a choice the client has."""

    characters: int = 0  # of its content
    reasoning: int = 0  # in characters too
    tokens: int = 0
    finished: bool = False
    offset: int = 0  # in characters, of the next token's logprob
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))


class Reply(ABC):
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, order: Order, choices: list[Choice], model: str, spelling: Spelling) -> None:
        self.order, self.choices, self.spelling = order, choices, spelling
        self.cursors = [Cursor() for _ in choices]
        self.parsers = [MessageParser(order.plan) for _ in choices] if order.plan else None
        self.head: Json = {"id": f"{self.prefix}-{uuid4().hex}", "created": int(time()), "model": model}

    @abstractmethod
    def content(self, new: Written) -> Json: ...

    @abstractmethod
    def logprobs(self, scored: Scored, index: int) -> Json: ...

    def opening(self) -> bytes:
        return b""

    def whole(self) -> Iterator[bytes]:
        rest = self.head | {"object": self.whole_object, "usage": self.usage()} | self.meta()
        yield encoded(rest).removesuffix(b"}") + b',"choices":['
        for index in range(len(self.choices)):
            yield b"," if index else b""
            yield from fragments(self.advance(index))
        yield b"]}"

    def new_chunks(self) -> Iterator[bytes]:
        """A chunk for each choice that has grown or ended since the last call."""
        for entry in filter(None, map(self.advance, range(len(self.choices)))):
            if self.order.logprobs is None:
                yield event(self.chunk([entry]))
            else:
                yield from chain([b"data: "], fragments(self.chunk([entry])), [b"\n\n"])

    def closing(self) -> bytes:
        last = ({"usage": self.usage()} if self.order.body.stream_options.include_usage else {}) | self.meta()
        return (event(self.chunk([], **last)) if last else b"") + b"data: [DONE]\n\n"

    def chunk(self, choices: list[Json], **more: object) -> Json:
        usage = {"usage": None} if self.order.body.stream_options.include_usage else {}
        return self.head | {"object": self.chunk_object, "choices": choices} | usage | more

    def written(self, index: int) -> Written:
        """A choice so far. Its calls come all at once, when it has ended."""
        choice = self.choices[index]
        if self.parsers is None:
            return Written(choice.text)
        cut = choice.finish_reason == "length" or choice.stream.stopped
        return self.parsers[index].read(choice.text, finished=choice.finish_reason is not None, cut=cut)

    def finish_reason(self, index: int) -> str | None:
        reason = self.choices[index].finish_reason
        return "tool_calls" if reason == "stop" and self.written(index).calls else reason

    def advance(self, index: int) -> Json | None:
        choice, cursor = self.choices[index], self.cursors[index]
        if cursor.finished or cursor.tokens == len(choice.token_ids):
            return None
        whole = self.written(index)
        new = Written(whole.content[cursor.characters :], whole.reasoning[cursor.reasoning :], whole.calls)
        fresh = zip(choice.token_ids[cursor.tokens :], choice.logprobs[cursor.tokens :])
        scored = [(token, packed) for token, packed in fresh if token not in choice.stream.hidden]
        cursor.characters, cursor.reasoning = len(whole.content), len(whole.reasoning)
        cursor.tokens, cursor.finished = len(choice.token_ids), choice.finish_reason is not None
        if not (new or scored or cursor.finished):
            return None
        logprobs = None if self.order.logprobs is None else self.logprobs(scored, index)
        return {"index": index, **self.content(new), "logprobs": logprobs, "finish_reason": self.finish_reason(index)}

    def usage(self) -> Json:
        read = sum(len(prompt.token_ids) for prompt in self.order.prompts)
        written = sum(len(choice.token_ids) for choice in self.choices)
        cached = sum(choice.cached_tokens for choice in self.choices[:: self.order.body.n])  # a prompt counts once
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def meta(self) -> Json:
        if not self.order.body.return_meta_info:
            return {}
        lengths = [length for choice in self.choices for length in choice.step_lengths]
        acceptance = {"spec_accept_length": sum(lengths) / len(lengths)} if lengths else {}
        return {"meta_info": {"spec_verify_ct": len(lengths)} | acceptance}


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(event(self.chunk([{"index": index} | role])) for index in range(len(self.choices)))

    def content(self, new: Written) -> Json:
        return {"delta": new.delta()} if self.order.body.stream else {"message": new.message() | {"refusal": None}}

    def logprobs(self, scored: Scored, index: int) -> Json:
        entries = (
            self.entry(token, value) | {"top_logprobs": [self.entry(*other) for other in top]}
            for token, value, top in unpacked(scored)
        )
        return {"content": entries, "refusal": None}

    def entry(self, token: int, value: float) -> Json:
        text, content = self.spelling.text_of(token), self.spelling.bytes_of(token)
        return {"token": text, "logprob": max(LOWEST_LOGPROB, value), "bytes": list(content)}


class TextReply(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def content(self, new: Written) -> Json:
        return {"text": new.content}

    def logprobs(self, scored: Scored, index: int) -> Json:
        """As at OpenAI, offsets count from the prompt's start, and the alternatives include the token itself."""
        body, cursor, text_of, offsets = self.order.body, self.cursors[index], self.spelling.text_of, []
        assert isinstance(body, TextBody)
        prompt = body.prompt[index // body.n]
        for token, _ in scored:
            content = self.spelling.bytes_of(token)
            if content and content[0] >> 6 != 0b10:  # it starts a character, so one that was left unfinished is over
                cursor.offset += len(cursor.decoder.decode(b"", final=True))
            offsets.append(cursor.offset + (len(prompt) if isinstance(prompt, str) else 0))
            cursor.offset += len(cursor.decoder.decode(content))
        return {
            "tokens": (text_of(token) for token, _ in scored),
            "token_logprobs": (max(LOWEST_LOGPROB, value) for _, value, _ in unpacked(scored)),
            "top_logprobs": (
                {text_of(other): max(LOWEST_LOGPROB, logprob) for other, logprob in [*top, (token, value)]}
                for token, value, top in unpacked(scored)
            ),
            "text_offset": iter(offsets),
        }


def unpacked(scored: Scored) -> Iterator[tuple[int, float, list[tuple[int, float]]]]:
    """Each token with its logprob and its alternatives."""
    return ((token, *unpack_logprobs(packed)) for token, packed in scored)
