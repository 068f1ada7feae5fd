"""From a request's bytes to what the engine is asked. All of a client's input is checked here, off the event loop."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any

from PIL.Image import Image

from specdec.engine.text import TextStream
from specdec.errors import SpecdecError, require
from specdec.sampling.params import SamplingParams
from specdec.server.escaping import BREAK, Escaper
from specdec.server.faults import ApiError
from specdec.server.parsing import Plan, ResponseFormat
from specdec.server.schema import MOST_CHOICES, Body, ChatBody, Message, TextBody
from specdec.server.settings import ServerSettings
from specdec.targets.frontend import EncodedPrompt, Frontend
from specdec.targets.messages import Chat

CONTROLS = {"temperature", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
CONTROLS |= {"seed", "stop_token_ids", "ignore_eos", "skip_special_tokens"}
SMALLEST_TOP_P = 1e-30  # OpenAI takes 0, which leaves the likeliest token
TOO_LONG = "context_length_exceeded"
# What Docling's presets for vLLM and Ollama ask for. A model that writes DocTags answers to these too, so that a
# copy, a fine-tune or a quantized one needs no change in Docling but the URL.
DOCLING_NAMES = ("ibm-granite/granite-docling-258M", "ibm/granite-docling:258m")


@dataclass
class Order:
    body: Body
    prompts: list[EncodedPrompt]
    params: list[list[SamplingParams]]  # by prompt, then by choice
    streams: list[TextStream]  # by prompt, for each of its choices to copy
    logprobs: int | None  # how many alternatives
    plan: Plan | None = None  # for a chat whose reply may hold reasoning or tool calls
    variables: dict[str, object] = field(default_factory=dict)  # those that the chat template was given


class Intake:
    def __init__(self, frontend: Frontend, settings: ServerSettings, context: int, places: int) -> None:
        self.frontend, self.settings, self.context = frontend, settings, context
        self.most_choices = min(MOST_CHOICES, places)
        tokenizer = frontend.tokenizer
        self.template = str(tokenizer.chat_template or "")
        self.escape = Escaper(frontend, self.template)
        self.format = ResponseFormat(frontend, self.template)
        vocabulary = tokenizer.get_vocab()
        self.most_characters = context * max(map(len, vocabulary))
        self.names = (None, settings.model_name, *(DOCLING_NAMES if "<doctag>" in vocabulary else ()))
        # These would be read by transformers, or hide what it gives the template. One of them is the template's code.
        self.reserved = {"self", "messages", "conversations", *tokenizer.special_tokens_map}
        self.reserved.update(inspect.signature(tokenizer.apply_chat_template).parameters)

    def read(self, kind: type[Body], content: bytes) -> Body:
        """With every check that needs no tokenizer and no image."""
        body, defaults = kind.parse(content), self.frontend.generation.defaults
        body = body.model_copy(update={name: defaults[name] for name in defaults.keys() - body.model_fields_set})
        self.check_model(body.model)
        if body.outputs > self.most_choices:
            message = f"n times the number of prompts is {body.outputs}: ask for at most {self.most_choices}."
            raise ApiError(400, message, "n")
        if max(body.stop_token_ids, default=0) >= (size := self.frontend.config.vocab_size):
            raise ApiError(400, f"stop_token_ids must lie in the vocabulary, 0 to {size - 1}.", "stop_token_ids")
        if isinstance(body, ChatBody):
            self.check_chat(body)
        return body

    def check_chat(self, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: set that to true.", "top_logprobs")
        with blaming("chat_template_kwargs"):
            variables = self.variables(body.chat_template_kwargs)
        texts = [part.text for message in body.messages for part in message.content]
        for message in body.messages:
            texts += [message.name, message.reasoning_content, message.tool_call_id]
            for call in message.tool_calls or ():
                texts += [call.id, call.function.name, call.function.arguments]
        texts += [json.dumps(tool, ensure_ascii=False) for tool in body.offered_tools]
        self.check_tools(body)
        self.check_characters(sum(len(text) for text in [*texts, *variables.values()] if isinstance(text, str)))
        urls, most = body.image_urls, self.settings.max_images
        with blaming("messages"):
            require(self.frontend.processor or not urls, f"{self.settings.model_name} reads no images: send text only.")
            require(len(urls) <= most, f"The request has {len(urls)} images, and the limit is {most}: send fewer.")
            require(
                all(url[:5].lower() == "data:" for url in urls),  # the library would take any other for a path
                "An image must be a data URL, such as data:image/png;base64,...: no URL is fetched and no path opened.",
            )

    def check_tools(self, body: ChatBody) -> None:
        """A template leaves out what it does not know, without a word."""
        name, offered = self.settings.model_name, body.offered_tools
        with blaming("tools"):
            require("tools" in self.template or not offered, f"The chat template of {name} takes no tools: send none.")
            require(
                self.format.has_calls or not offered,
                f"The tool calls of {name} cannot be read: send no tools, or give its tokenizer a response_template.",
            )
        with blaming("messages"):
            has_turns = any(message.tool_calls or message.role == "tool" for message in body.messages)
            fault = f"The chat template of {name} takes no tool calls or results: send them as text."
            require("tool_calls" in self.template or not has_turns, fault)

    def encode(self, body: Body, images: Iterator[Image]) -> Order:
        if isinstance(body, ChatBody):
            return self.chat(body, images)
        assert isinstance(body, TextBody)
        return self.text(body)

    def chat(self, body: ChatBody, images: Iterator[Image]) -> Order:
        with blaming("messages"):
            variables = self.variables(body.chat_template_kwargs)
            tools, escaped = self.escape.within([body.offered_tools, variables])
            messages = [self.for_template(message, images) for message in body.messages]
            prompt = self.frontend.encode(Chat(messages, tools or None, escaped))
        if body.prediction is not None:
            expected = "".join(part.text for part in body.prediction.content)
            prompt.hint = self.frontend.encode_hint(expected[: self.most_characters])[: self.context]
        max_tokens = body.max_completion_tokens or body.max_tokens
        plan = self.format.plan(prompt, body.offered_tools, body.parallel_tool_calls, body.separate_reasoning)
        order = self.order(body, [prompt], max_tokens, body.top_logprobs if body.logprobs else None, "messages", plan)
        return replace(order, variables=variables)

    def text(self, body: TextBody) -> Order:
        prompts = []
        for prompt in body.prompt:
            self.check_characters(len(prompt), "prompt")
            with blaming("prompt"):
                prompts.append(self.frontend.encode(prompt))
            self.max_tokens_for(prompts[-1], body.max_tokens, "prompt")  # before time is spent on the rest
        return self.order(body, prompts, body.max_tokens, body.logprobs, "prompt")

    def check_model(self, name: str | None) -> None:
        if name not in self.names:
            message = f"The model {name!r:.200} is not served here: ask for {self.settings.model_name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def check_characters(self, count: int, param: str = "messages") -> None:
        """Refuses what no tokenizer could fit, without the seconds that tokenizing it would take."""
        if count > self.most_characters:
            message = f"A prompt of {count:,} characters cannot fit the context of {self.context} tokens: shorten it."
            raise ApiError(400, message, param, TOO_LONG)

    def max_tokens_for(self, prompt: EncodedPrompt, max_tokens: int | None, param: str) -> int:
        """`max_tokens` is a cap, so one that does not fit is lowered."""
        if (room := self.context - len(prompt.token_ids)) < 1:
            message = f"The context is {self.context} tokens, but the prompt has {len(prompt.token_ids)}: shorten it."
            raise ApiError(400, message, param, TOO_LONG)
        return min(max_tokens or room, room)

    def order(
        self,
        body: Body,
        prompts: list[EncodedPrompt],
        max_tokens: int | None,
        logprobs: int | None,
        param: str,
        plan: Plan | None = None,
    ) -> Order:
        # Stop strings are found by the streams here, so the engine gets none, not even the checkpoint's own.
        shared = SamplingParams(top_p=max(body.top_p, SMALLEST_TOP_P), stop=[], **body.model_dump(include=CONTROLS))
        sized = [replace(shared, max_tokens=self.max_tokens_for(prompt, max_tokens, param)) for prompt in prompts]
        params = [[first.for_request(index) for index in range(body.n)] for first in sized]
        kept = plan.printed if plan else frozenset()
        streams = [TextStream(self.frontend, body.stop, prompt, body.skip_special_tokens, kept) for prompt in prompts]
        if body.cache_salt is not None:
            salt = sha256(ascii(body.cache_salt).encode()).hexdigest()  # it may be as long as a body
            prompts = [replace(prompt, cache_salt=salt) for prompt in prompts]
        return Order(body, prompts, params, streams, logprobs, plan)

    def variables(self, given: dict[str, Any]) -> dict[str, object]:
        for name, value in given.items():
            require(name not in self.reserved, f"chat_template_kwargs may not set {name}: leave it out.")
            plain = isinstance(value, str | int | float | None)
            require(plain, f"chat_template_kwargs.{name:.80} must be a string, a number, true, false or null.")
        return {name: value for name, value in given.items() if name in self.template}

    def for_template(self, message: Message, images: Iterator[Image]) -> dict[str, Any]:
        role = "system" if message.role == "developer" else message.role
        joins = self.frontend.template is not None and self.frontend.template.takes_parts(role)
        parts: list[dict[str, Any]] = []
        for part in message.content:
            if part.text is None:
                parts.append({"type": "image", "image": next(images)})
            else:  # a template may join two texts, each with half of a control token
                joint = BREAK if parts and "text" in parts[-1] and joins else ""
                parts.append({"type": "text", "text": joint + self.escape(part.text)})
        # The arguments are parsed first, or a JSON escape would hide a control token.
        others = self.escape.within(message.beside_content())
        content = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
        return {"role": role, "content": None if message.tool_calls and not parts else content} | others


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except SpecdecError as error:
        raise ApiError(400, str(error), param) from None
    except RecursionError:
        raise ApiError(400, f"{param} holds JSON that is nested too deeply: flatten it.", param) from None
