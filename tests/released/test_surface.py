"""A program that was written against a release keeps working. Anything may be added."""

import inspect
import json
import re
from dataclasses import asdict
from functools import reduce
from itertools import zip_longest
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from composing import settings_given

import specdec as package
from specdec import Engine, cli
from specdec.overrides.launch import as_flags, split_options
from specdec.server.app import build_app
from specdec.server.metrics import Metrics
from specdec.server.schema import ChatBody, TextBody
from specdec.server.wire import Capacity


def test_every_key_of_every_command_takes_its_released_value(surface):
    for command, keys in surface["keys"].items():
        plain = {key: value for key, value in keys.items() if not isinstance(value, dict)}
        typed = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in plain.items()]
        (settings,) = settings_given(command, *typed, *(f"{key}={{}}" for key in keys.keys() - plain))
        for key, value in plain.items():
            if key != "out" and value != "auto":  # those two are filled in
                assert reduce(getattr, key.split("."), settings) == value, f"{command} {key}"


def test_every_choice_is_accepted(surface):
    for command, keys in surface["choices"].items():
        for choices in zip_longest(*keys.values()):
            assert settings_given(command, "device=cpu", *(f"{k}={v}" for k, v in zip(keys, choices) if v))


def test_every_preset_is_offered(surface, specdec):
    groups = re.findall(r"^(\w+): (.+)$", specdec("run", "--help").partition("Keys")[0], re.MULTILINE)
    assert {f"{group}={name}" for group, names in groups for name in names.split(", ")} >= {*surface["presets"]}


def test_every_flag_is_known_to_us_and_to_hydra(surface, specdec):
    listed = re.findall(r"^(--[\w,-]+) :", specdec("run", "--hydra-help"), re.MULTILINE)
    names = {flag: flags.partition(",")[0] for flags in listed for flag in flags.split(",")}
    for flag in surface["flags"]:
        _, options = split_options([flag, "all", "--help"], Path("train/run.py"))
        assert any(given.partition("=")[0] == names[flag] for given in as_flags(options)), flag
    shown = specdec("run", "-cn", "quantize", "-cp", "../configs", "-cd", ".", "-c", "job", "-p", "quant", "quant=fp8")
    assert shown.startswith("# @package quant\nformat: fp8\n")


def test_every_program_is_where_it_was(surface):
    programs = {path.stem for folder in ("train", "serve") for path in (cli.programs_root() / folder).glob("*.py")}
    assert programs >= surface["keys"].keys()


def check_signature(function, released, name):
    """Any call that fitted the released parameters fits these, and means the same."""
    now = inspect.signature(function).parameters
    for place, described in enumerate(released):
        kind, key, default = re.fullmatch(r"(\w+) (\w+)(?:=(.*))?", described).groups()
        assert key in now, f"{name} has lost {key}"
        assert now[key].kind.name in (kind, "POSITIONAL_OR_KEYWORD"), f"{name}: {key}"
        assert kind != "POSITIONAL_OR_KEYWORD" or list(now).index(key) == place, f"{name}: {key} has moved"
        assert default is None or repr(now[key].default) == default, f"{name}: the default of {key}"
    for key in now.keys() - {described.split()[1].partition("=")[0] for described in released}:
        assert now[key].default is not now[key].empty or now[key].kind.name.startswith("VAR"), f"{name} needs {key}"


def test_every_export_keeps_its_members_and_their_signatures(surface):
    for name, members in surface["exports"].items():
        assert name in package.__all__
        cls = getattr(package, name)
        for member, parameters in members.items():
            assert hasattr(cls, member) or member in inspect.get_annotations(cls), f"{name}.{member}"
            if parameters is not None and (name, member) != ("Output", "__init__"):  # only an engine makes one
                check_signature(getattr(cls, member), parameters, f"{name}.{member}")
    assert issubclass(package.SpecdecError, ValueError) and package.Drafter.__abstractmethods__ == {"propose"}


@pytest.mark.parametrize(
    "changed", [lambda a: 0, lambda b, a=1: 0, lambda a, b=2: 0, lambda a, *, b=1: 0, lambda a, b=1, *, c: 0]
)
def test_a_changed_signature_is_noticed(changed):
    with pytest.raises(AssertionError):
        check_signature(changed, ["POSITIONAL_OR_KEYWORD a", "POSITIONAL_OR_KEYWORD b=1"], "changed")


def test_an_engine_takes_its_settings_and_has_its_attributes(surface):
    engine = Engine.from_pretrained("target", device="cpu", **surface["engine_settings"])
    assert all(hasattr(engine, name) for name in surface["engine_attributes"])
    assert asdict(package.SamplingParams()).keys() >= {key[9:] for key in surface["keys"]["run"] if "sampling." in key}


def test_the_server_has_its_routes_and_metrics(surface):
    (settings,) = settings_given("serve", "server.api_key=null")
    frontend, capacity = Engine.from_pretrained("target", device="cpu").target.frontend, Capacity(64, 1, 1, 1)
    app = build_app(frontend, MagicMock(capacity=capacity), settings.server)
    assert {f"{method} {route.path}" for route in app.routes for method in route.methods} >= {*surface["routes"]}
    assert {family.name for family in Metrics(capacity).registry.collect()} >= {*surface["metrics"]}


def test_a_request_may_hold_every_field(surface):
    image = {"url": "data:image/png;base64,", "detail": "high"}
    parts = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": image}]
    message = {"role": "assistant", "content": "Hi", "name": "a", "reasoning_content": "b"}
    message |= {"annotations": [], "tool_calls": []}
    options, prediction = {"include_usage": True, "include_obfuscation": False}, {"type": "content", "content": "Hi"}
    shared = {"model": "m", "n": 2, "max_tokens": 3, "temperature": 2, "top_p": 0, "top_k": -1, "min_p": 0.1}
    shared |= {"repetition_penalty": 1.1, "frequency_penalty": -2, "presence_penalty": 2, "seed": -1, "stop": "a"}
    shared |= {"stop_token_ids": [1], "ignore_eos": True, "stream": True, "stream_options": options}
    shared |= {"return_meta_info": True, "user": "u", "logit_bias": {}}
    text = shared | {"prompt": ["a", [1]], "logprobs": 20, "echo": False, "best_of": 1, "suffix": ""}
    chat = shared | {"messages": [message, {"role": "user", "content": parts}], "max_completion_tokens": 3}
    chat |= {"logprobs": True, "top_logprobs": 20, "chat_template_kwargs": {"a": 1}, "prediction": prediction}
    chat |= {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "modalities": ["text"]}
    chat |= {"metadata": {}, "store": True, "service_tier": "auto", "safety_identifier": "s", "prompt_cache_key": "k"}
    chat |= {"prompt_cache_retention": "24h", "parallel_tool_calls": True}
    sent = {"ChatBody": chat, "TextBody": text, "Message": message, "Part": parts[0] | parts[1], "ImageUrl": image}
    sent |= {"StreamOptions": options, "Prediction": prediction}
    assert {name: sorted(fields) for name, fields in sent.items()} == surface["request_fields"]
    assert ChatBody.parse(json.dumps(chat).encode()).top_logprobs == 20
    assert TextBody.parse(json.dumps(text).encode()).logprobs == 20
