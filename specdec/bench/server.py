"""What serving costs: the same greedy requests through the engine alone, and from streaming clients over HTTP."""

import base64
import gc
import io
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import cycle, islice
from time import perf_counter
from typing import Any, NamedTuple

import torch

from specdec.data.reading import DEFAULT_PROMPTS, read_samples
from specdec.engine.engine import Engine
from specdec.errors import require, require_positive
from specdec.keys import PathText
from specdec.sampling.params import SamplingParams
from specdec.server.process import server_process
from specdec.storage.images import open_image
from specdec.targets.config import read_target_config
from specdec.targets.frontend import EncodedPrompt, Frontend
from specdec.targets.messages import IMAGE_PARTS, Chat, image_source

# The same on both sides. The automatic choice would let each side draft differently, and prompts come again.
SHARED_SETTINGS: dict[str, Any] = {"prefill_tokens": 8192, "draft": "chain", "prefix_cache": False}


@dataclass
class ServerBenchSettings:
    target: PathText
    drafter: PathText | None
    data: PathText | None
    clients: int
    requests: int
    max_tokens: int

    def __post_init__(self) -> None:
        require_positive("server", self, "clients", "requests", "max_tokens")


class Timed(NamedTuple):
    text: str
    tokens: int
    decoding_seconds: float  # from its first token to its last


Round = tuple[list[Timed], float]  # with the seconds that all took


def compare_with_engine(settings: ServerBenchSettings, device: torch.device) -> list[dict[str, Any]]:
    samples = islice(cycle(read_samples(settings.data or DEFAULT_PROMPTS)), settings.requests)
    prompts, frontend = [sample.prompt() for sample in samples], Frontend(read_target_config(settings.target))
    requests = [as_request(prompt, settings.max_tokens) for prompt in prompts]
    encoded = [frontend.encode(prompt) for prompt in prompts]
    max_len = max(len(prompt.token_ids) for prompt in encoded) + settings.max_tokens
    alone = time_engine(settings, encoded, device, max_len)
    gc.collect()
    torch.cuda.empty_cache()

    keys = {"target.path": settings.target, "drafter.path": settings.drafter or "null", "device": device}
    keys |= {"engine.max_batch": settings.clients, "engine.max_len": max_len, "server.api_key": "null"}
    keys |= {f"engine.{name}": value for name, value in SHARED_SETTINGS.items()}
    with server_process(*(f"{key}={value}" for key, value in keys.items())) as server:
        time_clients(server.port, requests[: settings.clients], settings.clients)
        served = time_clients(server.port, requests, settings.clients)
    rows: list[dict[str, Any]] = []
    for name, (answers, seconds) in (("engine", alone), ("server", served)):
        tokens, decoding = sum(a.tokens for a in answers), sum(a.decoding_seconds for a in answers)
        identical = sum(ours.text == its.text for ours, its in zip(answers, alone[0]))
        rows.append({"through": name, "tokens": tokens, "identical": identical, "tokens_per_second": tokens / seconds})
        rows[-1]["share"] = tokens / seconds / rows[0]["tokens_per_second"]
        rows[-1]["decoding_per_request"] = (tokens - len(answers)) / decoding if decoding else 0.0
    return rows


def time_engine(
    settings: ServerBenchSettings, prompts: list[EncodedPrompt], device: torch.device, length: int
) -> Round:
    """At its best: the prompts are encoded beforehand, and no text is made until the clock has stopped."""
    engine = Engine.from_pretrained(
        settings.target, settings.drafter, device, "auto", settings.clients, length, **SHARED_SETTINGS
    )
    params = SamplingParams(max_tokens=settings.max_tokens)
    engine.warm_up(params)
    engine.generate(prompts[: settings.clients], params)
    start = perf_counter()
    outputs = engine.generate(prompts, params)
    seconds = perf_counter() - start
    return [Timed(o.text, len(o.token_ids), o.last_token_at - o.first_token_at) for o in outputs], seconds


def time_clients(port: int, requests: list[tuple[str, bytes]], clients: int) -> Round:
    with ThreadPoolExecutor(clients) as pool:
        start = perf_counter()
        answers = list(pool.map(lambda request: read_answer(stream_chunks(port, *request)), requests))
        return answers, perf_counter() - start


def stream_chunks(port: int, route: str, body: bytes) -> Iterator[dict[str, Any]]:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        for line in response:
            if content := line.removeprefix(b"data: ").removeprefix(b"[DONE]").strip():
                chunk = json.loads(content)
                require("error" not in chunk, f"The server refused a request: {chunk.get('error')}")
                yield chunk


def read_answer(chunks: Iterator[dict[str, Any]]) -> Timed:
    text, times, tokens = "", [], 0
    for chunk in chunks:
        tokens = (chunk["usage"] or {}).get("completion_tokens", tokens)
        for choice in chunk["choices"]:
            piece = choice["delta"].get("content", "") if "delta" in choice else choice["text"]
            if piece or choice["finish_reason"]:
                text += piece
                times.append(perf_counter())
    return Timed(text, tokens, times[-1] - times[0])


def as_request(prompt: Any, max_tokens: int) -> tuple[str, bytes]:
    body = {"max_tokens": max_tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    if isinstance(prompt, Chat):
        require(not prompt.tools, "server.data has rows with tools, which the server does not take: leave them out.")
        prompt, body["chat_template_kwargs"] = prompt.messages, dict(prompt.variables)
    if not isinstance(prompt[0], dict):
        return "/v1/completions", json.dumps(body | {"prompt": prompt}).encode()
    messages = [
        message | {"content": [*map(as_part, parts)]} if isinstance(parts := message["content"], list) else message
        for message in prompt
    ]
    return "/v1/chat/completions", json.dumps(body | {"messages": messages}).encode()


def as_part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] not in IMAGE_PARTS:
        return part
    open_image(image_source(part)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
