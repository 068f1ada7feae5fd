"""From a request's bytes to what the engine is asked. All of a client's input is checked here, off the event loop."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Image

from specdec.engine.text import TextStream
from specdec.errors import SpecdecError, require
from specdec.sampling.params import SamplingParams
from specdec.server.escaping import BREAK, Escaper
from specdec.server.faults import ApiError
from specdec.server.schema import MOST_CHOICES, Body, ChatBody, Message, TextBody
from specdec.server.settings import ServerSettings
from specdec.targets.frontend import EncodedPrompt, Frontend
from specdec.targets.messages import Chat

CONTROLS = {"temperature", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
CONTROLS |= {"seed", "stop_token_ids", "ignore_eos", "skip_special_tokens"}
SMALLEST_TOP_P = 1e-30  # OpenAI takes 0, which leaves the likeliest token
TOO_LONG = "context_length_exceeded"


@dataclass
class Order:
    body: Body
    prompts: list[EncodedPrompt]
    params: list[list[SamplingParams]]  # by prompt, then by choice
    streams: list[TextStream]  # by prompt, for each of its choices to copy
    logprobs: int | None  # how many alternatives


class Intake:
    def __init__(self, frontend: Frontend, settings: ServerSettings, context: int, places: int) -> None:
        self.frontend, self.settings, self.context = frontend, settings, context
        self.most_choices = min(MOST_CHOICES, places)
        tokenizer = frontend.tokenizer
        self.template = str(tokenizer.chat_template or "")
        self.escape = Escaper(frontend, self.template)
        self.most_characters = context * max(map(len, tokenizer.get_vocab()))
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
        texts += [text for message in body.messages for text in (message.name, message.reasoning_content)]
        self.check_characters(sum(len(text) for text in [*texts, *variables.values()] if isinstance(text, str)))
        urls, most = body.image_urls, self.settings.max_images
        with blaming("messages"):
            require(self.frontend.processor or not urls, f"{self.settings.model_name} reads no images: send text only.")
            require(len(urls) <= most, f"The request has {len(urls)} images, and the limit is {most}: send fewer.")
            require(
                all(url[:5].lower() == "data:" for url in urls),  # the library would take any other for a path
                "An image must be a data URL, such as data:image/png;base64,...: no URL is fetched and no path opened.",
            )

    def encode(self, body: Body, images: Iterator[Image]) -> Order:
        if isinstance(body, ChatBody):
            return self.chat(body, images)
        assert isinstance(body, TextBody)
        return self.text(body)

    def chat(self, body: ChatBody, images: Iterator[Image]) -> Order:
        with blaming("messages"):
            variables = self.variables(body.chat_template_kwargs)
            escaped = {name: self.escape(v) if isinstance(v, str) else v for name, v in variables.items()}
            messages = [self.for_template(message, images) for message in body.messages]
            prompt = self.frontend.encode(Chat(messages, variables=escaped))
        if body.prediction is not None:
            expected = "".join(part.text for part in body.prediction.content)
            prompt.hint = self.frontend.encode_hint(expected[: self.most_characters])[: self.context]
        max_tokens = body.max_completion_tokens or body.max_tokens
        return self.order(body, [prompt], max_tokens, body.top_logprobs if body.logprobs else None, "messages")

    def text(self, body: TextBody) -> Order:
        prompts = []
        for prompt in body.prompt:
            self.check_characters(len(prompt), "prompt")
            with blaming("prompt"):
                prompts.append(self.frontend.encode(prompt))
            self.max_tokens_for(prompts[-1], body.max_tokens, "prompt")  # before time is spent on the rest
        return self.order(body, prompts, body.max_tokens, body.logprobs, "prompt")

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.settings.model_name):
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
        self, body: Body, prompts: list[EncodedPrompt], max_tokens: int | None, logprobs: int | None, param: str
    ) -> Order:
        # Stop strings are found by the streams here, so the engine gets none, not even the checkpoint's own.
        shared = SamplingParams(top_p=max(body.top_p, SMALLEST_TOP_P), stop=[], **body.model_dump(include=CONTROLS))
        sized = [replace(shared, max_tokens=self.max_tokens_for(prompt, max_tokens, param)) for prompt in prompts]
        params = [[first.for_request(index) for index in range(body.n)] for first in sized]
        streams = [TextStream(self.frontend, body.stop, prompt, body.skip_special_tokens) for prompt in prompts]
        return Order(body, prompts, params, streams, logprobs)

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
        others = message.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
        content = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
        return {"role": role, "content": content} | {key: self.escape(text) for key, text in others.items()}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except SpecdecError as error:
        raise ApiError(400, str(error), param) from None
