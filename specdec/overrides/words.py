"""Turns the words of a command line, as people type them, into overrides that Hydra's grammar accepts."""

import json
import os
import re
from collections.abc import Callable, Container
from contextlib import suppress
from functools import cached_property
from typing import Any, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException
from omegaconf import MISSING, OmegaConf

from specdec.errors import require
from specdec.keys import FreeText, PathText
from specdec.overrides.resolvers import escaped, home
from specdec.overrides.schema import Schema

KEY = r"[A-Za-z_][\w.@/-]*"
OVERRIDE = re.compile(rf"~{KEY}|(~|\+{{0,2}}){KEY}=.*", re.DOTALL | re.ASCII)
TEXTS = (str, PathText, FreeText)
SWEEP_COMMA = r",(?!\s|[^{}]*\})"  # a comma before a space is punctuation, and one in braces is part of ${f:a,b}
BETWEEN_LISTS = r"(?<=\]), *(?=\[)"
# A sweep names its folders after the overrides, quotes and all, and a sweep that is run again must find them.
# So these keys are quoted whatever they hold, and all others only if they must be. Never add to them.
ALWAYS_QUOTED = re.compile(
    r"out|.+\.path|drafter\.code|evaluate\.held_out_from|prompt|data\.(template|split|prompt_column|response_column)"
)

QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
ITEM = re.compile(rf"\s*(?:({QUOTED})\s*(?:,|$)|((?:\\.|[^,])+))", re.DOTALL)  # of a list: in quotes, or up to a comma
# Of compare's lists: up to a comma that is in no quoted value and no brackets
ENTRY = re.compile(rf"(?:^\s*{QUOTED}|(?<=[=,])\s*{QUOTED}|\[[^\]]*\]|\{{[^}}]*\}}|[^,])+", re.DOTALL)
ESCAPE = r"""\\(u[0-9a-fA-F]{4}|[nrt\\'"])"""
BARE_ESCAPE = rf"{ESCAPE}|\\([][(){{}}:=, ])"  # outside quotes, also what Hydra lets a backslash protect
HYDRAS_RESOLVERS = ("hydra", "now", "python_version")  # which it registers only as it starts

PARSER = OverridesParser.create()


class Words:
    def __init__(self, words: list[str], schema: Schema, multirun: bool, compose: Callable[[list[str]], Any]) -> None:
        """`compose` gives the config that some overrides make, with Hydra's own part."""
        self.schema, self.multirun, self.compose = schema, multirun, compose
        self.folders = [word for word in words if schema.folder_key and is_folder(word)]
        self.words = self.joined([word for word in words if word not in self.folders])

    def overrides(self) -> list[str]:
        overrides = [self.override(word) for word in self.words]
        if self.folders:
            key = self.schema.folder_key
            twice = any(key_of(word) == key for word in self.words)
            require(not twice, f"folders are given both as words and as {key}=; use one of the two")
            overrides.insert(0, f"{key}={spelled([escaped(home(folder)) for folder in self.folders])}")
        return overrides

    def joined(self, words: list[str]) -> list[str]:
        """Puts back together a prompt that the shell split at its spaces."""
        joined: list[str] = []
        for word in words:
            if OVERRIDE.fullmatch(word):
                joined.append(word)
            else:
                require(
                    joined and self.schema.types.get(key_of(joined[-1])) == FreeText,
                    f"'{word}' is not key=value; write settings that way, in quotes if they hold spaces",
                )
                joined[-1] += f" {word}"
        return joined

    @cached_property
    def with_presets(self) -> dict[str, Any]:
        presets = (word for word in self.words if not self.schema.holds_value(key_of(word)))
        return self.compose([word for word in presets if not is_sweep(word)])

    @property
    def sweeping(self) -> bool:
        """An experiment may make a sweep without -m."""
        return self.multirun or self.with_presets["hydra"]["mode"] == "MULTIRUN"

    def override(self, word: str) -> str:
        if word.startswith("~"):
            return word
        (left, _, typed), key = word.partition("="), key_of(word)
        require(
            typed or not ALWAYS_QUOTED.fullmatch(key), f"'{word}' has no value; give one, with no space after the ="
        )
        kind = self.schema.types.get(key)
        if kind in TEXTS:
            typed = self.text(key, typed, kind)
        elif get_origin(kind) is list and get_args(kind)[0] in TEXTS:
            typed = self.texts(typed, get_args(kind)[0])
        elif (kind == list[int] and typed.isdigit()) or (kind == list[float] and re.fullmatch(r"[\d.]+", typed)):
            typed = f"[{typed}]"
        elif kind == list[Any]:
            typed = self.entries(typed)
        elif self.schema.is_open(key):
            typed = self.entry(key, typed)
            left = f"++{key}" if left == key and self.adds_entry(key, typed) else left
        require(
            not is_sweep(word := f"{left}={typed}") or self.sweeping,
            f"{word} gives several values; add -m to run once for each, or write a list as key=[a,b]",
        )
        return word

    def text(self, key: str, typed: str, kind: Any) -> str:
        always = ALWAYS_QUOTED.fullmatch(key)
        if re.fullmatch(QUOTED, typed, re.DOTALL):
            return keeping_interpolations(typed, self.schema.types)
        if not always and is_hydras_spelling(typed) and (self.sweeping or not is_sweep(f"key={typed}")):
            return typed
        choices = [typed]
        if re.fullmatch(r"(choice|range|sort|shuffle|tag)\(.*\)", typed) and not always and self.sweeping:
            return typed
        if "," in typed and self.sweeping:
            if re.fullmatch(f"{QUOTED}(,{QUOTED})+", typed, re.DOTALL):
                return keeping_interpolations(typed, self.schema.types)
            are_names = kind is str and re.fullmatch(r"[\w.:-]+(, *[\w.:-]+)+", typed)  # such as kl, cross_entropy
            choices = re.split(", *" if are_names else SWEEP_COMMA, typed)
        if key == "data.instruction":  # unlike a prompt, it may name other keys
            kind = str
        values = [None if choice == "null" else text_value(choice, kind, self.schema.types) for choice in choices]
        return typed if not always and all(map(reads_as, choices, values)) else ",".join(map(spelled, values))

    def texts(self, typed: str, kind: Any) -> str:
        is_interpolation = typed.startswith("${") and keeping_interpolations(typed, self.schema.types) == typed
        # One text needs no brackets, unless it could be a list that has lost them.
        is_readable = re.fullmatch(rf"\[.*\]|{QUOTED}|[^[,][^,]*", typed, re.DOTALL)
        if typed.lower() == "null" or is_interpolation or not is_readable:
            return typed
        choices = re.split(BETWEEN_LISTS, typed) if re.search(BETWEEN_LISTS, typed) and self.sweeping else [typed]
        values = [list_value(choice, kind, self.schema.types) for choice in choices]
        return typed if all(map(reads_as, choices, values)) else ",".join(map(spelled, values))

    def entries(self, typed: str) -> str:
        """Those of `compare`, such as [dflash2 drafter.layers=1, ngram]. Hydra's grammar has no = within an item."""
        if (override := parsed(f"key={typed}")) and (override.is_sweep_override() or typed.startswith(("[", "${"))):
            return typed
        items = ENTRY.findall(typed[1:-1]) if typed.startswith("[") and typed.endswith("]") else [typed]
        kept = (item if re.fullmatch(rf"{QUOTED}|{{.*}}", item) else spelled(item) for item in map(str.strip, items))
        return typed if typed == "null" else keeping_interpolations(f"[{','.join(kept)}]", self.schema.types)

    def entry(self, key: str, typed: str) -> str:
        """A dict's entries have no type. Each is a number, a boolean, a list or a dict if it looks like one."""
        if ALWAYS_QUOTED.fullmatch(key):
            return self.text(key, typed, PathText)
        if parsed(f"key={typed}") is None:
            with suppress(ValueError):
                return spelled(json.loads(typed))
        elif not is_sweep(f"key={typed}") or self.sweeping:
            return keeping_interpolations(typed, self.schema.types)
        return typed if key in self.schema.types else self.text(key, typed, str)

    def adds_entry(self, key: str, typed: str) -> bool:
        node = self.with_presets
        for name in key.split("."):
            if not isinstance(node, dict) or name not in node:
                return True
            node = node[name]
        return typed.startswith("{")


def key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")


def is_folder(word: str) -> bool:
    """Or a file. Those of a sweep look like overrides."""
    return not OVERRIDE.fullmatch(word) or os.path.lexists(word)


def is_sweep(word: str) -> bool:
    return (override := parsed(word)) is not None and override.is_sweep_override()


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
