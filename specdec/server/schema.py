"""The bodies of requests. A field that is not named here is refused, since it might have changed the output."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import from_json

from specdec.data.chats import without_nulls
from specdec.sampling.logprobs import MOST_ALTERNATIVES
from specdec.server.faults import ApiError
from specdec.targets.messages import with_parsed_arguments

MOST_CHOICES = 128
MOST_VALUES = 2**20  # in a body: parsing holds the GIL, and each value takes far more memory than its text
MOST_STRINGS = 2**18  # likewise, with the keys, which cost ten times what a number does
MOST_PARTS = 2**14  # in a chat: each is checked in Python, and kept as an object

# Fields that cannot change the output, by who defines them.
OPENAI_NOTES = ("user", "metadata", "store", "service_tier", "safety_identifier")
OPENAI_CACHING = ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")
VLLM_NOTES = ("request_id", "session_id", "priority", "stream_interval", "spaces_between_special_tokens")
BEAM_OPTIONS = ("length_penalty", "early_stopping")  # vLLM's; beam search itself is refused
OTHER_NOTES = ("rid", "extra_key", "cache_prompt", "id_slot", "keep_alive")  # SGLang, llama.cpp and Ollama
CACHE_MARKS = ("prompt_cache_breakpoint", "cache_control")  # OpenAI's, and Anthropic's through LiteLLM and LangChain
PART_NOTES = (*CACHE_MARKS, "uuid", "id", "index", "annotations", "extras")  # vLLM's first, then LangChain's

Idle = Mapping[str, tuple[object, ...]]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]


def listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def as_parts(content: object) -> object:
    if not isinstance(parts := listed(content), list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def as_image_url(url: object) -> object:
    return {"url": url} if isinstance(url, str) else url


def as_json(arguments: object) -> object:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


def few_parts(messages: object) -> object:
    contents = [own.get("content") for own in messages if isinstance(own, dict)] if isinstance(messages, list) else []
    if sum(len(content) for content in contents if isinstance(content, list)) > MOST_PARTS:
        raise ValueError(f"a chat may have {MOST_PARTS:,} parts in all")
    return messages


def as_prompts(prompt: object) -> object:
    is_token_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    return [prompt] if is_token_ids else listed(prompt)


def needs_grammar(param: str, fix: str) -> ApiError:
    message = f"{param} is not supported, since the server cannot constrain what the model writes: {fix}."
    return ApiError(400, message, param, "unsupported_parameter")


def unforced(choice: object) -> object:
    if choice == "required" or isinstance(choice, dict):
        raise needs_grammar("tool_choice", "give auto or none")
    return choice


def function_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A template prints a tool whole, so each keeps its keys and their order. Nulls go, as in a prompt file."""
    for index, tool in enumerate(tools):
        function = tool.get("function")
        name = function.get("name") if isinstance(function, dict) else None
        if tool.get("type") != "function" or not isinstance(name, str) or not name:
            raise ValueError(f'tools[{index}] must be as {{"type": "function", "function": {{"name": ...}}}}')
        if tool["function"].get("strict"):
            raise needs_grammar(f"tools[{index}].function.strict", "set it to false")
    return without_nulls([{key: tool[key] for key in tool if key not in CACHE_MARKS} for tool in tools])


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    ignored: ClassVar[tuple[str, ...]] = ()  # no value of theirs changes the output
    idle: ClassVar[Idle] = {}  # not supported, but for these values, which ask for nothing
    renamed: ClassVar[Mapping[str, str]] = {}  # other servers' names for our fields

    @model_validator(mode="before")
    @classmethod
    def without_idle_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kept = {
            cls.renamed.get(key, key): value
            for key, value in given.items()
            if value is not None and key not in cls.ignored and value not in cls.idle.get(key, ())
        }
        unknown = next((key for key in kept if key not in cls.model_fields), None)
        return kept if unknown is None else {unknown: kept[unknown]}  # one is enough to refuse, and may be the cause


class ImageUrl(Fields):
    ignored = ("format",)  # LiteLLM's; the file itself says
    idle = {"detail": ("auto", "high", "original")}  # "low" asks for a smaller image than the model's own

    url: str


class Part(Fields):
    ignored = PART_NOTES

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(as_image_url)] = None

    @model_validator(mode="after")
    def holds_its_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of type {self.type} must hold {self.type} and nothing else")
        return self


class Function(Fields):
    ignored = ("parsed_arguments",)  # what OpenAI's client adds to a reply

    name: str = Field(min_length=1)
    arguments: Annotated[str, BeforeValidator(as_json)] = "{}"


class ToolCall(Fields):
    ignored = (*CACHE_MARKS, "index", "provider_specific_fields")

    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Fields):
    ignored = (*CACHE_MARKS, "annotations", "id", "parsed", "provider_specific_fields")  # a reply that is sent back
    idle: ClassVar[Idle] = {"tool_calls": ([],), "refusal": ("",), "images": ([],), "thinking_blocks": ([],)}
    renamed: ClassVar[Mapping[str, str]] = {"reasoning": "reasoning_content"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], Field(max_length=1024, fail_fast=True), BeforeValidator(as_parts)]
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=1024, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def with_content(cls, given: object) -> object:
        """Beside calls or reasoning, there need be none."""
        if isinstance(given, dict) and given.get("content") is None:
            may_lack = any(given.get(key) for key in ("tool_calls", "reasoning_content", "reasoning"))
            return given | {"content": []} if may_lack else given
        return given

    @model_validator(mode="after")
    def calls_as_assistant(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant's messages may have tool_calls")
        return self

    def beside_content(self) -> dict[str, Any]:
        """With objects for the calls' arguments."""
        others = self.model_dump(exclude={"role", "content"}, exclude_none=True)
        if self.tool_calls:
            others["tool_calls"] = [with_parsed_arguments(call) for call in others["tool_calls"]]
        return others


class TextPart(Fields):
    ignored = PART_NOTES

    type: Literal["text"]
    text: str


class Prediction(Fields):
    ignored = CACHE_MARKS

    type: Literal["content"]
    content: Annotated[list[TextPart], Field(max_length=1024, fail_fast=True), BeforeValidator(as_parts)]


def if_readable(prediction: object, read: Callable[[object], Prediction | None]) -> Prediction | None:
    """No prediction can change the output, so none is a reason to refuse a request."""
    try:
        return read(prediction)
    except ValidationError:
        return None


class StreamOptions(Fields):
    ignored = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class Body(Fields):
    ignored: ClassVar[tuple[str, ...]] = (
        OPENAI_NOTES + OPENAI_CACHING + VLLM_NOTES + BEAM_OPTIONS + OTHER_NOTES + CACHE_MARKS
    )
    idle: ClassVar[Idle] = {
        **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
        **dict.fromkeys(("logit_bias", "extra_body", "vllm_xargs"), ({},)),
        "best_of": (1,),
        "min_tokens": (0,),
        "bad_words": ([],),
        "response_format": ({"type": "text"},),
    }

    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**63)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)  # so that no logit overflows
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Stop], Field(max_length=4), BeforeValidator(listed)] = []
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=256)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_meta_info: bool = False
    cache_salt: Any = Field(None, exclude=True)  # vLLM's; of any type, since it cannot change the output

    @property
    def outputs(self) -> int:
        return self.n

    @property
    def image_urls(self) -> list[str]:
        return []

    @classmethod
    def parse(cls, content: bytes) -> Self:
        if sum(map(content.count, (b",", b"[", b"{"))) > MOST_VALUES:
            raise ApiError(413, f"The body has over {MOST_VALUES:,} commas and brackets: send less at once.")
        if content.count(b'"') - content.count(rb"\"") > 2 * MOST_STRINGS:
            raise ApiError(413, f"The body has over {MOST_STRINGS:,} strings: send less at once.")
        try:
            given = from_json(content, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise explained(error) from None


class ChatBody(Body):
    idle: ClassVar[Idle] = {
        **Body.idle,
        **dict.fromkeys(("functions", "documents"), ([],)),
        **dict.fromkeys(("add_generation_prompt", "include_reasoning"), (True,)),
        **dict.fromkeys(("continue_final_message", "add_special_tokens"), (False,)),
        **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=4096, fail_fast=True), BeforeValidator(few_parts)]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_ALTERNATIVES)
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=64)
    prediction: Annotated[Prediction | None, WrapValidator(if_readable)] = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=1024, fail_fast=True), AfterValidator(function_tools)] = []
    tool_choice: Annotated[Literal["auto", "none"], BeforeValidator(unforced)] = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True  # SGLang's name

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        """The one way to keep a model from calling a tool is not to show it."""
        return self.tools if self.tool_choice == "auto" else []

    @property
    def image_urls(self) -> list[str]:
        return [part.image_url.url for message in self.messages for part in message.content if part.image_url]


class TextBody(Body):
    ignored = (*Body.ignored, "prediction", "parallel_tool_calls")
    idle: ClassVar[Idle] = {**Body.idle, "suffix": ("",), "add_special_tokens": (True,)}

    prompt: Annotated[list[str | TokenIds], Field(min_length=1, max_length=MOST_CHOICES), BeforeValidator(as_prompts)]
    max_tokens: int = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)

    @property
    def outputs(self) -> int:
        return self.n * len(self.prompt)


def explained(error: ValidationError) -> ApiError:
    faults = error.errors(include_input=False, include_url=False)
    fault = next((fault for fault in faults if fault["type"] == "extra_forbidden"), faults[0])
    if fault["loc"][0] == "prompt" and len(fault["loc"]) > 1:  # pydantic would name each member of the union
        return ApiError(400, "prompt must be a string, a list of token ids, or a list of either.", "prompt")
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in fault["loc"])[1:]
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported: leave it out.", param, "unsupported_parameter")
    if fault["type"] == "missing":
        return ApiError(400, f"{param} is missing: give it.", param, "missing_required_parameter")
    return ApiError(400, f"{param} is not valid: {fault['msg']}.", param, "invalid_value")
