"""The HTML file."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from specdec.errors import require
from specdec.report import charts
from specdec.report.runs import Run
from specdec.report.settings import compare_settings
from specdec.report.views import Section
from specdec.storage.files import replacing_file, writing

ASSETS = Path(__file__).with_name("assets")
SCRIPTS = ("steps.js", "explorer.js")
SIGNATURE = b'<meta name="generator" content="specdec">'


def render(runs: Sequence[Run], sections: list[Section], outputs: dict[str, Any], notices: list[str]) -> str:
    jinja = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters["cell"] = format_cell
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = "\n".join((ASSETS / name).read_text(encoding="utf-8") for name in SCRIPTS)
    return jinja.get_template("report.html").render(
        names=[run.name for run in runs],
        sections=sections,
        settings=compare_settings(runs),
        outputs=outputs,
        notices=notices,
        charts=charts,
        style=(ASSETS / "report.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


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
