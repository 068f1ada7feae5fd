"""Clients' images are read in small processes of their own, which run this module.

Some of Pillow's decoders hold the GIL throughout, and no header says how long a file will take or how much memory.
A process can be given limits on both.
"""

import json
import resource
import signal
import socket
import sys
from contextlib import suppress
from io import BufferedRWPair
from queue import Empty, SimpleQueue
from subprocess import Popen
from typing import Any

from PIL import Image

from specdec.errors import SpecdecError, require
from specdec.server.wire import HEADER, frame, spawn
from specdec.storage.images import count_pixels, locate_image, open_image

LEAST_SECONDS = 2  # of processor time, with one more for each million bytes and pixels
LEAST_MEMORY, MEMORY_PER_PIXEL = 2**30, 40  # bytes


class Decoders:
    """Starts a process whenever none is idle. They end with ours. Its methods block, and suit any thread."""

    def __init__(self) -> None:
        self.idle: SimpleQueue[tuple[Popen[bytes], BufferedRWPair]] = SimpleQueue()

    def measure(self, url: str) -> int:
        """The pixels in a data URL's image, from the header alone."""
        return self.ask(url, pixels=None)[0]["pixels"]

    def decode(self, url: str, pixels: int) -> Image.Image:
        answer, content = self.ask(url, pixels)
        return Image.frombytes("RGB", answer["size"], content)

    def ask(self, url: str, pixels: int | None) -> tuple[dict[str, Any], bytes]:
        try:
            process, stream = self.idle.get_nowait()
        except Empty:
            process, connection = spawn(__name__, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
            with connection:
                stream = connection.makefile("rwb")
        try:
            write(stream, {"pixels": pixels}, url.encode())
            answer, content = read(stream)
        except (ConnectionError, EOFError):
            status = process.wait()
            too_slow = "An image takes far too long to read for its size: save it again as PNG or JPEG."
            require(status != -signal.SIGPROF, too_slow)
            raise RuntimeError(f"The process that read an image ended with status {status}.") from None
        self.idle.put((process, stream))
        require("fault" not in answer, answer.get("fault", ""))
        return answer, content


def write(stream: BufferedRWPair, message: dict[str, Any], content: bytes) -> None:
    stream.writelines([frame(message, len(content)), content])
    stream.flush()


def read(stream: BufferedRWPair) -> tuple[dict[str, Any], bytes]:
    def exactly(count: int) -> bytes:
        if len(content := stream.read(count)) < count:
            raise EOFError
        return content

    text_bytes, content_bytes = HEADER.unpack(exactly(HEADER.size))
    return json.loads(exactly(text_bytes)), exactly(content_bytes)


def answer(message: dict[str, Any], url: bytes) -> tuple[dict[str, Any], bytes]:
    pixels, (_, hard) = message["pixels"] or 0, resource.getrlimit(resource.RLIMIT_DATA)
    memory = LEAST_MEMORY + MEMORY_PER_PIXEL * pixels
    resource.setrlimit(resource.RLIMIT_DATA, (memory if hard == resource.RLIM_INFINITY else min(memory, hard), hard))
    signal.setitimer(signal.ITIMER_PROF, LEAST_SECONDS + (len(url) + pixels) / 1e6)  # its signal ends the process
    try:
        content = locate_image(url.decode())
        assert isinstance(content, bytes)
        if message["pixels"] is None:
            return {"pixels": count_pixels(content)}, b""
        image = open_image(content)
        return {"size": image.size}, image.tobytes()
    except SpecdecError as error:
        return {"fault": str(error)}, b""


if __name__ == "__main__":
    with suppress(ConnectionError, EOFError), socket.socket(fileno=int(sys.argv[1])).makefile("rwb") as parent:
        while True:
            write(parent, *answer(*read(parent)))
