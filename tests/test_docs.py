"""The manual: its links, its commands, its list of exports, and the keys' explanations in --help."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

import pytest

import specdec
from specdec import cli
from specdec.overrides.help import keyed
from specdec.overrides.schema import Schema

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        file = page.parent / name if name else page
        if not file.exists() or (anchor and anchor not in anchors(file)):
            broken.append(f"{page.name}: {link}")
    assert links and not broken


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_api_page_names_every_export():
    named = re.findall(r"`(?:specdec\.)?(\w+)", prose(CHECKOUT / "docs/api.md"))
    assert set(specdec.__all__) <= set(named)


def test_documented_commands_have_only_keys_and_presets_that_exist():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    lines = re.findall(r"^specdec (\w+) (.*)", text, re.MULTILINE)
    schemas = {name: Schema(name, program.folder_key) for name, program in cli.COMMANDS.items()}
    unknown = []
    for command, line in lines:
        words = shlex.split(line, comments=True)
        for key, _, values in (word.lstrip("+").partition("=") for word in words if "=" in word):
            presets = [CHECKOUT / "configs" / key / f"{value}.yaml" for value in values.split(",")]
            is_preset = presets[0].parent.is_dir() and ("--config-dir" in words or all(map(Path.exists, presets)))
            if not is_preset and not schemas[command].holds_value(key):
                unknown.append(f"specdec {command} {key}={values}")
    assert lines and not unknown


DRAFTERS = [f"run drafter={file.stem}" for file in CHECKOUT.glob("configs/drafter/*") if "options:" in file.read_text()]


@pytest.mark.parametrize("line", [*cli.COMMANDS, *sorted(DRAFTERS)])
def test_help_explains_every_key(line, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["specdec"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with suppress(SystemExit):
        cli.main([*line.split(), "--help"])
    keys = capsys.readouterr().out.partition("on a GPU:\n")[2]
    lines = {key: text for key, text in keyed(keys) if key and not key.startswith("standard.ladder.")}
    groups = {key.rpartition(".")[0] for key in lines}
    assert "out" in lines
    assert [key for key, text in lines.items() if key not in groups and "  # " not in text] == []
