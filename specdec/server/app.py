"""The routes."""

from secrets import compare_digest
from time import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from specdec.server.completions import Completions, error_response
from specdec.server.faults import ApiError
from specdec.server.intake import Intake
from specdec.server.link import EngineLink
from specdec.server.preparation import Preparation
from specdec.server.replies import ChatReply, TextReply
from specdec.server.room import Room
from specdec.server.schema import ChatBody, TextBody
from specdec.server.settings import ServerSettings
from specdec.server.spelling import Spelling
from specdec.targets.frontend import Frontend

LARGEST_BODIES = 16  # that there is room for at once


def build_app(frontend: Frontend, link: EngineLink, settings: ServerSettings) -> ASGIApp:
    places = link.capacity.slots + settings.max_queue
    intake = Intake(frontend, settings, link.capacity.context, places)
    shared = link, Room(places, LARGEST_BODIES * settings.max_body_bytes), Preparation(intake), Spelling(frontend)
    card = {"id": settings.model_name, "object": "model", "created": int(time()), "owned_by": "specdec"}
    card["max_model_len"] = link.capacity.context
    app = FastAPI(openapi_url=None)
    app.router.routes += [
        Route("/v1/chat/completions", Completions(*shared, ChatBody, ChatReply), methods=["POST"]),
        Route("/v1/completions", Completions(*shared, TextBody, TextReply), methods=["POST"]),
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
