"""Parquet files and data sets, all made here."""

import json
import sys
from datetime import date
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from composing import settings_of
from pyarrow import parquet
from tiny import save_target

from specdec.data.reading import read_samples
from specdec.errors import SpecdecError
from specdec.jobs.job import Job

CHATS = [
    {"messages": [{"role": "user", "content": "a", "name": "Ann"}, {"role": "assistant", "content": "b"}]},
    {"messages": [{"role": "user", "content": "c"}]},
]
BOXED = "P\nPlease reason step by step, and put your final answer within \\boxed{}."
FENCED = "Write a solution to the following problem and make sure that it passes the tests:\n```python\nP\n```"
PRESETS = {
    "gsm8k": ({"question": "P", "answer": "R"}, BOXED, "R"),
    "math500": ({"problem": "P", "solution": "R", "answer": "4", "level": 1}, BOXED, "R"),
    "humaneval": ({"task_id": "0", "prompt": "P", "canonical_solution": "R", "test": "t"}, FENCED, "R"),
    "mbpp": ({"task_id": 0, "prompt": "P", "code": "R", "test_list": ["t"]}, "P", "R"),
    "mt-bench": ({"category": "math", "prompt": ["P", "Again"], "reference": ["R", "R"]}, "P", None),
}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def write(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(rows), path)
    return path


def content(samples):
    return [(sample.id, sample.prompt(), sample.response()) for sample in samples]


def as_json(rows):
    Path("clean.json").write_text(json.dumps(rows))
    return content(read_samples("clean.json"))


@pytest.mark.parametrize("rows", [CHATS, [{"input_ids": [1, 2], "output": [3]}], [{"Question": "é", "Answer": 4}]])
def test_parquet_and_data_sets_equal_json(rows):
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    write("json/test.parquet", rows)
    assert content(read_samples(write("a.parquet", rows))) == as_json(rows)
    assert content(read_samples("saved")) == content(read_samples("json", split="test")) == as_json(rows)


def test_parts_and_text_in_one_column():
    rows = [*CHATS, {"messages": [{"role": "user", "content": [{"type": "text", "text": "d"}]}]}]
    Path("mixed").mkdir()
    Path("mixed/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert content(read_samples("mixed", split="train")) == as_json(rows)


def test_parquet_columns_of_json_and_of_maps():
    turns = pa.array([[json.dumps(turn) for turn in row["messages"]] for row in CHATS]).cast(pa.list_(pa.json_()))
    variables = pa.array([{"enable_thinking": False}, None], pa.map_(pa.string(), pa.bool_()))
    parquet.write_table(pa.table({"messages": turns, "chat_template_kwargs": variables}), "a.parquet")
    rows = [CHATS[0] | {"chat_template_kwargs": {"enable_thinking": False}}, CHATS[1]]
    assert content(read_samples("a.parquet")) == as_json(rows)


def test_what_data_frames_leave_in_parquet():
    rest = {"day": date(2024, 1, 1), "blob": b"\xff", "answer": float("nan")}
    rows = [{"prompt": "é".encode(), **rest}, {}, {"prompt": b"b", **rest}]
    samples = read_samples(write("a.parquet", rows))
    assert content(samples) == as_json(["é", "b"])
    assert [sample.name for sample in samples] == ["a.parquet:row 1", "a.parquet:row 3"]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"prompt": "a", "id": 1}, {"prompt": None, "id": 2}], "a.parquet:row 2: the prompt is empty"),
        ([{"prompt": b"\xff"}], "no character"),
        ([{"prompt": "a", "Prompt": "b"}], "a.parquet: 'prompt' appears twice"),
        ([{"prompt": "What is this?", "image": {"bytes": b"\x89PNG", "path": None}}], "outside the messages"),
    ],
)
def test_a_bad_row_is_named(rows, words):
    with pytest.raises(SpecdecError, match=words):
        read_samples(write("a.parquet", rows))


def test_a_damaged_file_and_a_missing_extra(monkeypatch):
    path = Path(write("a.parquet", CHATS))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SpecdecError, match="cannot be read as Parquet"):
        read_samples(path)
    for module, name in (("pyarrow", path), ("datasets", "owner/name")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(SpecdecError, match=f"pip install {module}"):
            read_samples(name)


def test_a_split_is_never_guessed():
    parts = {"train": CHATS[:1], "test": CHATS}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}).save_to_disk("two")
    assert content(read_samples("two", split="test")) == as_json(CHATS)
    for split in (None, "validation"):
        with pytest.raises(SpecdecError, match="the splits train, test"):
            read_samples("two", split=split)
    write("hub/test.parquet", CHATS)
    assert content(read_samples("hub", split="test[1:]")) == as_json(CHATS[1:])
    with pytest.raises(SpecdecError, match="Unknown split"):
        read_samples("hub", split="train")


@pytest.mark.parametrize(
    ("path", "words"),
    [("owner/name", "the hub did not give it"), ("data/prompts.csv", "does not exist"), ("here/a", "does not exist")],
)
def test_only_what_can_be_no_path_is_an_id(path, words):
    Path("here").mkdir()
    with pytest.raises(SpecdecError, match=words):
        read_samples(path)


def test_a_script_is_not_run():
    Path("scripted").mkdir()
    Path("scripted/scripted.py").write_text("open('ran', 'w')")
    with pytest.raises(SpecdecError, match="cannot be read as a data set"):
        read_samples("scripted", split="train")
    assert not Path("ran").exists()


@pytest.mark.parametrize("preset", PRESETS)
def test_presets(preset):
    row, prompt, response = PRESETS[preset]
    settings = settings_of(f"data={preset}", f"target.path={save_target('target', tokenizer=True)}", "device=cpu")
    data = settings.data
    write(f"{data.path}/part.parquet", [row])  # a folder that has the id's name stands in for the hub
    files = [{"split": data.split, "path": "part.parquet"}]
    card = {"configs": [{"config_name": data.subset or "default", "data_files": files}]}
    Path(data.path, "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    [sample] = Job(settings).samples
    assert (sample.prompt(), sample.response()) == ([{"role": "user", "content": prompt}], response)
