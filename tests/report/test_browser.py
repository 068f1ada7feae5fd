"""The page in headless Chromium. Every test fails on a console error or a request."""

import csv
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pypdfium2
import pytest
from folders import BENCH, FILES, METRICS, OUTPUTS, evaluation, output, training, write_comparison, write_run
from PIL import Image, ImageColor
from playwright.sync_api import expect, sync_playwright
from tiny_vision import write_pdf

from specdec.commands.report import ReportSettings, main
from specdec.overrides.resolvers import job_name

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs chromium or google-chrome on PATH")

WIDE = {"width": 1400, "height": 900}
NAMES = [f"sampling.temperature=0.{tenth}" for tenth in range(10)]
LENGTHS = [2.0, 9.5, 10.5, 5.01, 3.0, 3.1, 3.2, 3.3, 3.4, 3.5]
PLOT = "#acceptance-plot1"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        chromium = playwright.chromium.launch(executable_path=BROWSER, args=flags)
        context = chromium.new_context(viewport=WIDE, permissions=["clipboard-read"])
        context.complaints = complaints = []
        context.on("console", lambda message: complaints.append(message.text))
        context.on("weberror", lambda error: complaints.append(error.error))
        context.on("request", lambda sent: is_own(sent.url) or complaints.append(sent.url))
        yield context


def is_own(url):
    return url.startswith(("data:", "blob:")) or (url.startswith("file:") and url.endswith("/report.html"))


@pytest.fixture(autouse=True)
def no_complaints(browser):
    yield
    complaints, browser.complaints[:] = list(browser.complaints), []
    assert complaints == []


@pytest.fixture(scope="module")
def sweep(browser, tmp_path_factory):
    """Ten runs whose first positions overlap. Run 3 has a doubtful timing, 4 hints, 5 a tree, 6 and 7 differences."""
    folder = tmp_path_factory.mktemp("sweep")
    timing = evaluation()["speeds"][0] | {"prompts": 8}
    hints = {"prompts": 2, "acceptance_length": 7.25, "acceptance_interval": [7, 8]}
    special = {
        1: {"outputs": [output("other", "A", ([" b"], " c"))]},
        3: {"speedup": 10.98, "speeds": [timing | {"prompts": 2, "speedup": 10.98}]},
        4: {"hints": hints | {"speeds": [timing | {"speedup": 6.5}]}},
        5: {"draft": "tree", "drafts_per_step": 31.0},
        6: {"differences": [{"name": "bad", "index": 2, "near_tie": True}]},
        7: {"differences": [{"name": "bad", "index": 2, "near_tie": False}]},
    }
    for tenth, (name, length) in enumerate(zip(NAMES, LENGTHS)):
        result = evaluation(drafter="ngram", speeds=[timing], settings={"sampling": {"temperature": tenth / 10}})
        result |= {"acceptance_length": length, "acceptance_by_position": [0.6, 0.2 + tenth / 100, 0.2]}
        job = job_name(f"data.path=/data/{'long/' * 20}prompts.jsonl,drafter=ngram,{name}")
        write_run(folder / job, {"eval.json": result | special.get(tenth, {}), "metrics.jsonl": METRICS})
    main(ReportSettings(str(folder)))
    page = browser.new_page()
    page.goto((folder / "report.html").as_uri())
    return page


@pytest.fixture
def page(sweep):
    """The sweep's page in its first view. Loading it again for each test would take twice as long."""
    sweep.bring_to_front()
    sweep.set_viewport_size(WIDE)
    sweep.mouse.move(0, 0)
    sweep.evaluate("location.hash = 'summary'; scrollTo(0, 0)")
    return sweep


@pytest.fixture
def show(browser, report):
    page = browser.new_page()

    def open_report(*arguments):
        assert report(*arguments, "out=shown")[0] == 0
        page.goto(Path("shown/report.html").absolute().as_uri())
        return page

    yield open_report
    page.close()


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def table(page, id):
    """What is on screen of it, by heading."""
    read = "rows => rows.map(row => [...row.cells].filter(cell => !cell.hidden).map(cell => cell.textContent))"
    headings, *rows = page.locator(f"#{id} tr:visible").evaluate_all(read)
    return {heading: list(values) for heading, *values in zip(headings, *rows)}


def curves(page, count, plot=PLOT):
    """The colour of each, once there are `count`."""
    page.locator(plot).scroll_into_view_if_needed()
    expect(lines := page.locator(f"{plot} .js-line")).to_have_count(count, timeout=30_000)
    return lines.evaluate_all("lines => lines.map(line => line.style.stroke)")


def saved(page, id, format):
    with page.expect_download() as download:
        page.click(f".card:has({id}) button[value={format}]")
    assert download.value.suggested_filename.endswith(f".{format}")
    return download.value.path()


def saved_rows(page, id):
    with saved(page, id, "csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def svg_texts(path):
    return ["".join(text.itertext()) for text in ElementTree.parse(path).iterfind(".//{*}text")]


def colours_in(image):
    return {colour for _, colour in image.convert("RGB").getcolors(2**24)}


def in_view(page, selector):
    """Whether its middle is on screen, with nothing over it."""
    return page.locator(selector).first.evaluate("""element => {
        const { x, y, width, height } = element.getClientRects()[0];
        return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


def test_a_sweep_is_named_by_the_swept_key(page):
    summary = table(page, "summary1")
    assert summary["Run"] == texts(page, "#run option") == NAMES
    assert summary["sampling.temperature"] == [name[-3:] for name in NAMES]


def test_the_legend_hides_and_shows_runs_that_each_have_a_colour(page):
    colours = curves(page, 10)
    assert len(set(colours)) == 10
    page.click(f"#acceptance .legend [value='{NAMES[3]}']")
    assert curves(page, 9) == colours[:3] + colours[4:]
    assert table(page, "summary1")["Run"] == list(table(page, "differences"))[1:] == NAMES[:3] + NAMES[4:]
    assert not page.is_visible("#summary .caution")
    page.click(f"#acceptance .legend [value='{NAMES[3]}']")
    assert curves(page, 10) == colours
    page.click(f"#acceptance .legend [value='{NAMES[9]}']", modifiers=["Shift"])
    assert curves(page, 1) == colours[9:]
    page.click("#show-all")
    page.fill("#only", "=0.2")
    assert table(page, "summary1")["Run"] == [NAMES[2]]


def test_the_pointer_and_the_keyboard_give_every_runs_value(page):
    curves(page, 10)
    page.locator(f"{PLOT} .point").first.hover(force=True)
    expect(page.locator("#values div b")).to_have_text(["60.0%"] * 10)
    assert texts(page, "#values span") == NAMES
    page.mouse.move(0, 0)
    assert not page.is_visible("#values")
    for key in ("Home", "ArrowRight"):
        page.press(PLOT, key)
    assert texts(page, "#values span") == NAMES[::-1]
    assert texts(page, "#values div b") == [f"{share}.0%" for share in range(29, 19, -1)]
    page.press(PLOT, "Escape")


def test_the_summary_sorts_by_value_with_gaps_last(page):
    for expected in (sorted(LENGTHS, reverse=True), sorted(LENGTHS), LENGTHS):
        page.click("#summary1 th:has-text('Acceptance length') button")
        assert [float(text) for text in table(page, "summary1")["Acceptance length"]] == expected
    for _ in range(2):
        page.click("#summary1 th:has-text('Speed-up with hints') button")
        assert table(page, "summary1")["Run"][0] == NAMES[4]


def test_the_summary_says_what_was_measured_and_what_to_doubt(page):
    summary, context = table(page, "summary1"), texts(page, "#summary .context")
    assert context == ["Target ./absent", "Drafter ngram", "Block 4", "Batch 1", "Measured on cpu, float32"]
    assert summary["Lossless"][5:8] == ["yes", "up to near-ties", "NO"]
    assert "near-ties: places where the target scores two tokens so closely" in page.inner_text("#summary")
    (caution,) = texts(page, "#summary .caution")
    assert caution.startswith(NAMES[3]) and "shared card" in caution and "only 2 prompts" in caution
    assert texts(page, "#summary1 td[title]") == ["10.98×"]


def test_hints_and_trees_are_shown(page):
    summary, speed = table(page, "summary1"), table(page, "speed1")
    assert (summary["With hints"][3:5], summary["Speed-up with hints"][4]) == (["–", "7.25"], "6.50×")
    assert summary["Draft"][4:6] == ["chain", "tree of 31 drafts"]
    assert [speed[key][5] for key in ("Run", "Hints", "Speed-up")] == [NAMES[4], "with", "6.50×"]


def test_a_copied_row_is_one_line_and_a_saved_one_is_not_rounded(page):
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#summary1'))")
    page.keyboard.press("Control+c")
    lines = page.evaluate("navigator.clipboard.readText()").strip().splitlines()
    summary = table(page, "summary1")
    assert [line.split("\t") for line in lines] == [list(summary), *map(list, zip(*summary.values()))]
    page.evaluate("getSelection().empty()")

    page.click(f"#summary .legend [value='{NAMES[0]}']")
    rows = saved_rows(page, "#summary1")
    assert [(row["Run"], float(row["Acceptance length"])) for row in rows] == list(zip(NAMES, LENGTHS))[1:]
    assert (rows[2]["Speed-up"], rows[2]["Target"]) == ("10.98", "./absent") and "shared card" in rows[2]["Caution"]
    assert page.locator("table").count() == page.locator(".table button[value=csv]").count()


def test_a_saved_plot_stands_alone_in_its_colours(page):
    colours = curves(page, 10)
    svg = saved(page, PLOT, "svg")
    assert {"Steps that kept the draft", "position in the block", *NAMES} <= set(svg_texts(svg))
    assert all(f"stroke: {colour}" in svg.read_text() for colour in colours)
    assert {(255, 255, 255), *map(ImageColor.getrgb, colours)} <= colours_in(Image.open(saved(page, PLOT, "png")))
    assert saved_rows(page, PLOT)[1] == {"run": NAMES[0], "position in the block": "2", "share": "0.2"}


def test_a4_has_every_column_and_plot_in_colour(page):
    colours = set(map(ImageColor.getrgb, curves(page, 10)))
    sheets = list(pypdfium2.PdfDocument(page.pdf(format="A4")))
    printed = [" ".join(sheet.get_textpage().get_text_bounded().split()) for sheet in sheets]
    assert all(words in printed[0] for words in ("Lossless", "NO", "10.98", "Identical"))
    assert f"{NAMES[9]}: 0.9" in printed[-1]  # the settings are too wide, and become a list
    for title in ("Lossless", "Steps that kept the draft"):
        sheet = next(sheet for sheet, text in zip(sheets, printed) if title in text)
        assert colours <= colours_in(sheet.render(scale=2).to_pil())
    assert page.locator(".plot:has(.js-line)").count() == page.locator(".plot").count() == 5


def test_back_and_a_link_keep_the_view(page, browser):
    def view(page):
        controls = [page.input_value(control) for control in ("#run", "#order")]
        return controls, texts(page, "#name"), table(page, "summary1")["Run"]

    curves(page, 10)
    whole = texts(page, f"{PLOT} .xtick")
    area = page.locator(f"{PLOT} .nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 0.3 * area["width"], area["y"] + 10)
    page.mouse.down()
    page.mouse.move(area["x"] + 0.7 * area["width"], area["y"] + area["height"] - 10, steps=2)
    page.mouse.up()
    expect(page.locator(f"{PLOT} .xtick")).to_have_text(["2"])
    page.click(f"#summary .legend [value='{NAMES[0]}']")
    page.click("#summary1 th:has-text('Acceptance length') button")
    page.select_option("#order", "worst")
    before = view(page)
    page.select_option("#run", NAMES[1])
    after, link = view(page), page.url
    assert whole == ["1", "2", "3"] and before[:2] == ([NAMES[0], "worst"], ["bad"])
    assert after[:2] == ([NAMES[1], "worst"], ["other"]) and after[2][0] == NAMES[2] and len(after[2]) == 9

    page.goto("about:blank")
    page.go_back()
    assert view(page) == after
    page.go_back()
    assert view(page) == before
    linked = browser.new_page()
    linked.goto(link)
    assert view(linked) == after and in_view(linked, "#run")
    assert curves(linked, 9) and texts(linked, f"{PLOT} .xtick") == ["2"]
    linked.close()


def test_a_followed_miss_is_never_an_unseen_filter(page):
    page.click("#misses button:nth-child(2)")
    assert texts(page, "#list .label, #following") == ["Only ·2 → ·1 ×", "bad"]
    page.select_option("#run", NAMES[2])
    assert texts(page, "#list .label") == ["bad"] and page.is_visible("#following")
    page.select_option("#run", NAMES[1])
    assert texts(page, "#list .label") == ["other"] and not page.is_visible("#following")
    page.select_option("#run", NAMES[0])
    page.click("#misses button:nth-child(2)")
    page.fill("#find", "good")
    assert texts(page, "#list .label") == ["good"] and not page.is_visible("#following")


@pytest.mark.parametrize("width", [880, 600, 390])
def test_a_narrow_window_shows_speed_up_and_lossless(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("scrollTo(0, 0); scrollBy(0, document.querySelector('#summary1').getBoundingClientRect().top)")
    for heading in ("Acceptance length", "Speed-up", "Lossless"):
        box = page.locator(f"#summary1 th:has(:text-is('{heading}'))").bounding_box()
        assert box["x"] + box["width"] <= width and in_view(page, f"#summary1 th:has(:text-is('{heading}'))")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_miss_is_found_by_pointer_and_by_keyboard(page):
    assert texts(page, "#text .step") == [" b c d e", " f cat"] and texts(page, "#text .miss") == [" cat"]
    colours = page.locator("#text .step").evaluate_all("all => all.map(s => getComputedStyle(s).backgroundColor)")
    assert colours[0] != colours[1] and not page.is_visible("#tip")
    page.hover("#text .miss")
    assert page.is_visible("#tip") and texts(page, "#tip code") == ["·dog", "·cat"]
    page.mouse.move(0, 0)
    assert not page.is_visible("#tip")

    page.focus("#misses button")
    page.keyboard.press("Tab")
    assert page.is_visible("#tip") and "Every draft was kept" in page.inner_text("#tip")
    page.keyboard.press("ArrowRight")
    assert texts(page, "#tip code") == ["·dog", "·cat"]
    for key in "nn":
        page.keyboard.press(key)
    assert page.is_visible("#tip") and texts(page, "#name, #tip code") == ["bad", "·2", "·1"]

    assert texts(page, "#list .label") == ["good", "bad"]
    page.select_option("#order", "worst")
    page.check("#loops")
    assert texts(page, "#list .label") == ["looping", "bad", "good"]
    page.uncheck("#loops")
    assert texts(page, "#misses button") == ["·dog → ·cat3", "·2 → ·1" + "1"]
    page.select_option("#group", "token")
    assert texts(page, "#misses .figure") == ["3 of 4", "1 of 1"]
    page.click("#misses button:nth-child(2)")
    assert texts(page, "#list .label") == ["bad"] and texts(page, ".followed") == [" 1"]
    page.fill("#find", "no such text")
    assert texts(page, "#list, #text") == ["No output matches.", ""]


def test_a_page_is_in_view_with_each_miss_and_coordinates_are_a_kind(show):
    write_pdf("pdfs/a.pdf", ["Hello"])
    steps = []
    for hundreds in "14":
        steps += [
            ([f"<loc_50><loc_{hundreds}50><loc_300>", "<loc_", hundreds], "5"),
            (["9", "0", ">", "line\n" * 60, "7"], "8"),
        ]
    write_run("one", FILES | {"eval.json": evaluation([output("a.pdf:1", "<text>", *steps)])})
    write_run("two", {"eval.json": evaluation(), "drafter/training.json": training(steps=40)})
    page = show("one", "two", "data.path=pdfs")
    assert table(page, "differences") == {"Key": ["train.steps"], "one": ["20"], "two": ["40"]}
    assert "No ladder in bench.json for two" in page.inner_text("#speed-ladder")
    page.hover("#text .miss")
    text, image, box = (page.locator(part).bounding_box() for part in ("#text", "#image", "#box"))
    assert page.evaluate("document.images[0].naturalHeight") == 1024 and image["x"] > text["x"] + text["width"]
    assert (box["x"] - image["x"], box["width"]) == pytest.approx((0.1 * image["width"], 0.5 * image["width"]), abs=7)
    page.select_option("#group", "kind")
    assert texts(page, "#misses button") == ["coordinates2 of 8", "numbers2 of 2"]

    page.mouse.move(0, 0)
    for width in (880, 390):
        page.set_viewport_size({"width": width, "height": 700})
        page.focus("#list button")
        for _ in steps:
            page.keyboard.press("n")
            assert in_view(page, ".step:focus .miss") and in_view(page, "#box")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.select_option("#run", "two")
    assert texts(page, "#name") == ["good"] and not page.is_visible("#image")


def test_the_page_says_nothing_false_of_what_it_leaves_out(show):
    outputs = [output(f"row {n}", "A", ([" b", " c"], " d")) for n in range(319)] + [output("last", "A", (["b"], "c"))]
    write_run("one", {"eval.json": evaluation(outputs, settings={"drafter.options.longest": 2})})
    write_run("two", {"eval.json": evaluation()})
    page = show("one", "two")
    page.select_option("#order", "worst")
    assert texts(page, "#name, #count") == ["256 of 320 outputs", "last"]
    assert "holds 256 of the run's 320 outputs" in page.inner_text("#part")
    assert table(page, "summary1")["drafter.options.longest"] == ["2", "–"]
    assert table(page, "differences")["Key"] == ["drafter.options.longest"] and "agree" not in page.inner_text("main")

    page = show("two", "max_outputs=0")
    assert "refused" not in page.inner_text("body") and OUTPUTS[1]["prompt"] not in page.content()


def test_a_comparison_has_its_table_and_a_drafter_hides_with_its_cells(show):
    page = show(str(write_comparison("compared")))
    compared = table(page, "comparison1")
    assert (compared["Drafter"], compared["Acceptance length"]) == (["ngram", "ours"], ["1.50", "3.50"])
    assert (compared["Speed-up"], compared["Difference"]) == (["1.20×", "2.80×"], ["–", "+2.00"])
    assert (compared["maths: acceptance"], compared["code: speed-up"]) == (["1.25", "4.00"], ["1.40×", "2.40×"])
    bars = page.locator("#comparison-plot1 .bars .point")
    expect(bars).to_have_count(4, timeout=30_000)
    assert texts(page, "#comparison-plot1 .xtick") == ["maths", "code"]
    page.click("#comparison .legend [value=ngram]")
    expect(bars).to_have_count(2)
    assert table(page, "summary1")["Run"] == ["ours / maths / T=0", "ours / code / T=0"]


def test_markup_and_formulas_from_a_model_or_a_file_stay_text(show):
    opening, closing, image = "<script>window.ran=1", "</script><script>window.ran=1</script>", "<img src=x><!--"
    link, formula = '<a href="#x"><b>a</b></a> &amp; $x$ %{y}', '=1+1,"é"'
    outputs = [
        output(image, opening, ([image], closing), prompt=closing),
        output("closing", closing, (["</scr", "ipt>"], opening)),
    ]
    write_comparison("compared", labels=(link, formula), sets=("<i>set", "@set"), error=closing)
    files = {"eval.json": evaluation(outputs, device=closing, settings={image: closing})}
    files["metrics.jsonl"] = METRICS.replace('"loss"', '"<b>loss"')
    write_run("compared/ngram/maths-t0", files | {"bench.json": BENCH | {"suites": {image: [{image: closing}]}}})
    page = show("compared")
    assert texts(page, "#name, #prompt, #text") == [image, closing, opening + image]
    assert texts(page, ".notice") == [f"{formula} / @set / T=0 failed: {closing}"]
    expect(page.locator("#comparison-plot1 .xtick")).to_have_text(["<i>set", "@set"], timeout=30_000)
    page.press("#comparison-plot1", "Home")
    assert texts(page, "#values span") == [formula, link]
    assert {link, formula, "<i>set"} <= set(svg_texts(saved(page, "#comparison-plot1", "svg")))
    assert {"<b>loss"} <= set(svg_texts(saved(page, "#training-plot2", "svg")))
    rows = saved_rows(page, "#comparison1")
    assert [row["Drafter"] for row in rows] == [link, f"'{formula}"] and "'@set: acceptance" in rows[0]
    assert [row["data"] for row in saved_rows(page, "#comparison-plot1")] == ["<i>set", "'@set", "<i>set"]

    page.hover("#text .miss")
    assert texts(page, "#tip .wrong") == [closing]
    page.click("#list button:nth-child(2)")
    assert texts(page, "#text") == [closing + "</script>"]
    assert page.evaluate("[window.ran, document.images.length]") == [None, 1]
    assert page.locator("main a").count() == 0
