"""data.template, and the warning of fields that are left out."""

import json

import pytest

from specdec.data.columns import Columns
from specdec.data.reading import read_samples
from specdec.errors import SpecdecError

ROW = {"question": "Q", "Context": "C {question}", "answer": "A", "choices": ["é", 2], "n": 3}


@pytest.fixture
def read(tmp_path):
    def write_and_read(*rows, **columns):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_samples(tmp_path / "a.jsonl", columns=Columns(**columns))

    return write_and_read


def texts(samples):
    return [sample.prompt()[-1]["content"] for sample in samples]


@pytest.mark.parametrize(
    ("row", "template", "text"),
    [
        (ROW, "{context}|{prompt}", "C {question}|Q"),
        (ROW, r"{question}\n{context}", r"Q\nC {question}"),
        (ROW, "{prompt} {question} {choices} {choices.0} {n}", 'Q Q ["é", 2] é 3'),
        (ROW, "Is {answer} right for {question}?", "Is A right for Q?"),
        (ROW, "{prompt} {row.answer}", "Q A"),
        ({"instruction": "I", "input": "X", "context": "C"}, "{context}|{prompt}", "C|I\n\nX"),
        ({"prompt": "P", "question": "Q"}, "{prompt}|{question}", "P|Q"),
        ({"premise": "P", "the claim": "H"}, "{premise}|{The Claim}", "P|H"),
        ({"prompt": "P", "Price ($)": 3, "y/n?": "y"}, "{prompt}|{Price ($)}|{y/n?}", "P|3|y"),
    ],
)
def test_a_template_names_any_field(read, row, template, text):
    assert texts(read(row, template=template)) == [text]


@pytest.mark.parametrize(
    "words", [r"\boxed{}", r"\boxed{answer}", r"\frac{1}{n}", "Answer: {answer}", '{"n": {x}}', "{{n}} ${n} {", "{0}"]
)
def test_other_braces_are_text(read, words):
    [sample] = read(ROW, template="{prompt} " + words)
    assert texts([sample]) == ["Q " + words]
    assert sample.group == read(ROW)[0].group


def test_a_field_that_one_row_lacks_is_empty_there(read, caplog):
    rows = {"question": "Q"}, {"question": "Q", "context": None}, {"question": "Q", "context": "C"}
    assert texts(read(*rows, template="{context}|{prompt}|{contxt}")) == ["|Q|{contxt}"] * 2 + ["C|Q|{contxt}"]
    assert caplog.text.count("\n") == 1 and "No row has a field 'contxt'" in caplog.text
    with pytest.raises(SpecdecError, match=r"a\.jsonl:1: the prompt is empty"):
        read(*rows, template="Sum up: {context}")


def test_a_group_follows_the_fields_and_not_the_words_around_them(read):
    rows = [{"question": "Sum up", "context": context} for context in "ab"]
    groups = [[s.group for s in read(*rows, template=t)] for t in ("{context}: {prompt}", "{prompt} of {context}")]
    assert groups[0] == groups[1] and len(set(groups[0])) == 2
    assert read(rows[0], template="Q: {question}")[0].group == read(rows[0])[0].group


def test_a_table_needs_only_the_templates_columns(tmp_path):
    (tmp_path / "a.csv").write_text("id,premise,claim\n1,P,H")
    assert texts(read_samples(tmp_path / "a.csv", columns=Columns(template="{premise}|{claim}"))) == ["P|H"]


@pytest.mark.parametrize(
    ("field", "rest"),
    [
        ("context", {"question": "Q"}),
        ("input", {"prompt": "Q"}),
        ("text", {"instruction": "Q"}),
        ("system_prompt", {"prompt": "Q"}),
        ("sql_context", {"messages": [{"role": "user", "content": "Q"}]}),
        ("choices", {"question": "Q"}),
        ("option_a", {"question": "Q"}),
        ("ctx", {"question": "Q"}),
        ("code", {"prompt": "Q"}),
        ("userInput", {"prompt": "Q"}),
        ("audios", {"prompt": "Q"}),
        ("enable_thinking", {"prompt": "Q"}),
    ],
)
def test_an_unused_field_gets_one_warning(read, caplog, field, rest):
    samples = read(rest, rest | {field: "more"}, rest | {field: "and more"})
    assert len({sample.id for sample in samples}) == 1
    [record] = caplog.records
    assert f"a.jsonl:2: the prompt leaves out '{field.lower()}'" in record.getMessage()
    caplog.clear()
    assert texts(read(rest | {field: "more"}, template=f"{{{field}}}|{{prompt}}")) == ["more|Q"]
    assert not caplog.records


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add", "input": "1 2", "output": "3", "text": "### Task\nAdd\n### Input\n1 2\n### Response\n3"},
        {"instruction": "Add", "context": "1 2", "response": "3", "category": "sums"},
        {"prompt": "hi", "prompt_id": "a", "messages": [{"role": "user", "content": "hi"}], "num_messages": 1},
        {"question": "Q", "context": "", "answer_text": "A", "tool_choice": "auto"},
        {"prompt": "Q", "reasoning_content": "Hm.", "response": "A", "language_code": "en"},
        {"input_ids": [1], "text": "a"},
    ],
)
def test_other_fields_get_none(read, caplog, row):
    read(row)
    if "input_ids" not in row:
        read(row, template="Please: {prompt}")
    assert not caplog.records
