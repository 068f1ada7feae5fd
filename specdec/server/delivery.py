"""Sends a reply in small pieces, each once the client has taken the last, and lets other requests run in between."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from time import perf_counter
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from specdec.server.room import Room

PIECE_BYTES = 2**16
PATIENCE_SECONDS = 30  # with a client that takes nothing while others are turned away

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
WHOLE_HEADERS = [(b"content-type", b"application/json")]


class Delivery:
    def __init__(self, send: Send, is_stream: bool, room: Room, left: asyncio.Future[Any]) -> None:
        self.send, self.room, self.left = send, room, left
        self.headers = STREAM_HEADERS if is_stream else WHOLE_HEADERS
        self.started = False

    async def write(self, fragments: Iterable[bytes], last: bool = False) -> None:
        piece = bytearray()
        for fragment in fragments:
            piece += fragment
            if len(piece) >= PIECE_BYTES:
                await self.write_piece(bytes(piece), last=False)
                piece.clear()
                await asyncio.sleep(0)
        await self.write_piece(bytes(piece), last)

    async def write_piece(self, piece: bytes, last: bool) -> None:
        if self.left.done():
            raise ClientDisconnect
        if not self.started:
            self.started, length = True, [(b"content-length", b"%d" % len(piece))] if last else []
            await self.patiently({"type": "http.response.start", "status": 200, "headers": self.headers + length})
        await self.patiently({"type": "http.response.body", "body": piece, "more_body": not last})

    async def patiently(self, message: Message) -> None:
        since = perf_counter()
        while self.room.refused_at < since:
            with suppress(TimeoutError):  # uvicorn waits before it writes, so nothing of the message has gone
                async with asyncio.timeout(PATIENCE_SECONDS):
                    return await self.send(message)
        raise ClientDisconnect
