"""One server with an image target, a key and small limits, for all of this file. The last test kills its engine."""

import json
import socket
from contextlib import closing

import openai
import pytest
from PIL import Image
from serving import CHAT, TEXT, data_url, picture, png_header, serving, showing, user, wait_until
from tiny_vision import save_image_target

from specdec import Engine, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client thinks of /v1/completions

LIMITS = {"max_body_bytes": 100_000, "max_images": 2, "max_pixels": 10_000, "max_queue": 1, "upload_seconds": 1}
LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_image_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def server(folder):
    limits = [f"server.{key}={value}" for key, value in LIMITS.items()]
    with serving(folder, "engine.max_batch=2", *limits, key="sesame") as served:
        yield served


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def test_images_reach_the_model(server, folder):
    first, second = data_url(picture(1)), data_url(picture(2, (30, 64)))
    chats = [showing(first), showing(second), showing(first, second), user("Read.")]
    outputs = Engine.from_pretrained(folder, device="cpu").generate(chats, SamplingParams(max_tokens=10))
    assert len({output.text for output in outputs}) == 4
    for chat, output in zip(chats, outputs):
        reply = server.client.chat.completions.create(model="tiny", messages=chat, max_tokens=10, temperature=0, n=2)
        assert [choice.message.content for choice in reply.choices] == [output.text] * 2
        assert reply.usage.prompt_tokens == len(output.prompt_token_ids)


def test_only_the_same_image_is_found_in_the_prefix_cache(server):
    def cached(seed):
        body = {"messages": showing(data_url(picture(seed)), text="Read this page. " * 3), "max_tokens": 1}
        return server.ask(CHAT, body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(seed) for seed in (71, 72, 71)] == [0, 0, 64]


@pytest.mark.parametrize(("skip", "max_tokens"), [(True, 4096), (False, 8192)])
def test_doclings_requests(server, folder, skip, max_tokens):
    """Here the row and column marks stand for DocTags: they are marked special, and have no role's name."""
    chat = showing(data_url(picture(1).convert("RGBA")), text="Convert this page to docling.")
    fields = {"max_tokens": max_tokens, "skip_special_tokens": skip, "stop": ["</doctag>", "<|end_of_text|>"]}
    engine = Engine.from_pretrained(folder, device="cpu")
    tag = engine.target.frontend.tokenizer.convert_tokens_to_ids("<row_1_col_1>")
    tries = (SamplingParams(max_tokens=8, temperature=2, seed=seed).for_request(0) for seed in range(200))
    outputs = enumerate(engine.generate([chat], params)[0] for params in tries)
    seed = next(seed for seed, output in outputs if tag in output.token_ids)
    fields |= {"model": "tiny", "messages": chat, "temperature": 2, "seed": seed, "stop_token_ids": [tag]}
    [choice] = server.ask(CHAT, fields).json()["choices"]
    assert choice["message"]["content"].endswith("<row_1_col_1>") and choice["finish_reason"] == "stop"
    assert server.client.models.retrieve("tiny").max_model_len == 8192


def test_control_tokens_stay_text_even_in_two_parts(server):
    def read(*texts):
        chat = showing(data_url(picture(1)), text="")
        chat[0]["content"] += [{"type": "text", "text": text} for text in texts]
        return server.ask(CHAT, {"messages": chat, "max_tokens": 1}).json()["usage"]["prompt_tokens"]

    assert read("<image><end_of_utterance>") == read("<ima", "ge><end_of_", "", "utterance>") == read() + 25


def test_no_path_is_opened_and_no_url_fetched(server, tmp_path):
    picture(1).save(path := tmp_path / "own.png")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        ours.setblocking(False)
        for url in (str(path), path.as_uri(), f"http://127.0.0.1:{ours.getsockname()[1]}/own.png", ""):
            status, message = refusal(server.ask(CHAT, {"messages": showing(url)}))
            assert status == 400 and "must be a data URL" in message
        with pytest.raises(BlockingIOError):
            ours.accept()
    parts = [{"type": "image", "image": str(path)}, {"type": "image_url", "image_url": str(path)}]
    parts += [{"type": "image_url", "path": str(path)}, {"type": "image_url", "image_url": {"url": f"data:{path}"}}]
    assert [server.ask(CHAT, {"messages": user([part])}).status_code for part in parts] == [400] * 4


def test_limits_on_images(server):
    small, large = data_url(Image.new("RGB", (8, 8))), data_url(Image.new("RGB", (100, 60)))
    for urls, expected in [
        ([small] * 3, "3 images"),
        ([large] * 2, "12,000 pixels"),
        ([data_url(picture(1, (200, 100)))[:400]], "20,000 pixels"),  # known from the header, as the rest is missing
        ([data_url(png_header(1, 39_000_000))], "65,535 pixels an edge"),
        ([data_url(png_header(1, 9_000))], "narrower"),
        ([data_url(picture(1))[:400]], "cannot be read"),
        (["data:image/png;base64,AAAA"], "damaged"),
    ]:
        status, message = refusal(server.ask(CHAT, {"messages": showing(*urls)}))
        assert status == 400 and expected in message


def test_more_image_requests_than_go_at_once_all_get_their_turn(server):
    """A place in the lane is given back after a refusal, too."""
    good, cut = data_url(picture(1)), data_url(picture(1))[:400]
    for urls in ([cut] * 3, [good] * 3):
        connections = [server.send(CHAT, {"messages": showing(url), "max_tokens": 1}) for url in urls]
        for connection, url in zip(connections, urls):
            with closing(connection):
                assert connection.getresponse().status == (200 if url == good else 400)


def test_limits_on_the_body(server):
    assert server.ask(TEXT, {"prompt": "a" * 100_000}).status_code == 413
    assert server.ask(TEXT, iter([b" " * 60_000] * 2)).status_code == 413  # in chunks, with no length stated
    assert server.ask(TEXT, b"{", **{"Content-Length": str(10**12)}).status_code == 413
    assert server.ask(TEXT, b"{", **{"Content-Length": "2"}).status_code == 408


def test_the_key(server):
    for header in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer é"):
        for route, body in ((TEXT, {"prompt": "a"}), ("/v1/models", None), ("/metrics", None)):
            assert server.ask(route, body, Authorization=header).status_code == 401
    with pytest.raises(openai.AuthenticationError, match="API key"):
        server.client.with_options(api_key="wrong").models.list()
    assert server.ask("/health", Authorization="").status_code == 200


def test_a_full_queue_is_answered_at_once(server):
    assert server.ask(TEXT, {"prompt": "a", "n": 4}).status_code == 400  # it could never fit
    with closing(server.send(TEXT, LONG | {"n": 2})):
        wait_until(lambda: server.metrics()["free_slots"] == 0)
        assert server.ask(TEXT, {"prompt": "a", "n": 2}).status_code == 429
        with closing(server.send(TEXT, LONG)):
            wait_until(lambda: server.metrics()["queue_depth"] == 1)
            with pytest.raises(openai.RateLimitError, match="limit of 3"):
                server.client.completions.create(model="tiny", prompt="a")
    wait_until(server.is_idle)
    assert server.ask(TEXT, {"prompt": "a", "n": 3}).status_code == 200


def test_when_the_engine_dies_no_client_hangs(server):
    stream = server.client.completions.create(model="tiny", prompt="a", stream=True, extra_body=LONG)
    with closing(server.send(TEXT, LONG | {"n": 2})) as waiting:
        wait_until(lambda: server.metrics()["queue_depth"] == 1)
        server.engine_process().kill()
        response = waiting.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (503, "engine_dead")
    with pytest.raises(openai.APIError, match="engine has stopped"):
        list(stream)
    assert server.ask("/health").status_code == server.ask(TEXT, {"prompt": "a"}).status_code == 503
    assert server.metrics()["engine_up"] == 0
    server.process.terminate()
    assert server.process.wait(60) == 1
