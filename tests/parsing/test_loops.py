from collections import Counter
from random import Random

import pytest

from specdec.parsing.loops import loop_start
from specdec.parsing.words import count_words, word_f1

SENTENCE = "The package must be uploaded to the unstable archive first. "
INTRO = "Maintainers sign every release with their own key, and a daemon checks that signature before anything "
INTRO += "else happens on our build machines. "
NO_LAYER = Counter()


def element(text, top=10, tag="text"):
    return f"<{tag}><loc_50><loc_{top}><loc_450><loc_{top + 8}>{text}</{tag}>\n"


def contents(line):
    return "".join(line(f"{number}.1 Introduction {'. ' * 90}{3 * number}", number) for number in range(1, 46))


ROW = ["not applicable to this kind of package", "same as above", "0"]
CITED = "In Proceedings of the IEEE Conference on Computer Vision and Pattern Recognition."
FINE = {
    "contents as text": contents(lambda line, number: element(line, 10 * number)),
    "contents as a table": "<otsl>" + contents(lambda line, _: f"<fcel>{line}<nl>") + "</otsl>",
    "contents in Markdown": contents(lambda line, _: f"{line}\n"),
    "a table": element(("<fcel>" + "<fcel>".join(ROW) + "<nl>") * 60, tag="otsl"),
    "a table that is being written": "<otsl>" + ("<fcel>" + "<fcel>".join(ROW) + "<nl>") * 60,
    "an empty form": element(("<ecel>" * 20 + "<nl>") * 50, tag="otsl"),
    "a table in Markdown": f"| {' | '.join(ROW)} |\n" * 60,
    "a table in HTML": '<table border="1">' + f"<tr><td>{'</td><td>'.join(ROW)}</td></tr>\n" * 60 + "</table>",
    "a matrix": element("0 0 0 0 0 0 0 0 0 0\n" * 10, tag="code"),
    "a formula": element(r"\frac { \partial f } { \partial x } + " * 30, tag="formula"),
    "references": "".join(f"[{number}] {'A. Name, ' * (number % 3)}{CITED}\n" for number in range(20)),
    "a refrain": SENTENCE * 3,
    "nothing": "",
}
LOOPS = {
    "sentences": (INTRO + SENTENCE, SENTENCE * 4),
    "a short sentence": (INTRO + "It is so. ", "It is so. " * 12),
    "paragraphs": (element(SENTENCE) + element("", 20)[:-8], SENTENCE + "</text>" + element(SENTENCE, 30) * 3),
    "Chinese": ("软件包必须首先上传到不稳定版本的仓库。", "软件包必须首先上传到不稳定版本的仓库。" * 8),
    "one word": (INTRO + "the ", "the " * 130),
    "one box": (element("", tag="picture"), element("", tag="picture") * 3),
    "dots": (INTRO.strip(". ") + ". ", ". " * 600),
    "rows": ("<otsl><fcel>a<fcel>b<nl>", "<fcel>a<fcel>b<nl>" * 130),
    "cells": ("<otsl><fcel>a<ecel>", "<ecel>" * 200),
}


@pytest.mark.parametrize("text", FINE.values(), ids=FINE)
def test_a_page_that_repeats_itself_is_no_loop(text):
    for end in [*Random(0).choices(range(len(text) + 1), k=5), len(text)]:
        assert loop_start(text[:end], count_words(text)) is None
        assert loop_start(text[:end], NO_LAYER) is None


@pytest.mark.parametrize(("good", "junk"), LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize("has_layer", [False, True])
def test_a_loop_is_found_where_it_starts(good, junk, has_layer):
    start = loop_start(good + junk, count_words(INTRO + good) if has_layer else NO_LAYER)
    assert start == pytest.approx(len(good), abs=len("<ecel>"))


def test_the_text_layer_says_how_often_a_sentence_is_on_the_page():
    on_page = count_words(INTRO + SENTENCE * 6)
    assert loop_start(SENTENCE * 6, on_page) is None
    assert loop_start(SENTENCE.replace("unstable", "unstab1e") * 6, on_page) is None
    assert loop_start(SENTENCE * 10, on_page) is not None
    numbered = "".join(f"{number}. {SENTENCE}" for number in range(6))
    assert loop_start(numbered, on_page) is None
    assert loop_start(numbered, count_words(INTRO + SENTENCE)) is not None


def test_word_f1_leaves_out_markup_case_and_order():
    assert word_f1(element(r"Final \alpha word"), "word, ﬁnal") == 1
    assert word_f1("a a b c", "a d") == pytest.approx(2 * 0.25 * 0.5 / 0.75)
    assert word_f1("\ufe97\ufed8\ufeae\ufbfe\ufeae", "\u0631\u064a\u0631\u0642\u062a") == 1  # as parsed, and backwards
    assert word_f1("", "") == 0


def test_chinese_and_japanese_are_compared_by_pairs_of_characters():
    assert word_f1("\u2f47本語の文\n書は ＰＤＦ です・・・・・・", "日本語の文書はPDFです") == 1
    assert word_f1("ここではそのことについてはなしています", "いまはそこにいてのってしまとなはです") < 0.3
    assert word_f1("软件包必须首先上传", "软件包必需首先上传") == pytest.approx(7 / 9)


def test_wide_letters_are_found_in_the_text_layer():
    page = (
        "Ｔｈｅ ｐａｃｋａｇｅ ｍｕｓｔ ｂｅ ｕｐｌｏａｄｅｄ ｔｏ ｔｈｅ ｕｎｓｔａｂｌｅ ａｒｃｈｉｖｅ ｆｉｒｓｔ．"
        * 6
    )
    assert loop_start(page, count_words(page)) is None
