import json
import sys

import pytest
from tiny_vision import save_image_target, write_pdf

from specdec import cli

pytestmark = pytest.mark.gpu


def test_retries_join_a_batch_that_runs_under_graphs(device, tmp_path, monkeypatch):
    """Threads prepare them while workers encode pages and the engine captures its graphs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    monkeypatch.setattr(sys, "argv", ["specdec"])
    write_pdf("a.pdf", [f"Page {number} " + "has many words\n" * 8 for number in range(6)])
    keys = ["sampling.max_tokens=12", "engine.max_batch=2", "data.workers=2", f"device={device}"]
    assert cli.main(["parse", "a.pdf", f"target.path={save_image_target(tmp_path / 'target')}", *keys]) == 0
    rows = [json.loads(line) for line in (tmp_path / "parsed/parse.jsonl").read_text().splitlines()[1:]]
    assert [len(row["attempts"]) for row in rows] == [4] * 6
    assert (tmp_path / "parsed/a.md").read_text().count("is from the text layer") == 6
