"""The HTML file."""

import base64
import gzip
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from specdec.errors import SpecdecError, require
from specdec.report.runs import Run
from specdec.report.settings import compare_settings
from specdec.report.styles import MARKERS, assign_styles
from specdec.report.views import Section
from specdec.storage.files import replacing_file, writing

ASSETS = Path(__file__).with_name("assets")
SCRIPTS = ("view.js", "runs.js", "tables.js", "plots.js")
EXPLORER_SCRIPTS = ("steps.js", "explorer.js")
KEY_DOT = re.compile(r"(?<=\.)(?=[a-z])")  # where a line may break: in sampling.top_p, and not in 0.9
SIGNATURE = b'<meta name="generator" content="specdec">'


def render(
    title: str, runs: Sequence[Run], sections: list[Section], outputs: dict[str, Any], notices: list[str]
) -> str:
    # A comparison's drafter may have no run of its own name.
    drafters = {name: name for section in sections if section.title == "Comparison" for name in section.runs}
    styles = assign_styles(drafters | {run.name: run.family or run.name for run in runs})
    plots = {f"{own.key}-plot{n}": asdict(plot) for own in sections for n, plot in enumerate(own.plots, 1)}
    scripts = SCRIPTS + EXPLORER_SCRIPTS if outputs["runs"] else SCRIPTS
    script = "\n".join((ASSETS / name).read_text(encoding="utf-8") for name in scripts) + "\nopenView();\n"
    library, library_hash = packed_plotly() if plots else ("", "")
    return template().render(
        title=title,
        styles=styles,
        markers=MARKERS,
        names=[run.name for run in runs],
        sections=sections,
        settings=compare_settings(runs),
        data=outputs | {"plots": plots, "styles": {name: asdict(style) for name, style in styles.items()}},
        notices=notices,
        style=(ASSETS / "report.css").read_text(encoding="utf-8"),
        script=script,
        library=library,
        hashes=f"{script_hash(script)} {library_hash}",
    )


@cache
def template() -> Template:
    jinja = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {"cell": format_cell, "parts": KEY_DOT.split}
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return jinja.get_template("report.html")


@cache
def packed_plotly() -> tuple[str, str]:
    """plotly.js, gzipped and in base64, which makes 1.9 MB of 4.7; and its hash."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise SpecdecError("The report's plots need plotly: pip install plotly, then run specdec report.") from None
    script = get_plotlyjs()
    return base64.encodebytes(gzip.compress(script.encode(), 6, mtime=0)).decode(), script_hash(script)


def script_hash(script: str) -> str:
    """The page's policy lets no other script run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def format_cell(value: Any, style: str = "") -> str:
    """`style` is a format, or a template around one."""
    if value is None or isinstance(value, str):
        return "\u2013" if value is None else value
    if isinstance(value, bool) or not isinstance(value, int | float):
        return json.dumps(value, ensure_ascii=False)
    style = style or ("," if isinstance(value, int) else ",.2f" if abs(value) >= 1 else ".3g")
    return style.format(value) if "{" in style else format(value, style)


def save(path: Path, html: str) -> None:
    with writing(path):
        ours = not path.exists() or SIGNATURE in path.read_bytes()[:1000]
        require(ours, f"{path} was not written by specdec: move it away, or choose another out=.")
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing_file(path) as partial:
        partial.write_text(html, encoding="utf-8", errors="replace")
