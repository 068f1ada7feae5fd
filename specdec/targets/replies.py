"""The tokens with which a target would write a given reply: its reasoning, text, tool calls and end of turn."""

import re
from collections.abc import Mapping
from typing import Any

from specdec.errors import SpecdecError, require
from specdec.targets.frontend import Frontend, Prompt
from specdec.targets.messages import Chat, Message, Parts, is_list_of, normalized

MARKER = "MARKER"
THINK, END_THINK = "<think>", "</think>"
TEMPLATE_FIELDS = ("reasoning_content", "thinking")  # for reasoning; gpt-oss's template reads the second


class ReplyWriter:
    def __init__(self, frontend: Frontend) -> None:
        self.frontend, self.template = frontend, frontend.template
        self.end_of_turn = self.find_end_of_turn()
        self.without_reasoning = 0  # how often reasoning was given that the target would not write

    def tokens(self, prompt: Prompt, reply: str | Message) -> list[int]:
        """`reply` is an assistant's message, or its content."""
        [message], images = normalized([{"role": "assistant", "content": reply} if isinstance(reply, str) else reply])
        require(not images, "the response has an image, which the target cannot write; remove it.")
        if isinstance(message["content"], Parts):
            message["content"] = message["content"].text
        if message["content"]:
            message["content"] = message["content"].removesuffix(self.frontend.spell(self.end_of_turn))
        given: Any = prompt
        chat = Chat(given) if is_list_of(given, Mapping) else given
        opening, text = self.written(chat, message) if isinstance(chat, Chat) and self.template else ("", None)
        calls = [call.get("function", call).get("name") for call in message.get("tool_calls", ())]
        require(
            all(text and str(name) in text for name in calls),
            "the target's chat template does not write this response's tool calls; give them as text.",
        )
        if (reasoning := str(message.get("reasoning_content", "")).strip()) and reasoning not in (text or ""):
            self.without_reasoning += 1
        if text is None:
            return self.after(opening, message["content"] or "") + self.end_of_turn
        return self.up_to_the_end(self.after(opening, text))

    def written(self, chat: Chat, message: dict[str, Any]) -> tuple[str, str | None]:
        """The prompt's text, and what the template puts after it for the reply.

        None if the template writes a finished turn otherwise than the target does, which leaves the content as it is.
        """
        template, (history, _) = self.template, normalized(chat.messages)
        assert template is not None
        opening = template.render(history, chat)

        def after(start: str, reply: Message) -> str | None:
            whole = template.render([*history, reply], chat, add_generation_prompt=False)
            return whole.removeprefix(start) if whole.startswith(start) else None

        thought, bare = split_reasoning(message)
        inline_blocks = (message["content"] or "").count(END_THINK)
        if (text := after(opening, message)) is not None:
            if (bare["content"] or "").strip() not in text and "tool_calls" not in message:
                return opening, None
            adds_second_block = inline_blocks and text.count(END_THINK) > inline_blocks
            if thought in text and not adds_second_block:
                return opening, text
        for field in TEMPLATE_FIELDS if thought else ():
            if (text := after(opening, bare | {field: thought})) is not None and thought in text:
                return opening, text
        if opened := re.search(rf"{THINK}\s*$", opening):  # DeepSeek-R1's opens a block that no finished turn shows
            text = after(opening[: opened.start()], bare)
            return opening, text and f"{thought}\n{END_THINK}\n\n{text.rpartition(END_THINK)[2].lstrip()}"
        thinking_off = opening.rstrip().endswith(END_THINK)
        return opening, None if inline_blocks and not thinking_off else after(opening, bare)

    def after(self, opening: str, text: str) -> list[int]:
        """Alone, a text would gain SentencePiece's first space. But no token may join the end of the prompt."""
        before, both = (self.frontend.tokenize(part, add_special_tokens=False) for part in (opening, opening + text))
        joined = both[: len(before)] != before
        return self.frontend.tokenize(text, add_special_tokens=False) if joined else both[len(before) :]

    def up_to_the_end(self, tokens: list[int]) -> list[int]:
        """What a template puts after the end token, the target never writes."""
        for ends in (self.end_of_turn, self.frontend.eos_token_ids):
            if places := [at for at, token in enumerate(tokens) if token in ends]:
                return tokens[: places[-1] + 1]
        return tokens + self.end_of_turn

    def find_end_of_turn(self) -> list[int]:
        """The token with which the chat template closes an answer, or else the tokenizer's last, if it has one."""
        tokenizer = self.frontend.tokenizer
        if tokenizer is None:
            return []
        if self.template is not None:
            chat = Chat([{"role": role, "content": MARKER} for role in ("user", "assistant")])
            try:
                text = self.template.render(chat.messages, chat, add_generation_prompt=False)
            except SpecdecError as error:
                raise SpecdecError(
                    "The chat template refuses a finished turn: use train.responses=regenerate."
                ) from error
            closing = self.frontend.tokenize(text.rpartition(MARKER)[2], add_special_tokens=False)
            for ends in (self.frontend.eos_token_ids, tokenizer.added_tokens_decoder):
                if found := [token for token in closing if token in ends]:
                    return found[:1]
        return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def split_reasoning(message: Message) -> tuple[str, dict[str, Any]]:
    """The reasoning, from its field or from a think block that starts the content, and the message without it."""
    inline, closed, answer = (message["content"] or "").rpartition(END_THINK)
    thought = str(message.get("reasoning_content") or inline.strip().removeprefix(THINK)).strip()
    bare = {key: value for key, value in message.items() if key != "reasoning_content"}
    return thought, bare | {"content": answer.lstrip("\n")} if closed else bare
