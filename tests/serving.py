"""A client's view of a real server process."""

import base64
import io
import json
import struct
import time
import zlib
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import numpy as np
import openai
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from specdec.server.process import server_process

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def user(content):
    return [{"role": "user", "content": content}]


def picture(seed, size=(70, 50)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def data_url(image, kind="PNG"):
    """`image` may be a file's bytes."""
    if not isinstance(image, bytes):
        image.save(file := io.BytesIO(), kind)
        image = file.getvalue()
    return "data:image/png;base64," + base64.b64encode(image).decode()


def png_header(width, height):
    """A PNG that states this size, and holds one pixel."""
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    content = file.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def showing(*urls, text="Read."):
    return user([*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Served:
    def __init__(self, server, key):
        self.process, self.port, self.log = server.process, server.port, server.log
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, http_client=direct)

    def send(self, route, body=None, **headers):
        """The open connection, with its response unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", route, content, self.headers | headers)
        return connection

    def ask(self, route, body=None, **headers):
        with closing(self.send(route, body, **headers)) as connection:
            response = connection.getresponse()
            return httpx.Response(response.status, content=response.read())

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return {" ".join([s.name.removeprefix("specdec_"), *s.labels.values()]): s.value for s in samples}

    def engine_process(self):
        [engine] = [own for own in psutil.Process(self.process.pid).children() if "worker" in own.cmdline()[-2]]
        return engine

    def is_idle(self):
        now = self.metrics()
        free = now["free_slots"] == now["slots"] and now["free_pages"] == now["pages"]
        return free and now["queue_depth"] == now["requests_preparing"] == 0


@contextmanager
def serving(target, *overrides, key=None):
    keys = f"target.path={target}", "device=cpu", "server.model_name=tiny", f"server.api_key={key or 'null'}"
    with server_process(*keys, *overrides) as server:
        yield Served(server, key)
