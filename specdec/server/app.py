"""The server from start to exit, and its routes."""

import asyncio
import gc
import logging
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from secrets import compare_digest
from time import time
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from specdec.errors import SpecdecError, first_line
from specdec.server.completions import Completions, error_response
from specdec.server.faults import ApiError
from specdec.server.intake import Intake
from specdec.server.link import EngineLink, start_engine
from specdec.server.preparation import Preparation
from specdec.server.record import Record
from specdec.server.replies import ChatReply, Spelling, TextReply
from specdec.server.room import Room
from specdec.server.schema import ChatBody, TextBody
from specdec.server.settings import ServerSettings
from specdec.targets.frontend import Frontend

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none sends on a connection that we are closing
LARGEST_BODIES = 16  # that there is room for at once


def build_app(frontend: Frontend, link: EngineLink, settings: ServerSettings, record: Record | None = None) -> ASGIApp:
    places = link.capacity.slots + settings.max_queue
    intake = Intake(frontend, settings, link.capacity.context, places)
    shared = link, Room(places, LARGEST_BODIES * settings.max_body_bytes), Preparation(intake), Spelling(frontend)
    card = {"id": settings.model_name, "object": "model", "created": int(time()), "owned_by": "specdec"}
    card["max_model_len"] = link.capacity.context
    app = FastAPI(openapi_url=None)
    app.router.routes += [
        Route("/v1/chat/completions", Completions(*shared, record, ChatBody, ChatReply), methods=["POST"]),
        Route("/v1/completions", Completions(*shared, record, TextBody, TextReply), methods=["POST"]),
    ]

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        intake.check_model(name)
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        link.check_alive()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(link.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}"))

    return app if settings.api_key is None else behind_key(app, settings.api_key)


def behind_key(app: ASGIApp, key: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and compare_digest(given.strip().encode("latin-1"), key.strip().encode())
        if known or scope["path"] == "/health":
            await app(scope, receive, send)
        else:
            message = "The API key is wrong or missing: send the header Authorization: Bearer <key>."
            await error_response(ApiError(401, message, code="invalid_api_key"))(scope, receive, send)

    return guarded


def run_server(frontend: Frontend, keys: dict[str, Any], settings: ServerSettings) -> bool:
    """Returns after a signal, with whether the engine lived until then."""
    with bind(settings) as listener:
        return asyncio.run(serve_on(listener, frontend, keys, settings))


def bind(settings: ServerSettings) -> socket.socket:
    """Before the weights are loaded, so that a taken port is known at once. Connections are refused until then."""
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        # With the protocol named, asyncio turns off Nagle's algorithm, which would hold small chunks back.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        place = f"{settings.host}:{settings.port} ({first_line(error)})"
        raise SpecdecError(f"Cannot listen on {place}: choose another server.port or server.host.") from None
    return listener


async def serve_on(listener: socket.socket, frontend: Frontend, keys: dict[str, Any], settings: ServerSettings) -> bool:
    host, port = listener.getsockname()[:2]
    if settings.api_key is None and not ip_address(host).is_loopback:
        log.warning("Anyone who can reach %s can use this server: set SPECDEC_API_KEY to require a key.", host)
    record = None if settings.record is None else Record(settings.record)
    if record:
        log.info("Recording every request and its response in %s", record.path)
    log.info("Loading %s", frontend.config.name)
    async with start_engine(keys) as link:
        # Lanes limit the threads at work. A smaller pool would queue small requests behind large ones.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(link.capacity.slots + settings.max_queue))
        config = uvicorn.Config(
            build_app(frontend, link, settings, record),
            http="h11",  # it bounds the size of headers
            ws="none",
            lifespan="off",
            log_level="warning",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_seconds,
        )
        server = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once requests have drained
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        gc.freeze()  # a full collection would walk all of torch and transformers while every stream waits
        listener.listen()
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        drafts = f"up to {link.capacity.drafts}" if link.capacity.drafts else "no"
        log.info("Serving %s, with %s drafts a step, at %s", settings.model_name, drafts, url)
        await server.serve([listener])
        return link.alive
