import json
from random import Random

from tiny_vision import write_pdf

from specdec.data.documents import read_documents
from specdec.parsing.doctags import plain_text
from specdec.parsing.formats import as_json, as_markdown
from specdec.parsing.pages import Attempts

TAGS = "text code formula otsl picture chart caption footnote inline list_item ordered_list unordered_list title"
TAGS += " key_value_region key_1 value_2 section_header_level_2 page_header"
BOXES = [
    "<loc_50><loc_100><loc_450><loc_200>",
    "<loc_400><loc_9><loc_3><loc_9>",
    "<loc_1><loc_1><loc_99999><loc_99999>",
]
PIECES = [
    "<fcel>a",
    "<ecel>",
    "<lcel>",
    "<ucel>",
    "<xcel>",
    "<ched>b",
    "<nl>",
    "word ",
    "<",
    "<_R_>",
    "<link_2>",
    "<logo>",
]


def jumble(random, depth):
    parts = []
    for _ in range(random.randrange(6)):
        if depth and random.random() < 0.6:
            tag = random.choice(TAGS.split())
            end = random.choices([f"</{tag}>", ""], [9, 1])[0]
            parts.append(f"<{tag}>{random.choice([*BOXES, ''])}{jumble(random, depth - 1)}{end}")
        else:
            parts.append(random.choice(PIECES))
    return "".join(parts)


def test_whatever_doctags_a_parser_writes_a_document_comes_out(tmp_path):
    samples = read_documents({"a.pdf": write_pdf(tmp_path / "a.pdf", ["one", "two"])}, "Read.")
    for seed in range(60):
        random, pages = Random(seed), []
        for sample in samples:
            attempts = Attempts("", min_f1=0.5)
            attempts.add("whole", f"<doctag><text>{BOXES[0]}Kept</text>{jumble(random, 2)}", 1, None)
            pages.append((sample, attempts.result(sample.id, sample.name)))
        whole = sum(page.source == "parsed" for _, page in pages)
        assert as_markdown(pages).count("Kept") == whole, seed
        assert sum(item["text"] == "Kept" for item in json.loads(as_json(pages))["texts"]) == whole, seed


def test_text_that_looks_like_a_tag_or_breaks_off_is_kept():
    chart = f"<chart>{BOXES[0]}<bar_chart><fcel>< 5<nl></chart>"
    form = f"<key_value_region>{BOXES[0]}<key_1>{BOXES[0]}<name></key_1></key_value_region>"
    table = f"<otsl>{BOXES[0]}<fcel>a<b<nl><fcel><fc"
    assert plain_text(f"<doctag>{chart}{form}{table}").split("\n") == ["a<b", "< 5", "<name>"]
