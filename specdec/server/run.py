"""The server from start to exit."""

import asyncio
import gc
import logging
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import uvicorn

from specdec.errors import SpecdecError, first_line
from specdec.server.app import build_app
from specdec.server.link import start_engine
from specdec.server.settings import ServerSettings
from specdec.server.wire import EngineProgram
from specdec.targets.frontend import Frontend

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none sends on a connection that we are closing


def run_server(frontend: Frontend, program: EngineProgram, settings: ServerSettings) -> bool:
    """Returns after a signal, with whether the engine lived until then."""
    with bind(settings) as listener:
        return asyncio.run(serve_on(listener, frontend, program, settings))


def bind(settings: ServerSettings) -> socket.socket:
    """Before the weights are loaded, so that a taken port is known at once. Connections are refused until then."""
    try:
        # With the protocol named, asyncio turns off Nagle's algorithm, which would hold small chunks back.
        family, kind, protocol, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        place = f"{settings.host}:{settings.port} ({first_line(error)})"
        raise SpecdecError(f"Cannot listen on {place}: choose another server.port or server.host.") from None
    return listener


async def serve_on(
    listener: socket.socket, frontend: Frontend, program: EngineProgram, settings: ServerSettings
) -> bool:
    host, port = listener.getsockname()[:2]
    if settings.api_key is None and not ip_address(host).is_loopback:
        log.warning("Anyone who can reach %s can use this server: set SPECDEC_API_KEY to require a key.", host)
    log.info("Loading %s", frontend.config.name)
    async with start_engine(program) as link:
        # Lanes limit the threads at work. A smaller pool would queue small requests behind large ones.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(link.capacity.slots + settings.max_queue))
        config = uvicorn.Config(
            build_app(frontend, link, settings),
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
