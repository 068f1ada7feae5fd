"""The HTTP process's end of the engine: starts it, hands it prompts, and deals out what comes back."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import count
from typing import Any

from torch import Tensor

from specdec.errors import SpecdecError, require
from specdec.sampling.params import SamplingParams
from specdec.server.choice import Choice
from specdec.server.faults import ApiError
from specdec.server.metrics import Metrics
from specdec.server.wire import HEADER, Capacity, Occupancy, Update, frame, spawn
from specdec.targets.frontend import EncodedPrompt

log = logging.getLogger(__name__)


class EngineLink:
    def __init__(self, writer: asyncio.StreamWriter, capacity: Capacity) -> None:
        self.writer, self.capacity, self.metrics = writer, capacity, Metrics(capacity)
        self.alive = True
        self.choices: dict[int, Choice] = {}  # the unfinished ones
        self.numbers = count()

    def check_alive(self) -> None:
        if not self.alive:
            raise engine_died()

    @contextmanager
    def decoding(
        self,
        request: int,
        prompt: EncodedPrompt,
        choices: Sequence[Choice],
        params: Sequence[SamplingParams],
        logprobs: int | None,
    ) -> Iterator[None]:
        """Has the engine fill `choices`. On the way out, those that are unfinished give up their slots."""
        self.check_alive()
        numbers = [next(self.numbers) for _ in choices]
        message = {"request": request, "logprobs": logprobs}
        self.send_prompt(prompt, message | {"choices": [*zip(numbers, map(vars, params), strict=True)]})
        self.choices.update(zip(numbers, choices))
        self.metrics.prompt_tokens.inc(len(prompt.token_ids))
        try:
            yield
        finally:
            self.metrics.cached_tokens.inc(choices[0].cached_tokens)
            for number in reversed(numbers):  # or a slot that one gives up would go to the next
                if number in self.choices:
                    self.retire(number, abort=True)

    def send_prompt(self, prompt: EncodedPrompt, message: dict[str, Any]) -> None:
        """Takes the prompt's tiles from it, since the engine has its copy."""
        stacked = isinstance(prompt.tiles, Tensor)
        tiles = [prompt.tiles] if isinstance(prompt.tiles, Tensor) else prompt.tiles or []
        pixels, shapes = [tile.flatten().numpy().data for tile in tiles], [tile.shape for tile in tiles]
        fields = {"prompt": prompt.token_ids, "hint": prompt.hint, "shapes": shapes, "stacked": stacked}
        fields |= {"tile_spans": prompt.tile_spans, "cache_salt": prompt.cache_salt}
        self.writer.write(frame(message | fields, sum(map(len, pixels))))
        for part in pixels:
            self.writer.write(part)
        prompt.tiles = None

    def retire(self, number: int, *, abort: bool) -> None:
        self.metrics.count_choice(self.choices.pop(number))
        if abort and self.alive:
            self.writer.write(frame({"abort": number}))

    async def listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while message := await read_frame(reader):
                self.dispatch(message)
        except Exception:
            log.exception("The engine's reports cannot be read")
        log.error("The engine has stopped. Until the server is restarted, it answers with status 503.")
        self.alive = False
        self.metrics.engine_up.set(0)
        for choice in self.choices.values():
            choice.fail(engine_died())

    def dispatch(self, message: dict[str, Any]) -> None:
        if "refused" in message:
            if choice := self.choices.get(message["refused"]):
                choice.fail(ApiError(400, message["reason"]))
            return
        self.metrics.show(Occupancy(*message["occupancy"]))
        for update in map(Update._make, message["updates"]):
            if choice := self.choices.get(update.choice):  # else its abort is on the way
                choice.record(update)
                if choice.finish_reason is not None:
                    self.retire(update.choice, abort=update.finish_reason is None)


def engine_died() -> ApiError:
    return ApiError(503, "The engine has stopped: see the server's log, and restart it.", code="engine_dead")


async def read_frame(reader: asyncio.StreamReader) -> dict[str, Any] | None:
    """None once the other side is gone."""
    try:
        length, _ = HEADER.unpack(await reader.readexactly(HEADER.size))
        return json.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


@asynccontextmanager
async def start_engine(keys: dict[str, Any]) -> AsyncIterator[EngineLink]:
    """`keys` name the target, the drafter and the engine's settings."""
    process, ours = spawn("specdec.server.worker")
    try:
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(frame(keys))
        if (first := await read_frame(reader)) is None:
            raise SpecdecError(f"The engine ended with status {process.wait()} as it loaded: see the lines above.")
        require("fault" not in first, first.get("fault", ""))
        link = EngineLink(writer, Capacity(*first["capacity"]))
        listening = asyncio.create_task(link.listen(reader))
        try:
            yield link
        finally:
            listening.cancel()
            writer.close()
    finally:
        process.kill()
        process.wait()
