"""What a job does with rows that are broken, too long, or long and unused."""

import json
import random
import shutil
from pathlib import Path

import pytest
from composing import settings_of
from tiny import CHATML, save_target

from specdec.commands import run
from specdec.data.bad_rows import BadRows
from specdec.data.lengths import PromptLengths
from specdec.data.samples import TextSample
from specdec.engine.settings import EngineSettings
from specdec.errors import SpecdecError
from specdec.jobs.job import Job
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend
from specdec.targets.messages import Chat

SHORT = [f"Number {number}" for number in range(12)]
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHATML
NO_RUDENESS = "{% if 'rude' in messages[0].content %}{{ raise_exception('Be polite') }}{% endif %}"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = save_target(tmp_path_factory.mktemp("target"), tokenizer=True)
    (folder / "chat_template.jinja").write_text(NO_RUDENESS + NO_SYSTEM)
    return folder


@pytest.fixture
def settings(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def with_rows(rows, *keys):
        Path("a.jsonl").write_bytes(b"\n".join(r if isinstance(r, bytes) else json.dumps(r).encode() for r in rows))
        small = "device=cpu", "sampling.max_tokens=4", "data.held_out=2", "out=out", "wandb.mode=disabled"
        return settings_of(f"target.path={target}", "data.path=a.jsonl", *small, *keys)

    return with_rows


BAD = [b'{"prompt": "cut', b'"caf\xe9"', b"\0\0\0", b"[" * 9999, {"prompt": ""}]
BAD += ["long " * 200, [9999], {"system": "Be brief", "prompt": "hi"}]


def test_bad_rows_stop_a_job_or_are_skipped_and_counted(settings, caplog):
    skipping = settings([*BAD, *SHORT], "data.skip_bad_rows=true")
    job = Job(skipping)
    assert [sample.prompt()[0]["content"] for sample in job.samples] == SHORT
    *named, count = caplog.messages
    assert [line.split(":")[1] for line in named] == list("12345") and count == "Skipped 8 of 20 rows."
    skipping.data.skip_bad_rows = False
    for row in BAD:
        Path("a.jsonl").write_bytes(b'"fine"\n' + (row if isinstance(row, bytes) else json.dumps(row).encode()))
        with pytest.raises(SpecdecError, match=r"^a\.jsonl:2\b"):
            Job(skipping)
    with pytest.raises(SpecdecError, match=r"None of the 8 rows can be used\. The first: a\.jsonl:1"):
        Job(settings(BAD, "data.skip_bad_rows=true"))


def test_rows_without_a_response_are_skipped_where_it_is_needed(settings, caplog):
    rows = [{"prompt": text, "output": [None, {"a": 1}, "ho"][number % 3]} for number, text in enumerate(SHORT)]
    training, _ = Job(settings(rows, "data.skip_bad_rows=true", "train.responses=given")).split
    assert {sample.response() for sample in training} == {"ho"}
    assert caplog.messages[-1] == f"Skipped {10 - len(training)} of 10 rows."


def test_one_prompt_gets_the_variables(target):
    keys = f"target.path={target}", "prompt=hi", "+data.chat_template_kwargs.enable_thinking=false", "device=cpu"
    [sample] = Job(settings_of(*keys, command="generate")).samples
    assert sample.prompt() == Chat([{"role": "user", "content": "hi"}], variables={"enable_thinking": False})


def test_a_key_has_special_tokens_printed(settings):
    assert Job(settings(SHORT)).params.skip_special_tokens
    assert not Job(settings(SHORT, "sampling.skip_special_tokens=false")).params.skip_special_tokens


def test_a_given_key_wins_over_the_checkpoint_and_that_over_our_default(target, tmp_path):
    own = shutil.copytree(target, tmp_path / "own")
    (own / "generation_config.json").write_text('{"repetition_penalty": 1.5, "max_new_tokens": 7}')

    def chosen(*keys):
        params = Job(settings_of(f"target.path={own}", "prompt=hi", "device=cpu", *keys, command="generate")).params
        return params.repetition_penalty, params.max_tokens

    assert chosen() == (1.0, 512)
    assert chosen("target.generation_config=apply") == (1.5, 7)
    assert chosen("target.generation_config=apply", "sampling.repetition_penalty=1.0") == (1.0, 7)


@pytest.mark.parametrize("last", ["long " * 999, "l" * 500, {"system": "Be brief", "prompt": "hi"}, [9999]])
def test_a_bad_last_row_is_found_without_encoding_the_others(settings, monkeypatch, last):
    monkeypatch.setattr("specdec.data.lengths.ALWAYS_ENCODED", 3)
    encode, calls = Frontend.encode, []
    monkeypatch.setattr(Frontend, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    with pytest.raises(SpecdecError, match=r"^a\.jsonl:301\b.*skip_bad_rows"):
        Job(settings([*(f"Number {number}" for number in range(300)), last]))
    assert len(calls) == 4


def test_a_long_last_row_is_found_first_among_rows_that_all_differ_in_their_tools(settings, monkeypatch):
    monkeypatch.setattr("specdec.data.lengths.ALWAYS_ENCODED", 3)
    encode, calls = Frontend.encode, []
    monkeypatch.setattr(Frontend, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    with pytest.raises(SpecdecError, match=r"^a\.jsonl:13 has"):
        Job(settings([*({"prompt": text, "tools": [{"name": text}]} for text in SHORT), "l" * 600]))
    assert len(calls) == 4


def test_a_late_row_whose_text_the_template_refuses_stops_the_stage_unless_it_is_skipped(settings, monkeypatch):
    monkeypatch.setattr("specdec.data.lengths.ALWAYS_ENCODED", 3)
    job = Job(settings([*SHORT, "rude"]))
    with pytest.raises(SpecdecError, match=r"^a\.jsonl:13: .*Be polite.*skip_bad_rows"):
        list(job.encode(job.samples))
    job.settings.data.skip_bad_rows = True
    assert len(list(job.encode(job.samples))) == len(SHORT)


def test_only_what_the_template_reads_changes_an_id(settings):
    question, answer = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}
    plain = {"messages": [question, answer, question]}
    unread = [plain | {"tools": [{"name": "rain"}]}, plain | {"chat_template_kwargs": {"enable_thinking": False}}]
    unread.append({"messages": [question, answer | {"reasoning_content": "Hm."}, question]})
    given = settings([plain, *unread])
    assert len({sample.id for sample in Job(given).samples}) == 1
    given.target.path = shutil.copytree(given.target.path, "reading")
    Path("reading/chat_template.jinja").write_text(
        "{{ tools }}{{ enable_thinking }}{{ messages[1].reasoning_content }}."
    )
    assert len({sample.id for sample in Job(given).samples}) == 4


def test_the_shortcut_agrees_with_encoding_every_row(target, monkeypatch):
    monkeypatch.setattr("specdec.data.lengths.ALWAYS_ENCODED", 0)
    frontend, draw = Frontend(read_target_config(target)), random.Random(0)

    def chat():
        roles = ["user", "assistant", "user"][: draw.choice([1, 3])]
        return [{"role": role, "content": draw.choice("aé中😀") * draw.randrange(1, 120)} for role in roles]

    samples = [TextSample.from_prompt(chat(), str(number)) for number in range(200)]
    exact = {sample: len(frontend.encode(sample.prompt()).token_ids) for sample in samples}
    lengths = PromptLengths(frontend, 400)
    fitting = lengths.fitting(samples, BadRows(skip=True))
    assert fitting == [sample for sample in samples if exact[sample] < 400] != samples
    assert len(lengths.exact) < len({sample.id for sample in samples})
    for size in (1, 3, 10, 100):
        assert lengths.longest(some := draw.sample(fitting, size)) == max(exact[sample] for sample in some)


def test_the_cache_is_sized_by_what_runs(settings, monkeypatch):
    keys = "data.max_train=3", "evaluate.prompts=1", "evaluate.timed_prompts=1", "train.steps=1", "train.dtype=float32"
    given = settings([*SHORT, "wide " * 80], *keys, "train.validate_every=1", "train.validation_prompts=1")
    job = Job(given)
    assert job.samples[-1] not in job.split[0] + job.split[1] and job.engine.max_len == 400 + 19 + 4
    layout, sizes = EngineSettings.layout, []
    monkeypatch.setattr(EngineSettings, "layout", lambda own, *rest: sizes.append(own.max_len) or layout(own, *rest))
    run.main(given)
    assert len(sizes) >= 3 and max(sizes) < 64
