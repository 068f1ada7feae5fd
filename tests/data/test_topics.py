from collections import Counter
from random import Random

import pytest

from specdec.data.topics import DEFAULT_TOPICS, read_topics
from specdec.errors import SpecdecError

OWN = """
topics:
  sums: {weight: 3, system: About $thing, openings: ["Café: $thing cost $$$price "], endings: [" ($thing)"]}
  free: {}
words: {thing: [tea, jam], price: [2, 3]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_topics_are_drawn_by_weight_with_one_word_for_each_name(tmp_path, encoding):
    (path := tmp_path / "own.yaml").write_text(OWN, encoding, newline="\r\n")
    topics, random = read_topics(path), Random(0)
    drawn = Counter((s.system, s.opening, s.ending) for s in (topics.draw(random) for _ in range(2000)))
    assert drawn.pop(("", "", "")) == pytest.approx(500, abs=60)
    assert set(drawn) == {(f"About {t}", f"Café: {t} cost ${p}", f" ({t})") for t in ("tea", "jam") for p in (2, 3)}


def test_words_stay_as_they_were_written(tmp_path):
    words = ["1.50", "007", "12:30", "No", "2024-01-31"]
    own = "{2024: &base {openings: [Yes, 3.10], weight: 2}, other: {<<: *base, weight: 0.5, until: null}}"
    (path := tmp_path / "own.yaml").write_text(f"topics: {own}\nwords: {{n: [{', '.join(words)}]}}")
    topics = read_topics(path)
    assert topics.words == {"n": words} and list(topics.topics) == ["2024", "other"]
    other = topics.topics["other"]
    assert (other.openings, other.weight, other.until) == (["Yes", "3.10"], 0.5, None)


def test_the_shipped_topics_begin_in_many_ways():
    topics, random = read_topics(DEFAULT_TOPICS), Random(0)
    assert len({(s.system, s.opening) for s in (topics.draw(random) for _ in range(5000))}) > 3000


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "the whole file"),
        ("topics: [a, b]", "topics: Input should be a valid dictionary"),
        ("topics: {a: {opening: [Hi]}}", "topics.a.opening: Extra inputs"),
        ("topics: {a: {weight: 0}}", "topics.a.weight"),
        ("topics: {a: {openings: [It costs $5]}}", r"write \$\$"),
        ("topics: {a: {openings: [On $subject]}}", "list some under words.subject"),
        ("topics: {a: [", "line 1"),
        ("topics:\n  a: {weight: 2}\n  b: {}\n  'a': {}", "own.yaml: line 4 names a a second time"),
        ("topics: {a: {}}\nwords: {n: [1], n: [2]}", "line 2 names n a second time"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, text, fault):
    (path := tmp_path / "own.yaml").write_text(text)
    with pytest.raises(SpecdecError, match=fault):
        read_topics(path)
