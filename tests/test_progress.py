import re
from io import StringIO

from rich.console import Console

from specdec import progress


def test_a_log_gets_each_count_once(monkeypatch):
    log = StringIO()
    monkeypatch.setattr(progress, "console", Console(file=log, force_terminal=False))
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", -1)
    with progress.progress_bar("Decoding", 3) as advance:
        for _ in range(3):
            advance("")
    assert re.findall(r"\d/3", log.getvalue()) == ["1/3", "2/3", "3/3"]
