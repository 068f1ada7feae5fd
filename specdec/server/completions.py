"""The life of a completion request. It speaks ASGI itself, so that one block holds its slots from start to end."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from specdec.server.choice import Choice
from specdec.server.faults import ApiError
from specdec.server.link import EngineLink
from specdec.server.preparation import Preparation
from specdec.server.record import Record
from specdec.server.replies import Reply, Spelling, encoded, event
from specdec.server.room import Room
from specdec.server.schema import Body

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's, for the metrics only
PIECE_BYTES = 2**16
PATIENCE_SECONDS = 30  # with a client that takes nothing while others are turned away

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
WHOLE_HEADERS = [(b"content-type", b"application/json")]


def error_response(error: ApiError) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}}
    return Response(encoded(error.body()), error.status, headers.get(error.status), "application/json")


@dataclass(eq=False)
class Completions:
    link: EngineLink
    room: Room
    preparation: Preparation
    spelling: Spelling
    record: Record | None
    body_kind: type[Body]
    reply_kind: type[Reply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status = await self.serve(Request(scope, receive), send)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            fault = as_api_error(error)
            await error_response(fault)(scope, receive, send)
            status = fault.status
        self.link.metrics.responses.labels(status).inc()

    async def serve(self, request: Request, send: Send) -> int:
        link, preparation = self.link, self.preparation
        arrived_at, changed, choices = perf_counter(), asyncio.Event(), []
        link.check_alive()
        with self.room.entered() as share, ExitStack() as on_exit, ExitStack() as image_turn:
            with link.metrics.preparing.track_inprogress():
                body = await preparation.read(self.body_kind, request, partial(self.room.take_bytes, share))
                self.room.take_places(share, body.outputs)
                # Once the body is read, all that can come from a client is its leaving.
                left = asyncio.ensure_future(request.receive())
                left.add_done_callback(lambda _: changed.set())
                on_exit.callback(left.cancel)
                order = await preparation.encode(body, share.body_bytes, image_turn, left)

            number = next(link.numbers)
            for prompt, params, stream in zip(order.prompts, order.params, order.streams, strict=True):
                of_prompt = [Choice(copy(stream), changed, arrived_at) for _ in params]
                on_exit.enter_context(link.decoding(number, prompt, of_prompt, params, order.logprobs))
                choices += of_prompt
            choices[0].on_first_token = image_turn.close  # the engine has read the images

            async def more() -> bool:
                """Waits for new tokens, and says whether still more will follow."""
                await changed.wait()
                changed.clear()
                if left.done():
                    raise ClientDisconnect
                if fault := next((choice.fault for choice in choices if choice.fault), None):
                    raise fault
                return any(choice.finish_reason is None for choice in choices)

            reply = self.reply_kind(order, choices, preparation.settings.model_name, self.spelling)
            delivery = Delivery(send, self.room, left, is_stream=body.stream)
            if not body.stream:
                while await more():
                    pass
                await self.keep(reply)
                await delivery.write(reply.whole(), last=True)
                return 200

            await delivery.write([reply.opening()])
            try:
                while await more():  # a client that reads slowly just gets larger chunks
                    await delivery.write(reply.new_chunks())
                await self.keep(reply)
                await delivery.write(chain(reply.new_chunks(), [reply.closing()]), last=True)
                return 200
            except ClientDisconnect:
                raise
            except Exception as error:
                fault = as_api_error(error)
                await delivery.write([event(fault.body())], last=True)
                return fault.status

    async def keep(self, reply: Reply) -> None:
        """Before the reply ends, so that what a client has is in the record."""
        if self.record is not None:
            await asyncio.to_thread(self.record.add, reply, self.preparation.intake.escape.within)


class Delivery:
    """Sends a reply in small pieces, each once the client has taken the last. Other requests run in between."""

    def __init__(self, send: Send, room: Room, left: asyncio.Future[Any], *, is_stream: bool) -> None:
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
        await self.write_piece(bytes(piece), last=last)

    async def write_piece(self, piece: bytes, last: bool) -> None:
        if self.left.done():
            raise ClientDisconnect
        if not self.started:
            self.started, length = True, [(b"content-length", b"%d" % len(piece))] if last else []
            await self.send_patiently({"type": "http.response.start", "status": 200, "headers": self.headers + length})
        await self.send_patiently({"type": "http.response.body", "body": piece, "more_body": not last})

    async def send_patiently(self, message: Message) -> None:
        since = perf_counter()
        while self.room.refused_at < since:
            with suppress(TimeoutError):  # uvicorn waits before it writes, so nothing of the message has gone
                async with asyncio.timeout(PATIENCE_SECONDS):
                    return await self.send(message)
        raise ClientDisconnect


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("A request failed", exc_info=error)
    return ApiError(500, "The server failed on this request: see its log.")
