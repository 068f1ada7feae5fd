"""A parser's instruction and page size, from its preset to the prompt."""

import pytest
from composing import settings_of
from PIL import Image
from tiny_qwen_vl import save_qwen_vl
from tiny_vision import write_pdf

from specdec import SpecdecError
from specdec.data.reading import read_samples
from specdec.jobs.job import Job


def parts(sample):
    return [part["text"] if "text" in part else part["image"].size for part in sample.prompt()[0]["content"]]


@pytest.mark.parametrize(
    ("keys", "start", "edge"),
    [
        ("target=granite-docling", "Convert this page to docling.", None),
        ("target=olmocr data=gsm8k", "Attached is one page of a document", 1288),
        ("target=nanonets-ocr", "Extract the text from the above document", 2048),
        ("target=qwen3-vl", "qwenvl markdown", 2048),
        ("target=olmocr data.instruction=Mine target.page_edge=null", "Mine", None),
    ],
)
def test_a_preset_gives_both_unless_they_are_set(keys, start, edge):
    settings = settings_of("device=cpu", *keys.split())
    assert settings.data.instruction.startswith(start) and settings.target.page_edge == edge
    assert start not in str(settings.without_text())


def test_a_job_reads_pages_as_its_target_wants_them(tmp_path):
    target = save_qwen_vl(tmp_path / "target", "qwen2_5_vl")
    keys = f"target.path={target}", f"data.path={write_pdf(tmp_path / 'a.pdf', ['one'])}", "sampling.max_tokens=10"
    job = Job(settings_of("device=cpu", "target=olmocr", *keys))
    text, size = parts(job.samples[0])
    assert text.count("\n") == 2 and text.endswith("is_diagram parameters.") and size == (996, 1288)
    assert job.engine.max_len == 25 + 1024 + 10  # a square of the 30 tokens that this processor allows


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [("a", [(9, 9), "a"]), ("", [(9, 9), ""]), ("a{image}", ["a", (9, 9)]), ("a{image}b", ["a", (9, 9), "b"])],
)
def test_the_page_stands_where_the_instruction_says(tmp_path, instruction, expected):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    assert parts(*read_samples(tmp_path, instruction)) == expected


def test_a_pdf_gets_the_edge_and_an_image_stays_within_it(tmp_path):
    write_pdf(tmp_path / "a.pdf", ["one"], size=(20, 10))
    Image.new("RGB", (150, 300)).save(tmp_path / "large.png")
    Image.new("RGB", (30, 20)).save(tmp_path / "small.png")
    plain, sized = read_samples(tmp_path), read_samples(tmp_path, page_edge=100)
    assert [parts(page)[0] for page in plain] == [(2048, 1024), (150, 300), (30, 20)]
    assert [parts(page)[0] for page in sized] == [(100, 50), (50, 100), (30, 20)]
    assert not {page.id for page in plain} & {page.id for page in sized}
    assert [page.group for page in plain] == [page.group for page in sized]


@pytest.mark.parametrize("edge", [0, 10_000])
def test_an_edge_out_of_range_is_refused(edge):
    with pytest.raises(SpecdecError, match="16 to 8192"):
        settings_of("device=cpu", f"target.page_edge={edge}")
