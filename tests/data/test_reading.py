import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import random

import pyarrow as pa
import pytest

from specdec.data.bad_rows import BadRows
from specdec.data.reading import DEFAULT_PROMPTS, read_samples
from specdec.errors import SpecdecError

TEXTS = ["Sort a list, fast", 'Café; say "hi"']
CSV = 'id,prompt\n1,"Sort a list, fast"\n2,"Café; say ""hi"""\n'
JSONL = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CLEAN = {"a.csv": CSV, "a.jsonl": JSONL, "a.json": json.dumps(TEXTS, indent=1), "a.txt": "\n".join(TEXTS)}


def turn(role, content):
    return {"role": role, "content": content}


def user(content):
    return [turn("user", content)]


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_samples(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r"), ("utf-32", "\n\n \n")],
)
def test_encodings_and_line_ends_do_not_matter(read, name, encoding, newline):
    samples = read(name, CLEAN[name].replace("\n", newline).encode(encoding))
    assert [sample.prompt() for sample in samples] == [user(text) for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'sep=;\nID; Question ;\n1;Sort a list, fast;\n;;\n2;"Café; say ""hi""";\n'),
        ("a.CSV", "Our prompts, May\n,\n" + CSV),
        ("a.csv", "Exported,2024-05-01\n" + CSV),
        ("a.csv", "Author,Ann\nMonth,May\n\n" + CSV),
        ("a.csv", "Column1,Column2\n" + CSV.replace("prompt", "text")),
        ("a.csv", CSV.replace("id", "2024")),
        ("a.csv", CSV.replace("id,prompt", "Number of the task,question")),
        ("a.csv", "Our prompts\nVersion 2\nprompt\n" + "\n".join(TEXTS)),
        ("a.csv", "prompt\n" + "\n".join(TEXTS)),
        ("a.csv", "Our prompts\nprompt\n" + "\n".join(TEXTS)),
        ("a.csv", 'Our prompts\nMay\n""\nprompt\n' + "\n".join(TEXTS)),
        ("a.csv", "sep=,\n# Exported in May\nprompt\n" + "\n".join(TEXTS)),
        ("a.csv", CSV.replace("\n2", "\n\ufeffid,prompt\n2")),
        ("a.tsv", f"text\tid\n{TEXTS[0]}\t1\n{TEXTS[1]}\n"),
        ("a.txt", f"id\tprompt\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n"),
        ("a.tsv", f"\tprompt\n0\t{TEXTS[0]}\n1\t{TEXTS[1]}\n"),  # with a data frame's index
        ("a.txt", f"\tprompt\n0\t{TEXTS[0]}\n1\t{TEXTS[1]}\n"),
        ("a.txt", "Prompt\n" + "\n".join(TEXTS)),
        ("a.json", JSONL),
        ("a.jsonl", CLEAN["a.json"]),
        ("a.jsonl", f"```json\n{JSONL}```\n"),
    ],
)
def test_untidy_files_equal_clean_ones(read, name, content):
    assert [sample.id for sample in read(name, content)] == [sample.id for sample in read("clean.jsonl", JSONL)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (" hi\u2028there\n", user(" hi\u2028there\n")),
        ({"Question": "hi", "answer": "ho", "image": "python:3.11"}, user("hi")),
        ({"instruction": "Add", "input": "1 2", "text": "Add 1 2 3"}, user("Add\n\n1 2")),
        ({"instruction": "Add", "input": "", "prompt": None}, user("Add")),
        ({"instruction": "Add", "input": float("nan")}, user("Add")),
        ({"system": "Be brief", "prompt": "hi"}, [turn("system", "Be brief"), *user("hi")]),
        ({"prompt": "hi", "messages": [*user("hi"), turn("assistant", "ho")]}, user("hi")),
        ({"messages": user([{"type": "text", "text": "hi"}])}, user("hi")),
        ({"prompt": user("hi")}, user("hi")),
        ({"prompt": '[{"from": "Paris", "to": "Rome"}]'}, user('[{"from": "Paris", "to": "Rome"}]')),
        ({"prompt": '[{"role": "user", "age": 3}]'}, user('[{"role": "user", "age": 3}]')),
        ({"prompt": "hi", "functions": "def f(): return {'name': 1}", "tools": {"python": True}}, user("hi")),
        ({"prompt": "hi", "custom_id": "a", "body": {"n": 1}}, user("hi")),
        ([turn("user", "hi") | {"function_call": ""}], user("hi")),
        (
            {"conversations": [{"from": who, "value": who} for who in ("human", "gpt", "human", "gpt")]},
            [turn("user", "human"), turn("assistant", "gpt"), turn("user", "human")],
        ),
        ([0, 7], [0, 7]),
        ({"prompt": [0, 7]}, [0, 7]),
        ({"token_ids": [0, 7]}, [0, 7]),
        ({"input_ids": [0.0, 7.0]}, [0, 7]),
    ],
)
def test_row_layouts(read, row, expected):
    [sample] = read("a.jsonl", json.dumps(row, ensure_ascii=False))
    assert repr(sample.prompt()) == repr(expected)


COMPRESS = {"gz": gzip.compress, "GZ": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
COMPRESS["zst"] = lambda raw: pa.compress(raw, "zstd", asbytes=True)


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_equal_plain_ones(read, tmp_path, name, suffix):
    raw, compress = CLEAN[name].encode(), COMPRESS[suffix]
    samples = read(f"{name}.{suffix}", compress(raw[:9]) + compress(raw[9:]))  # as cat would join two
    assert [sample.prompt() for sample in samples] == [user(text) for text in TEXTS]
    assert read_samples(tmp_path) == samples


@pytest.mark.parametrize("columns", [["prompt"], ["id", "prompt"], ["prompt", "id"], ["id", "prompt", "kind"]])
def test_a_tsv_file_without_quoting_keeps_its_rows_or_is_refused(read, columns):
    draw, outcomes = random.Random(0), set()
    for _ in range(60):
        prompts = draw.choices(["plain", '"opens', 'closes"', 'a "b" c'], k=3)
        rows = [columns, *([prompt if name == "prompt" else "x" for name in columns] for prompt in prompts)]
        try:
            samples = read("a.tsv", "\n".join(map("\t".join, rows)))
        except SpecdecError:
            outcomes.add("refused")
        else:
            assert [sample.prompt() for sample in samples] == [user(prompt) for prompt in prompts]
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("dialect", ["excel", "excel-tab"])
def test_a_spreadsheets_cell_of_several_lines_is_one_prompt(read, dialect):
    text = 'Fix:\n\ndef f():\n\treturn "a"'
    csv.writer(table := io.StringIO(), dialect).writerows([["id", "prompt"], [1, text]])
    assert [sample.prompt() for sample in read("a.tsv", table.getvalue())] == [user(text)]


@pytest.mark.parametrize(
    ("rows", "quoting"),
    [
        ([["prompt"], ["two\nlines"], ['Say "hi"']], csv.QUOTE_MINIMAL),
        ([["prompt"], ["two\nlines"]], csv.QUOTE_ALL),
        ([["prompt", "id"], ["Add up:\na\tb\n1\t2", 1]], csv.QUOTE_MINIMAL),
    ],
)
def test_a_tsv_file_that_shows_its_quoting_is_read(read, rows, quoting):
    csv.writer(table := io.StringIO(), "excel-tab", quoting=quoting).writerows(rows)
    assert [sample.prompt() for sample in read("a.tsv", table.getvalue())] == [user(row[0]) for row in rows[1:]]


def test_a_tables_bad_rows_can_be_skipped(tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt\n1,a, b\n2,\n3,c")
    [sample] = read_samples(tmp_path / "a.csv", bad_rows=(bad_rows := BadRows(skip=True)))
    assert (sample.name, bad_rows.count) == ("a.csv:4", 2)


def test_cells_hold_lists_and_long_text(read):
    assert read("a.csv", 'input_ids\n"[1, 2]"')[0].prompt() == [1, 2]
    assert read("a.csv", "prompt\n" + "x" * 200_000)[0].prompt() == user("x" * 200_000)


@pytest.mark.parametrize(
    ("name", "content", "names"),
    [
        ("a.jsonl", '"a"\n\n"b"', ["a.jsonl:1", "a.jsonl:3"]),
        ("a.csv", 'Title\nid,prompt\n1,"a\nb"\n\n2,c', ["a.csv:3", "a.csv:6"]),
        ("a.json", '[\n{"prompt":\n"]"},\n"b", "c"]', ["a.json:2 (item 1)", "a.json:4 (item 2)", "a.json:4 (item 3)"]),
    ],
)
def test_names_give_the_line(read, name, content, names):
    assert [sample.name for sample in read(name, content)] == names


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '"a"\n{"prompt": "b"', "a.jsonl:2: not valid JSON"),
        ("a.json", '[\n"a",\n"b" "c"]', "a.json:3: not valid JSON"),
        ("a.jsonl", '"a"\n{"body": "b"}', 'a.jsonl:2: no prompt among the fields ["body"]'),
        ("a.jsonl", '{"prompt": " "}', "a.jsonl:1: the prompt is empty"),
        ("a.jsonl", '{"prompt": "a", "question": "b"}', "a.jsonl:1: both 'prompt' and 'question'"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "a.jsonl:1: 'prompt' appears twice"),
        ("a.jsonl", '{"prompt": 5}', "a.jsonl:1: 5 is no prompt"),
        ("a.jsonl", "[1, -2]", "is no prompt"),
        ("a.jsonl", "[1, 2.5]", "is no prompt"),
        ("a.jsonl", "[1, true]", "is no prompt"),
        ("a.jsonl", '{"input_ids": "1 2"}', "make it a JSON list"),
        ("a.jsonl", '[{"role": "robot", "content": "a"}]', "no known role"),
        ("a.jsonl", '[{"role": "user"}]', "content is null"),
        ("a.jsonl", '[{"role": "assistant", "content": "a"}]', "no user message"),
        ("a.jsonl", '{"system": "a", "input_ids": [1]}', "'system' cannot be added"),
        ("a.jsonl", '{"prompt": "What is this?", "images": ["a.JPG"]}', "'images' is outside the messages"),
        ("a.jsonl", json.dumps(user([{"type": "image"}, {"type": "text"}])), "'text' is null"),
        ("a.jsonl", json.dumps(user([{"type": "audio"}])), 'a part of type "audio"'),
        ("a.jsonl", json.dumps(user([{"type": "image", "url": "https://images.invalid/a"}])), "never fetched"),
        ("a.jsonl", '"\\ud83d"', "surrogate"),
        ("a.csv", "id,body\n1,a", "a.csv:1: no header names a prompt column"),
        (
            "a.csv",
            "id,query,type\n1,Sort,code\n2,Sum up,text\n3,Parse,code",
            "a.csv:1: no header names a prompt column",
        ),
        ("a.csv", "query,type\n\nSum up,text\n\nParse,code", "a.csv:1: no header"),
        ("a.csv", ",query,type\nfirst,Sum up,question\nnext,Parse,code", "a.csv:1: no header"),
        ("a.csv", "query;type\nSum up, text, briefly;a\nParse, then, stop;b", "a.csv:1: no header"),
        ("a.csv", 'id,query\n1,"Read this\n\nText\nof mine"', "a.csv:1: no header"),
        ("a.csv", "query\nSort\ntext\nParse", "if line 3 is the header"),
        ("a.csv", "1,Sum up,text\n2,Parse,code", "a.csv:1: no header"),
        ("a.csv", "Summarise this memo,text\nWrite a parser,code", "a.csv:1: no header"),
        ("a.txt", "Summarise this memo\ttext\nWrite a parser\tcode", "a.txt:1: no header"),
        ("a.csv", "Task, Kind\n\nSummarise this memo, text\nWrite a parser, source code", "a.csv:1: no header"),
        ("a.csv", "id,query\na,Summarise this memo,text\nb,Write a parser,code", "a.csv:1: no header"),
        ("a.csv", "content,type\nHello,prompt\nHi,response", "a.csv:1: no header"),
        ("a.csv", "query\nSort a list\nTell an image, text, or sound\nSay a, b, c", "a.csv:1: no header"),
        ("a.csv", "query\nWhat is a word\ntext\nWrite a parser", "a.csv:1: no header"),
        ("a.csv", "id,prompt\n1,a\nprompt,id\nb,2", "a.csv:3: a second header"),
        ("a.tsv", 'id\tprompt\n1\t"To be\n2\tb\n3\tIt is 5"', "a.tsv:2: the quotes from here to line 4"),
        ("a.tsv", 'prompt\tid\n"To be\t1\nIt is 5"\t2', "a.tsv:2: the quotes from here to line 3"),
        ("a.tsv", 'prompt\n"To be\nb\nIt is 5"', "a.tsv:2: the quotes from here to line 4"),
        ("a.txt", 'id\tprompt\n1\t"To be\n2\tIt is 5"', "a.txt:2: the quotes"),
        ("a.jsonl", '[{"role": "user", "content": "a", "content": "b"}]', "'content' appears twice"),
        ("a.jsonl", '{"prompt": "a", "tools": {"name": ' + "[" * 700 + "]" * 700 + "}}", "too deep"),
        ("a.jsonl", "1" * 5000, "a.jsonl:1: JSON that is too deep, or a number too long"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cannot be decompressed"),
        ("a.jsonl.gz", JSONL, "take .gz off its name"),
        ("a.jsonl.bz2", JSONL, "cannot be decompressed"),
        ("a.jsonl.xz", JSONL, "cannot be decompressed"),
        ("a.jsonl.zst", JSONL, "cannot be decompressed"),
        ("a.tar.gz", b"", "unknown type"),
        ("a.csv", "prompt,Prompt\na,b", "a.csv:1: 'prompt' appears twice"),
        ("a.csv", "id,prompt\n1,a\n2,b, c", "a.csv:3: 3 cells under 2 column names"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "a.csv:2: a quoted cell"),
        ("a.csv", "id,prompt\n1,", "a.csv:2: the prompt is empty"),
        ("a.csv", "id,prompt\n", "holds no prompts"),
        ("a.txt", " \n", "holds no prompts"),
        ("a.txt", JSONL, "a.txt:1: this is JSON"),
        ("a.txt", "a\nCafé".encode("cp1252"), "a.txt:2: not UTF-8"),
        ("a.txt", b"abc\n\0", "a.txt:2: binary data"),
        ("a.xlsx", b"PK", "unknown type"),
    ],
)
def test_a_bad_file_gets_one_line(read, name, content, expected):
    with pytest.raises(SpecdecError) as caught:
        read(name, content)
    assert expected in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_path_without_data(tmp_path):
    with pytest.raises(SpecdecError, match="does not exist"):
        read_samples(tmp_path / "absent.jsonl")
    with pytest.raises(SpecdecError, match="holds no file of a known type"):
        read_samples(tmp_path)


def test_near_duplicates_share_a_group_but_not_an_id(read):
    first, near, other = read("a.txt", "Sort a café\nsort  A\u00a0cafe\u0301\nSort a set")
    assert first.id != near.id
    assert first.group == near.group != other.group


def test_samples_are_immutable_and_picklable(read):
    [sample] = read("a.txt", "hi")
    sample.prompt().clear()
    assert sample.prompt() == user("hi")
    assert {pickle.loads(pickle.dumps(sample))} == {sample}


def test_default_prompts_are_distinct_and_short():
    samples = read_samples(DEFAULT_PROMPTS)
    assert len(samples) == len({sample.group for sample in samples}) == 640
    assert max(len(sample.prompt()[0]["content"].split()) for sample in samples) <= 20
