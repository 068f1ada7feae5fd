"""`specdec parse`, on a tiny target. Most tests put a script in the place of its engine."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from docling_core.types.doc.document import DoclingDocument
from PIL import Image, ImageDraw
from tiny_vision import save_image_target, write_pdf

from specdec import SpecdecError, cli
from specdec.commands import parse as parse_command
from specdec.parsing import views
from specdec.parsing.formats import paragraphs
from specdec.parsing.views import MOST_EDGES_PER_CHARACTER, NEARLY_BLANK_EDGES
from specdec.parsing.workers import page_workers

PROSE = "Maintainers sign every release\nwith their own key, and then\na daemon checks the signature\n"
PROSE += "before anything else happens\non our machines."
SENTENCE = "The package must be uploaded to the unstable archive first. "
BOX = "<loc_50><loc_100><loc_450><loc_200>"
LOOP = f"<doctag><text>{BOX}{SENTENCE * 60}"
OTHER = "Nothing of this stands on the page, and it was all made up from beginning to end."


def doctags(text):
    return f"<doctag><text>{BOX}{text}</text></doctag>"


@dataclass
class Reply:
    script: str
    budget: int
    token_ids: list[int] = field(default_factory=list)  # one for each character
    finish_reason: str | None = None

    @property
    def text(self):
        return self.script[: len(self.token_ids)]


class ScriptedEngine:
    """Knows a page by the first word of its hint, and gives the next of its `replies`, or else that word."""

    max_batch, max_len = 2, 8192

    def __init__(self):
        self.replies, self.asked, self.running, self.given = {}, [], [], []

    def for_job(self, job):
        self.target, self.frontend, self.running = self, job.frontend, []
        return self

    def add(self, prompt, params):
        word = self.frontend.decode(prompt.hint).partition(" ")[0]
        script = self.replies[word].pop(0) if word in self.replies else doctags(word)
        if script is KeyboardInterrupt:
            raise script
        self.asked.append(word)
        self.running.append(reply := Reply(script, params.max_tokens))
        self.given.append((prompt, reply))
        return reply

    def step(self):
        for reply in self.running:
            if reply.finish_reason is None:
                reply.token_ids = [0] * min(len(reply.token_ids) + 50, len(reply.script), reply.budget)
                ends = {reply.budget: "length", len(reply.script): "stop"}
                reply.finish_reason = ends.get(len(reply.token_ids))

    def abort(self, reply):
        reply.finish_reason = reply.finish_reason or "abort"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_image_target(tmp_path_factory.mktemp("parser"))


@pytest.fixture
def run(target, tmp_path, monkeypatch, capsys):
    """Gives the exit status and the last `lines` that were printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    monkeypatch.setattr(sys, "argv", ["specdec"])

    def call(*arguments, command="parse", lines=1):
        capsys.readouterr()
        status = cli.main([command, *arguments, f"target.path={target}", "device=cpu"])
        return status, "\n".join(capsys.readouterr().err.splitlines()[-lines:])

    return call


@pytest.fixture
def engine(monkeypatch):
    scripted = ScriptedEngine()
    monkeypatch.setattr(parse_command, "generation_engine", scripted.for_job)
    monkeypatch.setattr(views, "NEARLY_BLANK_EDGES", 0)  # scripts say more than their pages do
    monkeypatch.setattr(views, "MOST_EDGES_PER_CHARACTER", 0)
    return scripted


def rows(path="parsed/parse.jsonl"):
    return {row["name"]: row for row in map(json.loads, Path(path).read_text().splitlines()[1:])}


def files(pattern="*.md"):
    return {path.relative_to("parsed").as_posix(): path.read_text() for path in Path("parsed").rglob(pattern)}


def test_doctags_become_markdown_and_markdown_stays(run, engine):
    write_pdf("my paper.pdf", ["one", "two"])
    engine.replies["one"] = [
        f"<doctag><page_header>{BOX}Draft</page_header><section_header_level_1>{BOX}Results</section_header_level_1>"
        f"<unordered_list><list_item>{BOX}First</list_item></unordered_list>"
        f"<code>{BOX}<_C_>#include <stdio.h>\nif (a<b) f();</code><picture><loc_9><loc_9><loc_9><loc_3><logo></picture>"
        f"<otsl>{BOX}<ched>Code<ched>Means<nl><fcel>x <- 1<fcel>one<nl></otsl></doctag>"
    ]
    engine.replies["two"] = ["# A_title\n\nWith *stress* and <b>HTML</b>.\n"]
    status, line = run("my paper.pdf", "out=parsed")
    assert status == 0 and "my paper.md. Pages: 2, of which 0 parsed on a retry, 0 from the text layer" in line
    blocks = files()["my paper.md"].split("\n\n")
    assert blocks[:4] == ["## Results", "- First", "```\n#include <stdio.h>\nif (a<b) f();\n```", "<!-- image -->"]
    assert [cell.strip() for cell in blocks[4].splitlines()[2].split("|")] == ["", "x <- 1", "one", ""]
    assert blocks[5:] == ["# A_title", "With *stress* and <b>HTML</b>.\n"]


def test_pages_have_the_targets_size(run, engine, monkeypatch):
    write_pdf("a.pdf", ["one"], size=(20, 10))
    sizes = []
    monkeypatch.setattr("specdec.targets.frontend.open_image", lambda image: sizes.append(image.size) or image)
    assert run("a.pdf", "target=olmocr")[0] == 0 and sizes == [(1288, 644)]
    assert "target.page_edge=1288, not 100" in run("a.pdf", "target=olmocr", "target.page_edge=100")[1]


def test_a_page_that_fails_is_tried_again_marked_and_counted(run, engine):
    names = ["Good", "Retried", "Halved", "Stuck", "Invented", "Garbled"]
    write_pdf("a.pdf", [f"{name} {PROSE}" + ("\n# a_b <c>" if name == "Stuck" else "") for name in names])
    engine.replies = {
        "Good": [doctags(PROSE)],
        "Retried": [LOOP, doctags(PROSE)],
        "Halved": [LOOP, "<doctag></doctag>", LOOP, doctags(PROSE[:30]), doctags(PROSE[31:])],
        "Stuck": [LOOP] * 5,
        "Invented": [doctags(OTHER), *[LOOP] * 4],
        "Garbled": [doctags(OTHER)] * 2,
    }
    status, line = run("a.pdf")
    assert status == 0 and not any(engine.replies.values())
    assert "Pages: 6, of which 2 parsed on a retry, 2 from the text layer, 1 doubtful and 0 incomplete." in line
    text = files()["a.md"]
    assert [line.removeprefix("<!-- specdec: ") for line in text.splitlines() if line.startswith("<!--")] == [
        "page 2 was parsed on a retry (rescaled), since the parser looped -->",
        "page 3 was parsed on a retry (halved), since the parser looped -->",
        "page 4 is from the text layer, since the parser looped -->",
        "page 5 is from the text layer, since the parser's words differed from the text layer -->",
        "page 6 is doubtful: two attempts agree with each other, but not with the text layer -->",
    ]
    assert SENTENCE not in text and text.count(OTHER) == 1 and text.count("a daemon checks") == 5
    assert "on our machines.\n\n\\# a\\_b \\<c>\n" in text

    stopped = [reply for _, reply in engine.given if reply.script == LOOP]
    assert all(reply.finish_reason == "abort" and len(reply.token_ids) <= 600 for reply in stopped)
    shown = [prompt.tiles.numpy().tobytes() for (prompt, _), word in zip(engine.given, engine.asked) if word == "Stuck"]
    assert len(set(shown)) == 5
    assert [attempt["fault"] for attempt in rows()["a.pdf:3"]["attempts"]] == ["loop", "mismatch", "loop", None]


def test_a_scan_keeps_what_came_before_its_loop(run, engine):
    Image.new("RGB", (40, 50)).save("scan.png")
    engine.replies[""] = [LOOP, f"<doctag><text>{BOX}It begins well. {SENTENCE * 60}"]
    assert "0 doubtful and 1 incomplete" in run("data.path=scan.png", "retries=[cropped]")[1]
    mark = "<!-- specdec: page 1 is incomplete, since the parser looped and there is no text layer -->"
    assert files() == {"scan.md": f"{mark}\n\nIt begins well. {SENTENCE.strip()}\n"}


def test_what_is_made_up_for_a_blank_page_is_left_out(run, engine, monkeypatch):
    monkeypatch.setattr(views, "NEARLY_BLANK_EDGES", NEARLY_BLANK_EDGES)
    write_pdf("in/a.pdf", [b"", "*7", "Index"])
    faint = Image.new("L", (400, 300), 120)
    ImageDraw.Draw(faint).text((5, 5), PROSE * 2, 110)
    faint.save("in/b.png")
    engine.replies = {"": [doctags(OTHER), doctags(PROSE)], "*7": [LOOP]}
    assert "0 from the text layer, 0 doubtful and 0 incomplete. Blank: 2." in run("in")[1]
    mark = "<!-- specdec: page {} is blank or nearly so, and what the parser made up for it is left out -->\n\n"
    assert files()["a.md"] == mark.format(1) + mark.format(2) + "\\*7\n\nIndex\n" and len(engine.asked) == 4
    assert files()["b.md"].split() == PROSE.split()


def test_a_short_text_layer_is_compared_if_nothing_else_is_printed(run, engine, monkeypatch):
    monkeypatch.setattr(views, "MOST_EDGES_PER_CHARACTER", MOST_EDGES_PER_CHARACTER)
    header, hatching = (
        "Handbook, release 3\n14 Chapter 2. Duties",
        b"".join(b"%d 50 1 600 re f " % x for x in range(9, 600, 9)),
    )
    write_pdf("a.pdf", [header, b"BT /F1 12 Tf 72 720 Td (Stamped on arrival) Tj ET " + hatching])
    engine.replies = {"Handbook,": [doctags(OTHER), doctags(header)], "Stamped": [doctags(PROSE)]}
    assert run("a.pdf")[0] == 0 and not any(engine.replies.values())
    assert [row["source"] for _, row in sorted(rows().items())] == ["retried", "parsed"]
    assert OTHER not in files()["a.md"]


@pytest.mark.parametrize(("element", "source"), [("otsl", "text_layer"), ("picture", "doubtful")])
def test_attempts_that_agree_on_leaving_out_a_table_are_not_trusted(run, engine, element, source):
    write_pdf("a.pdf", [f"Contents {PROSE}"])
    engine.replies["Contents"] = [f"<doctag><text>{BOX}Contents</text><{element}>{BOX}</{element}></doctag>"] * 2
    assert run("a.pdf", "retries=[rescaled]")[0] == 0
    assert rows()["a.pdf:1"]["source"] == source and ("daemon" in files()["a.md"]) == (source == "text_layer")


def test_a_text_layer_gets_no_spaces_in_japanese_and_keeps_its_list():
    assert list(paragraphs("利用者は毎\n月の料金、\n税を払う。\n規約")) == ["利用者は毎月の料金、税を払う。規約"]
    assert list(paragraphs("Do these\nthings so\n1. Sign it\n2. Send it")) == [
        "Do these things so",
        "1. Sign it",
        "2. Send it",
    ]


def test_json_has_the_documents_page_numbers_and_points(run, engine):
    write_pdf("a.pdf", ["one", "two", "three", "four", "five"], size=(1000, 2000))
    item = f"<doctag><ordered_list><list_item>{BOX}two</list_item></ordered_list><picture>{BOX}</picture></doctag>"
    engine.replies = {"two": [item], "four": [LOOP], "five": ["# five"]}
    assert run("a.pdf", "pages=2,4-", "format=json", "retries=[]")[0] == 0
    document = DoclingDocument.load_from_json(Path("parsed/a.json"))
    assert (document.name, list(document.pages), document.pages[4].size.height) == ("a", [2, 4, 5], 2000)
    assert [(item.text, item.prov[0].page_no) for item in document.texts] == [("two", 2), ("four", 4), ("# five", 5)]
    assert document.texts[0].prov[0].bbox.as_tuple() == (100, 400, 900, 800)
    assert document.pictures[0].image is None and document.pages[2].image is None
    notes = document.body.meta.get_custom_part()["specdec__pages"]
    assert notes == {"4": "page 4 is from the text layer, since the parser looped"}

    assert run("a.pdf", "pages=1-2", "retries=[]")[0] == 0
    assert engine.asked == ["two", "four", "five", "one"] and files() == {"a.md": "one\n\n1. two\n\n<!-- image -->\n"}


def test_a_folder_keeps_its_layout_and_a_broken_file_loses_no_other(run, engine):
    write_pdf("in/a.pdf", ["one"])
    write_pdf("in/sub/b.v2.PDF", ["two", "three"])
    write_pdf("in/flat.pdf", ["flat"], page_entries="/CropBox[700 800 900 900]")
    write_pdf("x=1.pdf", ["four"])
    shutil.copy("in/a.pdf", "in/copy.pdf")
    Image.new("RGB", (40, 50)).save("in/a.png")
    Path("in/broken.pdf").write_text("%PDF-1.4 and no more")
    engine.replies[""] = ["scanned"]
    status, line = run("in", "x=1.pdf", "in/a.pdf", lines=2)
    assert line.startswith("6 documents are in") and "Documents skipped: 1." in line
    assert status == 2 and "2 of 7 documents failed. The first: in/broken.pdf cannot be read" in line
    written = files()
    assert "since the parser could not be given it" in written.pop("flat.md")
    expected = {"a.pdf.md": "one\n", "a.png.md": "scanned\n", "copy.md": "one\n", "sub/b.v2.md": "two\n\nthree\n"}
    assert written == expected | {"x=1.md": "four\n"} and engine.asked.count("one") == 1


def test_names_as_people_give_them(run, engine):
    stems = ["[2024] Résumé, it's ${final}", "論" * 83]
    paths = [str(write_pdf(f"{stem}.PDF", ["one"])) for stem in stems]
    assert run(*paths)[0] == 0 and files() == {f"{stem}.md": "one\n" for stem in stems}


def test_a_document_without_the_pages_is_no_failure(run, engine):
    write_pdf("in/short.pdf", ["one"])
    write_pdf("in/long.pdf", ["two", "three"])
    assert run("in", "pages=2-")[0] == 0 and files() == {"long.md": "three\n"}


def test_a_document_does_not_replace_another_of_its_name(run, engine):
    write_pdf("2023/report.pdf", ["one"])
    write_pdf("2024/report.pdf", ["two", "three"])
    assert run("2023")[0] == 0
    status, line = run("2024")
    assert status == 2 and "2023/report.pdf, not" in line and files() == {"report.md": "one\n"}
    shutil.rmtree("2023")
    assert run("2024")[0] == 0 and files() == {"report.md": "two\n\nthree\n"}


def test_it_goes_on_and_replaces_only_its_own_files(run, engine):
    write_pdf("in/a.pdf", ["one"])
    write_pdf("in/b.pdf", ["two", "three"])
    engine.replies["three"] = [KeyboardInterrupt, doctags("three")]
    assert run("in")[0] == cli.INTERRUPTED and files() == {"a.md": "one\n"}
    Path("parsed/a.md").write_text("corrected")
    assert "Pages: 3," in run("in")[1]
    assert files() == {"a.md": "corrected", "b.md": "two\n\nthree\n"} and engine.asked == ["one", "two", "three"]

    write_pdf("in/b.pdf", ["new"])
    assert run("in")[0] == 0 and files()["b.md"] == "new\n"
    assert "min_f1=0.5, not 0.7" in run("in", "min_f1=0.7")[1]
    write_pdf("in/a.pdf", ["changed"])
    status, line = run("in")
    assert status == 2 and "a.md is not as parse wrote it" in line and files()["a.md"] == "corrected"
    assert run("in", "overwrite=true")[0] == 0 and files()["a.md"] == "changed\n"
    assert engine.asked[3:] == ["new", "changed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to parse"),
        (["b.pdf"], "b.pdf does not exist"),
        (["notes.txt"], "no PDF or image in notes.txt"),
        (["a.pdf", "in"], "would be written to one file"),
        (["a.pdf", "pages=3"], "its last is page 1"),
        (["a.pdf", "pages=3-1"], "rising ranges"),
        (["a.pdf", "format=html"], "choose one of markdown, json"),
        (["a.pdf", "out=."], "a.md is not as parse wrote it"),
    ],
)
def test_a_fault_in_the_input_is_one_line(run, arguments, message):
    write_pdf("a.pdf", ["one"])
    write_pdf("in/a.pdf", ["two"])
    for name in ("notes.txt", "a.md"):
        Path(name).write_text("mine")
    status, line = run(*arguments)
    assert status == 2 and message in line
    assert not Path("parsed").exists() and Path("a.md").read_text() == "mine"


def test_the_real_engine_starts_with_what_generate_gives_even_with_a_drafter(run, capsys):
    write_pdf("a.pdf", [f"First {PROSE}", f"Second {PROSE}", b"0 0 300 300 re f"])
    assert run("a.pdf", "sampling.max_tokens=12", "drafter=ngram", "engine.max_batch=2")[0] == 0
    assert run("data.path=a.pdf", "sampling.max_tokens=12", "out=plain", command="generate")[0] == 0
    parsed, plain = rows(), rows("plain/generations.jsonl")
    assert {name: row["attempts"][0]["text"] for name, row in parsed.items()} == {n: plain[n]["text"] for n in plain}
    assert [attempt["view"] for attempt in parsed["a.pdf:1"]["attempts"]] == ["whole", "rescaled", "cropped", "halved"]
    assert "page 2 is from the text layer, since the parser ran out of tokens -->\n\nSecond Main" in files()["a.md"]

    sys.argv = ["score_parse.py", "parsed", "plain"]
    runpy.run_path(str(cli.programs_root() / "scripts/score_parse.py"), run_name="__main__")
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (scores["sources"]["text_layer"], scores["generate"]) == (2, {"pages": 2, "low_f1": 2, "share": 1})


@pytest.mark.parametrize("format", ["markdown", "json"])
def test_workers_give_the_same_documents(run, engine, format):
    names = ["Good", "Retried", "Stuck", "Garbled"]
    for name in names:
        write_pdf(f"in/{name}.pdf", [f"{name} {PROSE}", f"After{name}"])
    written = []
    for workers in (0, 2):
        replies = [doctags(PROSE)], [LOOP, doctags(PROSE)], [LOOP] * 5, [doctags(OTHER)] * 2
        engine.replies = dict(zip(names, replies))
        status, line = run("in", f"format={format}", f"data.workers={workers}")
        assert status == 0 and "Pages: 8, of which 1 parsed on a retry, 1 from the text layer, 1 doubtful" in line
        written.append(files("*.md" if format == "markdown" else "*.json"))
        shutil.rmtree("parsed")
    assert len(written[0]) == 4 and written[0] == written[1]


def test_a_worker_that_dies_is_one_line():
    with pytest.raises(SpecdecError, match="A worker was killed"), page_workers(1) as workers:
        workers.submit(os._exit, 1).result()


def test_workers_end_when_their_parent_is_killed():
    code = "import os\nfrom specdec.parsing.workers import page_workers\n"
    code += "with page_workers(2): print('up', flush=True); os.kill(os.getpid(), 9)"
    # This returns only once every process that holds the pipe has ended.
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, timeout=60).stdout == b"up\n"
