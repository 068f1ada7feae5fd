"""From a request's first byte to its `Order`. The slow parts run in threads, each in the lane for its size."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from starlette.requests import ClientDisconnect, Request

from specdec.errors import require
from specdec.server.decoders import Decoders
from specdec.server.faults import ApiError
from specdec.server.intake import Intake, Order, blaming
from specdec.server.room import SMALL_BODY, Lanes
from specdec.server.schema import Body

PAGE_PIXELS = 10_000_000  # A4 at 300 dpi has 8.7 million
LEAST_PIXELS = 4_000_000  # what even a tiny image costs, since a processor may scale it up to 2,048 x 2,048


class Preparation:
    def __init__(self, intake: Intake) -> None:
        self.intake, self.settings, self.decoders = intake, intake.settings, Decoders()
        self.json_lanes, self.text_lanes, self.header_lanes = (Lanes(SMALL_BODY, 2) for _ in range(3))
        self.image_lanes = Lanes(PAGE_PIXELS, self.settings.max_image_requests)

    async def read(self, kind: type[Body], request: Request, take_bytes: Callable[[int], None]) -> Body:
        content = await self.receive(request, take_bytes)
        async with self.json_lanes(len(content)):
            return await asyncio.to_thread(self.intake.read, kind, content)

    async def encode(self, body: Body, body_bytes: int, image_turn: ExitStack, left: asyncio.Future[Any]) -> Order:
        """Images keep their place in their lane until `image_turn` is closed. `left` is done if the client has left."""
        if urls := body.image_urls:
            async with self.header_lanes(body_bytes):
                pixels = await asyncio.to_thread(self.measure, urls)
            lane = self.image_lanes(max(body_bytes, sum(max(count, LEAST_PIXELS) for count in pixels)))
            await lane.acquire()
            image_turn.callback(lane.release)
            if left.done():
                raise ClientDisconnect
            return await asyncio.to_thread(self.intake.encode, body, map(self.decoders.decode, urls, pixels))
        async with self.text_lanes(body_bytes):
            return await asyncio.to_thread(self.intake.encode, body, iter(()))

    def measure(self, urls: list[str]) -> list[int]:
        with blaming("messages"):
            pixels, limit = [self.decoders.measure(url) for url in urls], self.settings.max_pixels
            message = f"The images have {sum(pixels):,} pixels, and the limit is {limit:,}: scale them down."
            require(sum(pixels) <= limit, message)
        return pixels

    async def receive(self, request: Request, take_bytes: Callable[[int], None]) -> bytes:
        # A web page can post the other types to a loopback port without the browser asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "The body must be JSON: send the header Content-Type: application/json.")
        limit, seconds = self.settings.max_body_bytes, self.settings.upload_seconds
        too_large = ApiError(413, f"The body is over the limit of {limit:,} bytes: send less.", code="body_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(seconds):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise too_large
                    take_bytes(len(piece))
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {seconds:g} seconds: send it again.") from None
        return bytes(body)
