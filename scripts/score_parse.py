"""Scores what `specdec parse` left in a folder against the text layers, beside `specdec generate` if that is given."""

import argparse
import json
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.parsing.doctags import plain_text
from specdec.parsing.folder import PAGES_FILE
from specdec.parsing.pages import ParsedPage
from specdec.parsing.words import FEWEST_TO_COMPARE, count_words, word_f1

LOW_F1 = 0.8
BY_THE_PARSER = ("parsed", "retried", "doubtful")


def rows_of(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file][1:]


def is_low(text: str, page: ParsedPage) -> bool:
    with suppress(SpecdecError):  # malformed DocTags give no words
        return word_f1(plain_text(text), page.text_layer) < LOW_F1
    return True


def low_share(texts: list[tuple[str, ParsedPage]]) -> dict[str, float | None]:
    low = [is_low(text, page) for text, page in texts if count_words(page.text_layer).total() >= FEWEST_TO_COMPARE]
    return {"pages": len(low), "low_f1": sum(low), "share": round(sum(low) / len(low), 3) if low else None}


def score(pages: list[ParsedPage], generated: dict[str, str] | None) -> dict[str, object]:
    attempts: dict[str, Counter[str]] = defaultdict(Counter)
    for page in pages:
        for attempt in page.attempts:
            attempts[attempt["view"]][attempt["fault"] or "good"] += 1
    scores = {
        "pages": len(pages),
        "sources": Counter(page.source for page in pages),
        "retries": sum(len(page.attempts[1:]) for page in pages),
        "attempts": attempts,
        "tokens": sum(attempt["tokens"] for page in pages for attempt in page.attempts),
        "parse": low_share([(page.text, page) for page in pages if page.source in BY_THE_PARSER]),
        "first_attempts": low_share([(page.attempts[0]["text"], page) for page in pages if page.attempts]),
    }
    if generated is not None:
        scores["generate"] = low_share([(generated[page.name], page) for page in pages if page.name in generated])
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsed", type=Path, help="the out= of specdec parse")
    parser.add_argument("generated", type=Path, nargs="?", help="that of specdec generate, on the same documents")
    folders = parser.parse_args()
    pages = {row["name"]: ParsedPage(**row) for row in rows_of(folders.parsed / PAGES_FILE)}
    generated = None
    if folders.generated:
        generated = {row["name"]: row["text"] for row in rows_of(folders.generated / "generations.jsonl")}
    documents = defaultdict(list)
    for name, page in pages.items():
        documents[name.rpartition(":")[0]].append(page)
    for name, own in [*sorted(documents.items()), ("all", list(pages.values()))]:
        print(json.dumps({"document": name} | score(own, generated)))


if __name__ == "__main__":
    main()
