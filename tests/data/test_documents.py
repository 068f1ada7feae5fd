import json
import os
import pickle
import shutil

import numpy as np
import pypdfium2 as pdfium
import pytest
from PIL import Image
from tiny_vision import write_pdf
from torch.utils.data import DataLoader

from specdec.data.reading import read_samples
from specdec.errors import SpecdecError

RED, WHITE = (255, 0, 0), (255, 255, 255)
RED_TOP_LEFT = b"1 0 0 rg 0 692 100 100 re f"
LOCK = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>/ID[<00><00>]"


def image_of(sample):
    return sample.prompt()[0]["content"][0]["image"]


def names(path):
    return [sample.name for sample in read_samples(path)]


def test_a_page_is_a_small_sample(tmp_path):
    write_pdf(tmp_path / "manuals/a.PDF", ["one", "two"])
    first, second = read_samples(tmp_path, "Read it.")
    assert (second.name, second.document, second.page, second.is_page) == ("manuals/a.PDF:2", "manuals/a.PDF", 2, True)
    assert first.group == second.group and first.id != second.id
    assert len(pickle.dumps(second)) < 1000 and pickle.loads(pickle.dumps(second)) == second
    [message] = second.prompt()
    assert message["role"] == "user" and message["content"][1] == {"type": "text", "text": "Read it."}
    assert image_of(first) != image_of(second)


def test_a_text_layer_becomes_running_text(tmp_path):
    write_pdf(tmp_path / "a.pdf", ["It's a well-known like-\nlihood  ratio\ntest.", b""])
    Image.new("RGB", (9, 9)).save(tmp_path / "scan.png")
    assert [page.hint() for page in read_samples(tmp_path, "Read.")] == [
        "It's a well-known likelihood ratio test.",
        "",
        "",
    ]


def test_an_id_follows_content_and_instruction(tmp_path):
    [sample] = read_samples(write_pdf(tmp_path / "a.pdf", ["one"]))
    assert read_samples(write_pdf(tmp_path / "b.pdf", ["one"]))[0].id == sample.id
    assert names(tmp_path) == ["a.pdf:1"]
    assert read_samples(tmp_path, "Another.")[0].id != sample.id
    assert read_samples(write_pdf(tmp_path / "a.pdf", ["two"]))[0].id != sample.id


@pytest.mark.parametrize(
    ("turn", "size", "corner"),
    [(0, (1582, 2048), (0, 0)), (90, (2048, 1582), (0, -1)), (180, (1582, 2048), (-1, -1))],
)
def test_a_page_is_turned_and_on_white(tmp_path, turn, size, corner):
    image = image_of(read_samples(write_pdf(tmp_path / "a.pdf", [RED_TOP_LEFT], page_entries=f"/Rotate {turn}"))[0])
    assert (image.size, tuple(np.asarray(image)[corner]), image.getpixel((800, 800))) == (size, RED, WHITE)


@pytest.mark.parametrize(
    ("entries", "visible"),
    [("/Subtype/Square/IC[1 0 0]", True), ("/Subtype/Square/IC[1 0 0]/F 2", False), ("/Subtype/Link", False)],
)
def test_annotations_are_drawn_unless_hidden(tmp_path, entries, visible):
    annotation = f"/Annots[<</Type/Annot/Rect[100 100 500 700]{entries}>>]"
    image = image_of(read_samples(write_pdf(tmp_path / "a.pdf", [""], page_entries=annotation))[0])
    assert image.getpixel((800, 1000)) == (RED if visible else WHITE)


def test_a_filled_form_shows_its_values(tmp_path):
    def ink(value):
        field = f"/Annots[<</Type/Annot/Subtype/Widget/FT/Tx/T(a)/V({value})/DA(/Helv 24 Tf 0 g)/Rect[9 9 500 99]>>]"
        form = "/AcroForm<</Fields[]/NeedAppearances true>>"
        path = write_pdf(tmp_path / "a.pdf", [""], page_entries=field, catalog_entries=form)
        return (np.asarray(image_of(read_samples(path)[0])) < 128).sum()

    assert ink("") == 0 < ink("Ada")


def test_images_and_tiff_pages(tmp_path):
    first, second = Image.new("L", (4, 6), 9), Image.new("RGB", (8, 2), RED)
    first.save(tmp_path / "a.tiff", save_all=True, append_images=[second])
    second.save(tmp_path / "b.png")
    assert names(tmp_path) == ["a.tiff:1", "a.tiff:2", "b.png:1"]
    assert [image_of(page).getcolors() for page in read_samples(tmp_path)] == [[(24, (9, 9, 9))], *[[(16, RED)]] * 2]


def test_unreadable_files_are_named_and_counted(tmp_path, caplog):
    write_pdf(tmp_path / "locked.pdf", ["secret"], trailer_entries=LOCK)
    write_pdf(tmp_path / "no-pages.pdf", [])
    (tmp_path / "empty.pdf").touch()
    (tmp_path / "text.png").write_text("not found")
    (tmp_path / "link.pdf").symlink_to("absent.pdf")
    with pytest.raises(SpecdecError, match=r"locked\.pdf is encrypted"):
        read_samples(tmp_path / "locked.pdf")
    with pytest.raises(SpecdecError, match="None of the 5 documents"):
        read_samples(tmp_path)
    caplog.clear()
    write_pdf(tmp_path / "good.pdf", ["fine"])
    assert names(tmp_path) == ["good.pdf:1"]
    for expected in ("locked.pdf", "no-pages.pdf has no pages", "empty.pdf", "text.png", "link.pdf", "Skipped 5 of 6"):
        assert expected in caplog.text


def test_a_page_that_fails_late_is_named(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", ["one", "two"])
    path.write_bytes(path.read_bytes().replace(b"5 0 R]", b"9 0 R]"))
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "b.png")
    cut.write_bytes(cut.read_bytes()[:500])
    good, *bad = read_samples(tmp_path)
    assert image_of(good).height == 2048
    for sample, name in zip(bad, ["a.pdf:2", "b.png:1"], strict=True):
        with pytest.raises(SpecdecError, match=f"^{name} cannot be rendered"):
            sample.prompt()


@pytest.mark.parametrize("box", ["700 800 900 999", "612 0 700 792", "0 792 612 800"])
def test_a_page_with_no_area_is_named(tmp_path, box):
    [page] = read_samples(write_pdf(tmp_path / "a.pdf", ["one"], page_entries=f"/CropBox[{box}]"))
    with pytest.raises(SpecdecError, match=r"^a\.pdf:1 cannot be rendered: the page measures"):
        page.prompt()


def test_a_pdf_is_not_opened_for_each_page(tmp_path, monkeypatch):
    pages, opened = read_samples(write_pdf(tmp_path / "a.pdf", [str(n) for n in range(400)], (612, 100))), []
    monkeypatch.setattr(pdfium, "PdfDocument", lambda path, real=pdfium.PdfDocument: opened.append(1) or real(path))
    first = pages[0].image()
    assert [page.hint() for page in pages] == [str(n) for n in range(400)]
    assert pages[0].image() == first and len(opened) <= 3
    write_pdf(tmp_path / "a.pdf", ["changed"], (612, 100))
    assert pages[0].hint() == "changed"


def test_forked_workers_render_the_same(tmp_path):
    samples = read_samples(write_pdf(tmp_path / "a.pdf", ["one", "two", "three"], (612, 100)))
    expected = [image_of(sample) for sample in samples]
    loader = DataLoader(samples, None, num_workers=2, collate_fn=image_of, multiprocessing_context="fork", timeout=60)
    assert list(loader) == expected


def test_a_folder_is_its_documents_or_else_its_prompt_files(tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/up").symlink_to(tmp_path)
    for name in ("b.txt", "sub/a.txt", "._b.pdf", "notes.docx"):
        (tmp_path / name).write_text(name)
    assert names(tmp_path) == ["b.txt:1", "sub/a.txt:1"]
    assert not read_samples(tmp_path)[0].is_page
    write_pdf(tmp_path / "c.pdf", ["one"])
    assert names(tmp_path) == ["c.pdf:1"]
    assert "other files: 1, such as notes.docx" in caplog.text and "other files: 3, such as b.txt" in caplog.text


@pytest.mark.parametrize("part", [{"image": "a.png"}, {"type": "image_url", "image_url": {"url": "./a.png"}}])
def test_a_chats_images_lie_beside_its_file(tmp_path, part):
    (here := tmp_path / "here").mkdir()
    (here / "a.jsonl").write_text(json.dumps([{"role": "user", "content": [{"type": "image"} | part]}]))
    with pytest.raises(SpecdecError, match=r"a\.jsonl:1: There is no image file"):
        read_samples(here / "a.jsonl")
    Image.new("RGB", (2, 2), RED).save(here / "a.png")
    [sample] = read_samples(here / "a.jsonl")
    assert image_of(sample) == str(here / "a.png")
    there = shutil.copytree(here, tmp_path / "there")
    assert read_samples(there / "a.jsonl")[0].id == sample.id
    Image.new("RGB", (2, 2), WHITE).save(there / "a.png")
    assert read_samples(there / "a.jsonl")[0].id != sample.id


def test_a_file_name_need_not_be_utf8(tmp_path):
    write_pdf(tmp_path / os.fsdecode(b"caf\xe9.pdf"), ["one"])
    [sample] = read_samples(tmp_path)
    assert (sample.name, image_of(sample).height) == ("caf\\xe9.pdf:1", 2048)
