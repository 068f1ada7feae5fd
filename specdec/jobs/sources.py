"""From the `data` keys to their sources, and from a source to its samples."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from specdec.data.bad_rows import BadRows
from specdec.data.columns import Columns
from specdec.data.reading import DEFAULT_PROMPTS, read_samples
from specdec.data.samples import REASONING_FIELDS, Sample
from specdec.errors import SpecdecError, require
from specdec.jobs.settings import DataSettings
from specdec.keys import defaults, programs_root
from specdec.targets.chat_template import QUESTION, ChatTemplate
from specdec.targets.frontend import Frontend
from specdec.targets.messages import Chat

TEXT_KEYS = ("path", "subset", "split", "prompt_column", "response_column", "template")


def read_source(
    data: DataSettings, frontend: Frontend, bad_rows: BadRows, page_edge: int | None = None
) -> list[Sample]:
    """Those of a file, a folder or a data set."""
    columns = Columns(data.prompt_column, data.response_column, data.template, data.chat_template_kwargs)
    if (template := frontend.template) is not None:
        names = set(re.findall(r"\w+", " ".join(template.sources.values())))
        if len(template.sources) > 1:  # these choose among the templates
            names |= {"tools", "chat_template"}
        columns = replace(columns, takes_parts=template.takes_parts, reads=names.__contains__)
        columns = replace(columns, keeps_old_reasoning=keeps_old_reasoning(template))
    path = data.path or DEFAULT_PROMPTS
    return read_samples(path, data.instruction, columns, data.subset, data.split, bad_rows, page_edge)


@contextmanager
def with_own_keys(name: str) -> Iterator[None]:
    """A fault in a source of a mix must not advise data.path=, which is refused beside one."""
    try:
        yield
    except SpecdecError as error:
        keys = rf"(?<![\w/.])data\.(?=({'|'.join(TEXT_KEYS)})\b)"
        raise SpecdecError(re.sub(keys, lambda _: f"data.mix.{name}.", str(error)) if name else str(error)) from None


def keeps_old_reasoning(template: ChatTemplate) -> bool:
    answer = {"role": "assistant", "content": "!"} | dict.fromkeys(REASONING_FIELDS, "OLDTHOUGHT")
    chat = Chat([QUESTION, answer, QUESTION])
    try:
        return "OLDTHOUGHT" in template.render(chat.messages, chat)
    except SpecdecError:  # it takes no such chat, and a row that is one will be told so
        return True


def presets() -> list[str]:
    return sorted(path.stem for path in (programs_root() / "configs" / "data").glob("*.yaml"))


def source_settings(data: DataSettings, name: str, keys: dict[str, Any]) -> DataSettings:
    """`data` with one source in place of its own: the preset `name`, if there is one, with `keys` over it."""
    given = (defaults(f"data/{name}") if name in presets() else {}) | keys
    texts: dict[str, Any] = {key: None if given.get(key) is None else str(given[key]) for key in TEXT_KEYS}
    return replace(data, **texts, self_made=given.get("self_made", False), mix={})


def is_self_made(data: DataSettings) -> bool:
    """Whether the target writes some or all of the prompts."""
    return data.self_made or "self" in data.mix


def sources_of(data: DataSettings) -> dict[str, DataSettings]:
    """By their names in data.mix. A source that stands alone has no name."""
    sources = {name: mixed_source(data, name, keys) for name, keys in entries(data).items()} or {"": data}
    for name, source in sources.items():
        prefix = f"data.mix.{name}" if name else "data"
        for key in set(TEXT_KEYS) - {"template"} if source.self_made else ():
            require(getattr(source, key) is None, f"The target writes these prompts itself: unset {prefix}.{key}.")
    for key in () if is_self_made(data) else ("self_prompts", "topics"):
        require(getattr(data, key) is None, f"data.{key} is for prompts that the target writes: add data=self.")
    return sources


def mixed_source(data: DataSettings, name: str, keys: dict[str, Any]) -> DataSettings:
    for key in (*TEXT_KEYS, "self_made"):
        advice = "name every source there, as in data.mix.self={} or data.mix.mine.path=prompts.jsonl"
        require(not getattr(data, key), f"data.{key} is set beside data.mix: {advice}.")
    for key, value in keys.items():
        require(key in (*TEXT_KEYS, "weight"), f"data.mix.{name}.{key} is unknown: use weight, {', '.join(TEXT_KEYS)}.")
        require(not isinstance(value, list | dict), f"data.mix.{name}.{key} is {value}: give one value, or quote it.")
    fault = f"data.mix.{name} has no path: give one, or call it by a preset's name ({', '.join(presets())})."
    require(name in presets() or keys.get("path"), fault)
    return source_settings(data, name, keys)


def entries(data: DataSettings) -> dict[str, dict[str, Any]]:
    for name, keys in data.mix.items():
        advice = f"give its keys, as in data.mix.{name}.weight=2 or data.mix.{name}.path=prompts.jsonl"
        require(isinstance(keys, dict | None), f"data.mix.{name} is {keys!r}: {advice}.")
    return {str(name): keys or {} for name, keys in data.mix.items()}


def weights_of(data: DataSettings) -> dict[str, float] | None:
    """None where no source has one."""
    weights: dict[str, Any] = {name: keys.get("weight") for name, keys in entries(data).items()}
    if all(weight is None for weight in weights.values()):
        return None
    for name, weight in weights.items():
        require(weight is not None, f"data.mix.{name} has no weight: give one to every source, or to none.")
        is_positive = type(weight) in (int, float) and 0 < weight < math.inf
        require(is_positive, f"data.mix.{name}.weight is {weight!r}: give a number above 0.")
    return weights
