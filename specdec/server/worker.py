"""The engine's own process, so that HTTP, tokenizers and images never compete with a step for the GIL."""

import gc
import json
import logging
import os
import socket
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from queue import SimpleQueue
from threading import Thread
from time import perf_counter
from typing import Any, NoReturn

import torch
from torch import Tensor

from specdec.drafters.settings import DrafterSettings
from specdec.drafters.sources import new_drafter
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.engine.settings import EngineSettings
from specdec.errors import SpecdecError, first_line
from specdec.progress import ConsoleHandler
from specdec.sampling.params import SamplingParams
from specdec.server.wire import HEADER, Capacity, Occupancy, Update, frame, pack_logprobs
from specdec.targets.config import read_target_config
from specdec.targets.frontend import EncodedPrompt, Frontend, TileSpan
from specdec.targets.settings import TargetSettings
from specdec.targets.target import load_target

# A step may take 1 ms. Between a request's first token and its last, steps are reported together.
SECONDS_BETWEEN_REPORTS = 0.02
MAX_LEN_WITH_IMAGES = 8192  # a page takes about 1,000 tokens, and a dense one's markup over 3,000 more


class Channel:
    """Two threads wait on the socket, so that the stepping thread never does. When it closes, the process ends."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.inbox: SimpleQueue[tuple[dict[str, Any], Tensor | None]] = SimpleQueue()
        self.outbox: SimpleQueue[bytes] = SimpleQueue()
        self.device = torch.device("cpu")
        for loop in (self.read, self.write):
            Thread(target=self.exit_after, args=(loop,), daemon=True).start()

    def exit_after(self, loop: Callable[[], None]) -> NoReturn:
        try:
            loop()
        except ConnectionError:
            os._exit(0)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)

    def read(self) -> None:
        while True:
            text_bytes, pixel_bytes = HEADER.unpack(self.fill(bytearray(HEADER.size)))
            message, pixels = json.loads(self.fill(bytearray(text_bytes))), None
            if pixel_bytes:
                on_gpu = self.device.type == "cuda"
                with torch.cuda.device(self.device if on_gpu else -1):  # pinned here, or prefill would copy them
                    pixels = torch.empty(pixel_bytes, dtype=torch.uint8, pin_memory=on_gpu)
                self.fill(pixels.numpy())
            self.inbox.put((message, pixels))

    def fill(self, buffer: Any) -> Any:
        rest = memoryview(buffer)
        while rest:
            if not (count := self.connection.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError
            rest = rest[count:]
        return buffer

    def write(self) -> None:
        while True:
            self.connection.sendall(self.outbox.get())


@dataclass(eq=False)
class Pending:
    """A choice that the engine has not been given yet."""

    choice: int
    prompt: EncodedPrompt
    params: SamplingParams
    logprobs: int | None


@dataclass
class Running:
    request: int
    output: Output
    tokens_sent: int = 0
    steps_sent: int = 0


class Worker:
    """Only the thread that calls `run` touches the engine."""

    def __init__(self, engine: Engine, channel: Channel) -> None:
        self.engine, self.channel, self.scheduler = engine, channel, engine._scheduler
        self.running: dict[int, Running] = {}  # by choice
        self.pending: dict[int, deque[Pending]] = {}  # by request, the one that has waited longest first

    def run(self) -> NoReturn:
        engine, inbox, reported = self.engine, self.channel.inbox, 0.0
        while True:
            if not engine.busy and not self.pending:
                self.handle(*inbox.get())
            while not inbox.empty():
                self.handle(*inbox.get())
            self.admit()
            urgent = any(output.finish_reason or not output.step_lengths for output in engine.step())
            if urgent or not engine.busy or perf_counter() - reported > SECONDS_BETWEEN_REPORTS:
                self.report()
                reported = perf_counter()

    def handle(self, message: dict[str, Any], pixels: Tensor | None) -> None:
        if "abort" in message:
            self.abort(message["abort"])
            return
        prompt = EncodedPrompt(message["prompt"], hint=message["hint"], cache_salt=message["cache_salt"])
        if pixels is not None:
            shapes = message["shapes"]
            tiles = [part.view(shape) for part, shape in zip(pixels.split([*map(prod, shapes)]), shapes)]
            prompt.tiles = tiles[0] if message["stacked"] else tiles
            prompt.tile_spans = [*map(TileSpan._make, message["tile_spans"])]
        queue = self.pending.setdefault(message["request"], deque())
        for choice, params in message["choices"]:
            queue.append(Pending(choice, prompt, SamplingParams(**params), message["logprobs"]))

    def abort(self, choice: int) -> None:
        """It may have just ended by itself."""
        if running := self.running.pop(choice, None):
            self.engine.abort(running.output)
            return
        for request, queue in self.pending.items():
            if found := next((pending for pending in queue if pending.choice == choice), None):
                queue.remove(found)
                if not queue:
                    del self.pending[request]
                return

    def admit(self) -> None:
        """Each request has one choice in the engine's queue or batch. Its others take turns at the room to spare."""
        if not self.pending:
            return
        served = {running.request for running in self.running.values()}
        for request in [request for request in self.pending if request not in served]:
            self.start_next(request)
        while self.pending and self.can_spare(self.pending[request := next(iter(self.pending))][0]):
            self.start_next(request)

    def can_spare(self, pending: Pending) -> bool:
        """Whether it would start at once, and leave a newcomer a slot and at most a step or two of prompts ahead."""
        slots = self.engine.max_batch
        if len(self.running) >= (slots - 1 if slots > 2 else slots):
            return False
        prefilling = [running for running in self.running.values() if not running.output.token_ids]
        if sum(len(running.output.prompt_token_ids) for running in prefilling) >= self.scheduler.prefill_tokens:
            return False
        # In full, so that it causes no pause, which would hold up newcomers.
        return self.scheduler.could_start_in_full(len(pending.prompt.token_ids) + pending.params.max_tokens)

    def start_next(self, request: int) -> None:
        queue = self.pending.pop(request)
        pending = queue.popleft()
        if queue:
            self.pending[request] = queue
        try:
            output = self.engine.add(pending.prompt, pending.params, logprobs=pending.logprobs)
            self.running[pending.choice] = Running(request, output)
        except SpecdecError as error:
            self.channel.outbox.put(frame({"refused": pending.choice, "reason": str(error)}))

    def report(self) -> None:
        updates = []
        for choice, running in list(self.running.items()):
            output, tokens, steps = running.output, running.tokens_sent, running.steps_sent
            if len(output.token_ids) > tokens:
                logprobs = [pack_logprobs(*entry) for entry in output.logprobs]
                output.logprobs.clear()
                fresh = output.token_ids[tokens:], output.step_lengths[steps:], logprobs
                drafts = output.step_drafts[steps:]
                updates.append(Update(choice, *fresh, output.finish_reason, drafts, output.cached_tokens))
                running.tokens_sent, running.steps_sent = len(output.token_ids), len(output.step_lengths)
            if output.finish_reason is not None:
                del self.running[choice]
        self.channel.outbox.put(frame({"updates": updates, "occupancy": self.occupancy()}))

    def occupancy(self) -> Occupancy:
        waiting = len(self.scheduler.waiting) + sum(map(len, self.pending.values()))
        return Occupancy(waiting, len(self.scheduler.free_slots), len(self.scheduler.pool.free))

    def capacity(self) -> Capacity:
        """Of an idle engine."""
        (_, slots, pages), width = self.occupancy(), self.scheduler.width
        context = min(self.engine.max_len, pages * self.scheduler.pool.page_size - width)
        return Capacity(context, slots, pages, width - 1)


def load_engine(keys: dict[str, Any]) -> Engine:
    own = TargetSettings(**keys["target"])
    # What is ignored has been named by the first process.
    frontend = Frontend(read_target_config(own.path), "apply" if own.generation_config == "apply" else None)
    drafter = new_drafter(DrafterSettings(**keys["drafter"]), frontend)
    settings = EngineSettings(**keys["engine"])
    settings.check_drafter(drafter)
    if settings.max_len is None and frontend.config.reads_images:
        settings = replace(settings, max_len=min(MAX_LEN_WITH_IMAGES, frontend.config.max_positions))
    target = load_target(frontend, keys["device"], own.dtype, own.backend, own.execution())
    return Engine(target, drafter, settings.taking_hints(frontend.config, drafter))


def warm_up(engine: Engine) -> None:
    """Every mode's graphs, the largest first, so that no request stalls the others or finds the memory gone.

    The automatic choice's trees would triple that time, so the rarer modes get theirs once they are expected to pay.
    """
    untouched = SamplingParams(temperature=1, top_p=1, min_p=0, repetition_penalty=1)  # by a generation config
    for penalty, top_k, logprobs, hints in product((1.0, 0.0), (1, 0), (0, None), (True, False)):
        params = replace(untouched, presence_penalty=penalty, top_k=top_k)
        engine.warm_up(params, logprobs=logprobs, hints=hints, trees=not penalty and logprobs is None)
    engine.generate([[0]], SamplingParams(max_tokens=2))


def run_worker(descriptor: int) -> None:
    logger = logging.getLogger("specdec")
    logger.handlers, logger.propagate = [ConsoleHandler()], False
    logger.setLevel(logging.INFO)
    channel = Channel(socket.socket(fileno=descriptor))
    try:
        engine = load_engine(channel.inbox.get()[0])
        warm_up(engine)
    except (SpecdecError, torch.OutOfMemoryError) as error:
        advice = "" if isinstance(error, SpecdecError) else " Lower engine.max_batch or engine.cache_tokens."
        channel.connection.sendall(frame({"fault": first_line(error) + advice}))
        return
    channel.device, worker = engine.target.device, Worker(engine, channel)
    gc.freeze()  # a full collection would walk all of torch and transformers between two steps
    channel.outbox.put(frame({"capacity": worker.capacity()}))
    try:
        worker.run()
    except BaseException as error:  # a broken CUDA context can hang an orderly exit, while clients wait
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)


if __name__ == "__main__":
    run_worker(int(sys.argv[1]))
