"""Every test here runs once for each release that record.py has recorded."""

import shutil
import sys
from functools import cache
from pathlib import Path

import pytest
import yaml

from specdec import cli

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.yaml"))


@cache
def read(path):
    return yaml.safe_load(path.read_text())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """The release's folder. The test runs in a copy of its files."""
    monkeypatch.chdir(shutil.copytree(request.param / "files", tmp_path / "files"))
    return request.param


@pytest.fixture
def surface(release):
    return read(release / "surface.yaml")


@pytest.fixture
def values(release):
    return read(release / "values.yaml")


@pytest.fixture
def specdec(monkeypatch, capsys):
    """Runs a command that must succeed, and gives all that it printed."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["specdec", *arguments])
        try:
            status = cli.main()
        except SystemExit as stop:
            status = stop.code
        printed = "".join(capsys.readouterr())
        assert status == 0, printed
        return printed

    return call
