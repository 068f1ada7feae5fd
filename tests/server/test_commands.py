import json
import socket
import sys
from pathlib import Path

import pytest
from serving import data_url, picture, showing, user
from tiny import save_drafter, save_target
from tiny_vision import save_image_target

from specdec import cli


@pytest.fixture
def specdec(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(Path(cli.__file__).parents[1]))
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["specdec", *arguments])
        return cli.main(), *capsys.readouterr()

    return call


def test_a_fault_in_the_settings_takes_one_line(specdec):
    save_target("target", tokenizer=True)
    save_target("bare")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for argument, expected in [
            (f"server.port={ours.getsockname()[1]}", "choose another server.port"),
            ("server.port=70000", "1 to 65535"),
            ("server.api_key=''", "api_key is empty"),
            ("server.max_queue=-1", "0 or more"),
            ("target.path=bare", "no tokenizer"),
        ]:
            status, _, stderr = specdec("serve", "target.path=target", "device=cpu", "server.port=0", argument)
            assert status == 2 and stderr.splitlines()[-1].startswith("specdec: ") and expected in stderr


def test_a_fault_in_the_engines_process_is_the_commands(specdec):
    save_drafter("misfit", save_target("target", tokenizer=True), hidden_size=16)
    status, _, stderr = specdec("serve", "target.path=target", "drafter.path=misfit", "device=cpu", "server.port=0")
    assert status == 2 and stderr.splitlines()[-1].startswith("specdec: misfit")


def test_the_bench_compares_the_same_work(specdec, device):
    save_drafter("drafter", save_image_target("target"))
    chats = [showing(data_url(picture(1))), user("One"), user("Two")]
    extras = {}, {}, {"chat_template_kwargs": {"enable_thinking": False}}
    Path("chats.jsonl").write_text(
        "".join(json.dumps({"messages": chat} | more) + "\n" for chat, more in zip(chats, extras))
    )
    keys = "server.target=target", "server.drafter=drafter", "server.data=chats.jsonl", "server.requests=9"
    status, stdout, _ = specdec("bench", "suites=[server]", "out=out", "server.max_tokens=12", *keys)
    engine, server = json.loads(Path("out/bench.json").read_text())["suites"]["server"]
    assert status == 0 and (engine["through"], server["through"]) == ("engine", "server") and "share" in stdout
    assert server["share"] == pytest.approx(server["tokens_per_second"] / engine["tokens_per_second"])
    if device.type == "cpu":  # BF16 may turn a near-tie
        assert server["identical"] == 9 and server["tokens"] == engine["tokens"] > 50
