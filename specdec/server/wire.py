"""What the HTTP process and those that it starts say to each other: frames of JSON, with pixels after it."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
from base64 import b64decode, b64encode
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

HEADER = struct.Struct("<QQ")  # the lengths of the JSON and of the pixels


class Capacity(NamedTuple):
    """The first frame from the engine's process."""

    context: int  # the most tokens in a prompt and its output
    slots: int
    pages: int
    drafts: int  # the most in a step


class Occupancy(NamedTuple):
    waiting: int
    free_slots: int
    free_pages: int


class Update(NamedTuple):
    """What one choice has gained since its last update."""

    choice: int
    token_ids: list[int]
    step_lengths: list[int]
    logprobs: list[str]  # packed
    finish_reason: str | None
    step_drafts: Sequence[int] = ()
    cached_tokens: int = 0  # of its prompt


def frame(message: dict[str, Any], pixel_bytes: int = 0) -> bytes:
    text = json.dumps(message, separators=(",", ":")).encode()
    return HEADER.pack(len(text), pixel_bytes) + text


def pack_logprobs(logprob: float, top: Sequence[tuple[int, float]]) -> str:
    """One token's, as they travel and wait for their client. As lists of numbers they take seven times the memory."""
    return b64encode(struct.pack("<d" + "Id" * len(top), logprob, *chain.from_iterable(top))).decode()


def unpack_logprobs(packed: str) -> tuple[float, list[tuple[int, float]]]:
    content = b64decode(packed)
    return struct.unpack("<d", content[:8])[0], list(struct.iter_unpack("<Id", content[8:]))


def spawn(module: str, **variables: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Runs a module, whose argument is the descriptor of the socket's other end.

    It inherits a mask that blocks Ctrl-C and SIGTERM, which may be sent to a whole group: it must outlast them.
    """
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment), ours
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
