"""Where the user says that a row's prompt and response are, and what goes with every prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from specdec.data.given_responses import RESPONSE_FIELDS, response_from_row, response_from_value, with_reasoning
from specdec.data.rows import CHAT_FIELDS, PROMPT_FIELDS, RowPrompt, prompt_from_row
from specdec.data.samples import NO_EXTRAS, REASONING_FIELDS, Response, extras_of, id_of, without_reasoning
from specdec.data.template import Template, roots_of
from specdec.data.values import field_name, filled_fields, from_json, look_up, require_unicode
from specdec.errors import require


@dataclass(frozen=True)
class Columns:
    prompt: str | None = None
    response: str | None = None
    template: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template, where a row has none of that name
    takes_parts: Callable[[str], bool] = lambda _: False  # whether the chat template reads a role's content as a list
    reads: Callable[[str], bool] = lambda _: True  # whether the chat template reads a variable or a message's key
    keeps_old_reasoning: bool = True  # whether the chat template prints that from before the last user message
    template_names: tuple[str, ...] | None = None  # those that stand for fields, once the rows have been seen

    @cached_property
    def parsed(self) -> Template | None:
        if self.template is None:
            return None
        names = self.template_names
        return Template.parse(self.template) if names is None else Template(self.template, names)

    @property
    def header_names(self) -> tuple[str, ...]:
        """Those by which a table's header is recognised."""
        if self.parsed is not None and not self.parsed.has_prompt:
            return tuple(sorted(self.parsed.fields))
        return PROMPT_FIELDS if self.prompt is None else roots_of(self.prompt)

    def fitted(self, rows: Sequence[object]) -> Self:
        responses = RESPONSE_FIELDS if self.response is None else roots_of(self.response)
        return replace(self, template_names=self.parsed.fitted(rows, responses).names if self.parsed else None)

    @cached_property
    def bare(self) -> Self:
        """Without the template's own words, so that rewording it leaves each prompt in its held-out group."""
        return replace(self, template=self.parsed.bare_text if self.parsed else None)

    def request_in(self, row: object) -> object:
        """A line of OpenAI's batch files has it under `body`."""
        if self.prompt is not None or not isinstance(row, dict) or "custom_id" not in row:
            return row
        is_request = isinstance(row.get("body"), dict) and not filled_fields(row).keys() & PROMPT_FIELDS
        return row["body"] if is_request else row

    def prompt_of(self, row: object) -> RowPrompt:
        prompt = prompt_from_row(self._with_one_prompt(row)) if self.template is None else self._in_template(row)
        if not isinstance(prompt.turns[0], int):
            prompt.variables = self.variables | prompt.variables
        prompt.used.update(*(roots_of(column) for column in (self.prompt, self.response) if column))
        require_unicode([prompt.turns, prompt.tools, prompt.variables], "prompt")
        return prompt

    def response_of(self, row: object) -> Response | None:
        if self.response is None:
            response = response_from_row(self._with_one_prompt(row))
        else:
            response = response_from_value(look_up(row, self.response, "data.response_column"))
        require_unicode(response := with_reasoning(response, row), "response")
        return response

    def id_of(self, turns: list[Any], prompt: RowPrompt) -> str:
        """What the chat template never reads changes no token, so responses that were stored without it still fit."""
        variables = {name: value for name, value in prompt.variables.items() if self.reads(name)}
        extras = extras_of(prompt.tools if self.reads("tools") else [], variables)
        if isinstance(turns[0], int) or not any(map(self.reads, REASONING_FIELDS)):
            turns = without_reasoning(turns)
        elif not self.keeps_old_reasoning and extras == NO_EXTRAS:  # a variable or a tool may make it keep that
            end = 1 + max(at for at, turn in enumerate(turns) if turn["role"] == "user")
            turns = without_reasoning(turns[:end]) + turns[end:]
        return id_of(turns, extras)

    def _in_template(self, row: object) -> RowPrompt:
        template, rest = self.parsed, self._with_one_prompt(row)
        assert template is not None
        if isinstance(rest, dict):
            # What the template places is not also joined to the prompt, unless it is the prompt.
            others = {key: value for key, value in rest.items() if field_name(key) not in template.fields}
            if not template.has_prompt:
                rest = _without(others, PROMPT_FIELDS) | {"prompt": template.fill(row)}
            elif filled_fields(others).keys() & PROMPT_FIELDS:
                rest = others
        prompt = prompt_from_row(rest)
        prompt.used |= template.fields
        last = next((turn for turn in prompt.turns[::-1] if isinstance(turn, dict) and turn["role"] == "user"), {})
        require(isinstance(last.get("content"), str), "data.template needs a prompt of text; set it to null")
        last["content"] = template.fill(row, last["content"])
        return prompt

    def _with_one_prompt(self, row: object) -> object:
        if self.prompt is None:
            return row
        value, name = look_up(row, self.prompt, "data.prompt_column"), field_name(self.prompt)
        assert isinstance(row, dict)
        others = _without(row, (*PROMPT_FIELDS, name))
        if name not in map(field_name, row):  # the tools of request.messages are request.tools
            holder, _, inner = self.prompt.rpartition(".")
            beside = filled_fields(from_json(look_up(row, holder, "data.prompt_column")))
            beside = {key: beside[key] for key in CHAT_FIELDS if key in beside and key != field_name(inner)}
            others = _without(others, tuple(beside)) | beside
        return others | {name if name in PROMPT_FIELDS else "prompt": value}


def _without(row: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if field_name(key) not in names}
