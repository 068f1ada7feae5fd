"""The parts that keep one request from holding up others, each without a server."""

import asyncio
import io
import json
import math
import tracemalloc
from contextlib import ExitStack
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from serving import CHAT, data_url, picture, user
from starlette.requests import ClientDisconnect
from tiny import save_target

from specdec import SpecdecError
from specdec.server import completions
from specdec.server.app import build_app
from specdec.server.decoders import Decoders
from specdec.server.faults import ApiError
from specdec.server.link import EngineLink
from specdec.server.preparation import Preparation
from specdec.server.replies import encoded, fragments
from specdec.server.room import SMALL_BODY, Room
from specdec.server.settings import ServerSettings
from specdec.server.wire import Capacity, Update, pack_logprobs, unpack_logprobs
from specdec.storage.images import open_image
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend


@pytest.fixture(scope="module")
def decoders():
    return Decoders()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "JPEG2000", "PPM"])
def test_a_decoder_gives_what_the_library_does(decoders, kind):
    url = data_url(picture(0), kind)
    assert decoders.measure(url) == 70 * 50
    assert np.array_equal(decoders.decode(url, 70 * 50), open_image(url))


def test_an_image_that_would_take_minutes_is_given_up(decoders):
    """Each scan of a progressive JPEG takes a few bytes, and a pass over the whole image."""
    Image.new("L", (2000, 2000)).save(file := io.BytesIO(), "JPEG", progressive=True)
    content = file.getvalue()
    url = data_url(content[:-2] + content[content.rindex(b"\xff\xda") : -2] * 20_000 + content[-2:])
    with pytest.raises(SpecdecError, match="far too long"):
        decoders.decode(url, pixels=1)  # the least time, to keep the test short
    assert decoders.measure(data_url(picture(0))) == 70 * 50


def test_large_work_goes_one_at_a_time_and_small_work_passes_it():
    """A body here is its images' pixel counts. Large ones stay in the intake until the end."""
    started, go_on = [], Event()

    def encode(body, _):
        started.append(body.name)
        assert "large" not in body.name or go_on.wait(60)

    async def scenario():
        settings = SimpleNamespace(max_image_requests=2, max_pixels=40_000_000)
        preparation = Preparation(SimpleNamespace(settings=settings, encode=encode))
        preparation.decoders = SimpleNamespace(measure=int, decode=None)
        stays, left = asyncio.Future(), asyncio.Future()

        async def request(name, pixels=(), body_bytes=100, turn=None, client=stays):
            with ExitStack() as own:
                body = SimpleNamespace(name=name, image_urls=pixels)
                await preparation.encode(body, body_bytes, turn or own, client)

        large = [asyncio.create_task(request("large image", [6300**2])) for _ in range(12)]
        large += [asyncio.create_task(request("large text", body_bytes=10**6)) for _ in range(12)]
        large += [asyncio.create_task(request("large count", [1] * 16))]
        while len(started) < 2:
            await asyncio.sleep(0.01)
        turns = ExitStack(), ExitStack()
        await asyncio.gather(request("text"), *(request("page", [10**6], turn=turn) for turn in turns))
        third, gone = (asyncio.create_task(request("page", [10**6], client=own)) for own in (stays, left))
        await asyncio.sleep(0.1)
        assert sorted(started) == ["large image", "large text", "page", "page", "text"]
        left.set_result(None)
        turns[0].close()  # as at its first token
        await third
        with pytest.raises(ClientDisconnect):
            await gone
        go_on.set()
        await asyncio.gather(*large)

    try:
        asyncio.run(scenario())
    finally:
        go_on.set()
    assert len(started) == 25 + 4


def test_large_bodies_share_a_limit_that_small_ones_pass():
    room = Room(places=3, body_bytes=10**6)
    with room.entered() as first, room.entered() as second:
        room.take_bytes(first, 10**6)
        room.take_bytes(second, SMALL_BODY)
        with pytest.raises(ApiError, match="1,000,000 bytes"):
            room.take_bytes(second, 1)
        with pytest.raises(ApiError, match="3 outputs"):
            room.take_places(second, 3)
    assert (room.taken.places, room.taken.body_bytes) == (0, 0)


def test_a_long_reply_is_made_as_it_is_sent_with_other_work_in_between():
    made, sent, turns = [], [], []

    def entries():
        for number in range(1000):
            made.append(number)
            yield {"token": "a" * 1000}

    async def send(message):
        if "body" in message:
            sent.append(message["body"])
            turns.append(len(made))
            asyncio.get_running_loop().call_soon(turns.append, "other")

    async def scenario():
        reply = fragments({"choices": [{"content": entries(), "none": {}, "empty": iter(())}, None]})
        await completions.Delivery(send, Room(1, 1), asyncio.Future(), is_stream=False).write(reply, last=True)

    asyncio.run(scenario())
    assert b"".join(sent) == encoded({"choices": [{"content": [*entries()], "none": {}, "empty": []}, None]})
    assert max(map(len, sent)) < 2 * completions.PIECE_BYTES
    assert set(turns[1::2]) == {"other"} and max(np.diff([0, *turns[::2]])) < 100


def test_a_client_that_stops_reading_is_cut_off_only_when_others_are_refused(monkeypatch):
    monkeypatch.setattr(completions, "PATIENCE_SECONDS", 0.01)

    async def scenario():
        room = Room(places=0, body_bytes=0)
        stalled = completions.Delivery(lambda _: asyncio.Future(), room, asyncio.Future(), is_stream=True)
        writing = asyncio.create_task(stalled.write([b"a"]))
        await asyncio.sleep(0.05)
        assert not writing.done()
        with pytest.raises(ApiError), room.entered():
            pass
        with pytest.raises(ClientDisconnect):
            await asyncio.wait_for(writing, 60)

    asyncio.run(scenario())


def test_packed_logprobs_lose_nothing():
    scores = -1 / 3, [(250_000 + rank, -rank / 7) for rank in range(19)] + [(0, -math.inf)]
    assert unpack_logprobs(pack_logprobs(*scores)) == scores and unpack_logprobs(pack_logprobs(0.0, [])) == (0.0, [])


@pytest.mark.parametrize("stream", [True, False])
def test_an_unread_reply_takes_little_memory_and_keeps_its_places(tmp_path, stream):
    """The whole app, with the test as its engine and its clients."""
    frontend = Frontend(read_target_config(save_target(tmp_path, tokenizer=True, num_hidden_layers=1)))
    link = EngineLink(SimpleNamespace(write=lambda _: None), Capacity(context=512, slots=8, pages=64, drafts=0))
    app = build_app(frontend, link, ServerSettings("127.0.0.1", 0, None, "tiny", 10**6, 1, 1, 1, 192, 60, 60))
    body = {"messages": user("a"), "n": 128, "logprobs": True, "top_logprobs": 20, "stream": stream}
    ids, packed = frontend.tokenize("a" * 20, False), pack_logprobs(-1.0, [(rank, -rank / 7) for rank in range(20)])

    async def ask(reading):
        inbox, sent = asyncio.Queue(), []
        inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message):
            await reading.wait()
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": CHAT, "query_string": b""}
        await app(scope | {"headers": [(b"content-type", b"application/json")]}, inbox.get, send)
        return sent[0]["status"], [message["body"] for message in sent[1:]]

    async def scenario():
        late, at_once = asyncio.Event(), asyncio.Event()
        at_once.set()
        unread = asyncio.create_task(ask(late))
        while not link.choices and not unread.done():
            await asyncio.sleep(0.01)
        updates = [Update(number, ids, [1] * 19, [packed] * 20, "length") for number in link.choices]
        report = json.dumps({"updates": updates, "occupancy": (0, 8, 64)})
        tracemalloc.start()
        link.dispatch(json.loads(report))
        await asyncio.sleep(0.05)
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert size / (128 * 20) < 600 and (await ask(at_once))[0] == 429
        late.set()
        return await unread

    status, pieces = asyncio.run(scenario())
    assert status == 200 and max(map(len, pieces)) < 2 * completions.PIECE_BYTES
    documents = [event[6:] for event in b"".join(pieces).split(b"\n\n")[128:-2]] if stream else [b"".join(pieces)]
    choices = [choice for document in documents for choice in json.loads(document)["choices"]]
    assert [(choice["index"], len(choice["logprobs"]["content"])) for choice in choices] == [
        (i, 20) for i in range(128)
    ]
    assert choices[-1]["logprobs"]["content"][-1]["top_logprobs"][-1]["logprob"] == -19 / 7
