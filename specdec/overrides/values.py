"""Reads texts and lists as people type them, and writes them in Hydra's grammar."""

import json
import re
from collections.abc import Container
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException
from omegaconf import MISSING, OmegaConf

from specdec.errors import require
from specdec.keys import FreeText, PathText
from specdec.overrides.resolvers import escaped, home

QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
ITEM = re.compile(rf"\s*(?:({QUOTED})\s*(?:,|$)|((?:\\.|[^,])+))", re.DOTALL)  # of a list: in quotes, or up to a comma
ESCAPE = r"""\\(u[0-9a-fA-F]{4}|[nrt\\'"])"""
BARE_ESCAPE = rf"{ESCAPE}|\\([][(){{}}:=, ])"  # outside quotes, also what Hydra lets a backslash protect
HYDRAS_RESOLVERS = ("hydra", "now", "python_version")  # which it registers only as it starts

PARSER = OverridesParser.create()


def text_value(typed: str, kind: Any, keys: Container[str]) -> str:
    require(typed != MISSING, f"{MISSING} is a config's mark for a missing value: add a space or another character.")
    if kind == FreeText:
        return escaped(typed)
    return keeping_interpolations(home(typed) if kind == PathText else typed, keys)


def list_value(typed: str, kind: Any, keys: Container[str]) -> list[str]:
    """Text without brackets is a list of one."""
    if typed.startswith("[") and typed.endswith("]"):
        items = [(quoted, bare.strip()) for quoted, bare in ITEM.findall(typed[1:-1].strip())]
    else:
        items = [(typed, "") if re.fullmatch(QUOTED, typed, re.DOTALL) else ("", typed)]
    texts = (unescaped(quoted[1:-1], ESCAPE) if quoted else unescaped(bare, BARE_ESCAPE) for quoted, bare in items)
    return [text_value(text, kind, keys) for text in texts]


def unescaped(text: str, escapes: str) -> str:
    r"""Any other backslash stays, as in \boxed."""

    def character(match: re.Match[str]) -> str:
        return json.loads(f'"{match[0]}"') if match[0][1].isalpha() else match[0][1]

    # JSON writes an emoji as two halves, which this joins.
    return re.sub(escapes, character, text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def keeping_interpolations(text: str, keys: Container[str]) -> str:
    """${seed} and ${oc.env:NAME} are interpolations. A ${ that names neither a key nor a resolver is text."""

    def kept(match: re.Match[str]) -> str:
        name, end = match.groups()
        is_resolver = end == ":" and (OmegaConf.has_resolver(name) or name in HYDRAS_RESOLVERS)
        is_key = end in ("}", "[") and (name.partition(".")[0] in keys or name.startswith((".", "hydra.")))
        return "${" if is_resolver or is_key else r"\${"

    return re.sub(r"(?<!\\)\$\{(?=\s*([\w.]*)\s*(.?))", kept, text)


def spelled(value: Any) -> str:
    match value:
        case str():
            return QuotedString(value, Quote.double).with_quotes()
        case list():
            return f"[{','.join(map(spelled, value))}]"
        case dict():
            return "{" + ",".join(f"{name}:{spelled(entry)}" for name, entry in value.items()) + "}"
    return json.dumps(value)


def parsed(word: str) -> Override | None:
    try:
        return PARSER.parse_overrides([word])[0]
    except OverrideParseException:
        return None


def is_hydras_spelling(typed: str) -> bool:
    r"""As in a\,b, run\(2\), str(2024) and NULL. In a sentence, brackets after a backslash are LaTeX's and stay."""
    escape = r"\\[,=: ]" if " " in typed else r"\\[][(){}:=,]"
    is_spelled = re.search(rf"(?<!\\){escape}", typed) or re.fullmatch(r"(?i:null)|str\(.+\)", typed)
    if not is_spelled or (override := parsed(f"key={typed}")) is None:
        return False
    return not isinstance(override.value(), list | dict)


def reads_as(typed: str, text: str | list[str] | None) -> bool:
    """Whether a key of text would get `text`, were Hydra given `typed`."""
    if (override := parsed(f"key={typed}")) is None:
        return False
    value = override.value()
    if isinstance(value, list):
        return isinstance(text, list) and [as_text(item) for item in value] == text
    return value is None if text is None else as_text(value) == text


def as_text(value: object) -> object:
    return str(value) if isinstance(value, int | float) else value
