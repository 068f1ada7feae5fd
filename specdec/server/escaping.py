"""Keeps what a client writes in a chat from becoming the template's control tokens."""

import re
from typing import Any

from tokenizers import normalizers

from specdec.errors import require
from specdec.targets.frontend import Frontend

BREAK = "\ufdd0\ufdef"  # two noncharacters, which Unicode keeps for a program's own use


class Escaper:
    """A tokenizer finds its special tokens first and normalizes the rest after.

    So a mark inside one hides it, and a normalizer that drops the mark leaves its letters to be read as any others.
    This adds that normalizer to the frontend's tokenizer.
    """

    def __init__(self, frontend: Frontend, template: str) -> None:
        tokenizer = frontend.tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            drop, own = normalizers.Replace(BREAK, ""), backend.normalizer
            backend.normalizer = drop if own is None else normalizers.Sequence([drop, own])
        # Not every token marked special: a parser's markup is marked so too, and its prompts may use it.
        named = {*tokenizer.all_special_tokens, getattr(frontend.processor, "image_token", None)}
        controls = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content in named or (token.special and token.content in template)
        }
        self.pattern = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self.unbreakable = {
            text
            for text, index in controls.items()
            if not backend or index in frontend.tokenize(text[0] + BREAK + text[1:], add_special_tokens=False)
        }

    def __call__(self, text: str) -> str:
        return self.pattern.sub(self.broken, text)

    def within(self, value: Any) -> Any:
        """Of every string in a JSON value."""
        if isinstance(value, dict):
            return {self(key): self.within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.within(item) for item in value]
        return self(value) if isinstance(value, str) else value

    def broken(self, found: re.Match[str]) -> str:
        token = found[0]
        require(token not in self.unbreakable, f"This model's tokenizer cannot read {token} as text: remove it.")
        return token[0] + BREAK + self(token[1:])
